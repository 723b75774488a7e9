"""Train PyTorch models straight from archives, inside one memory budget.

The public API is ``__all__``, and ``open``, which ``import *`` must not put in place of Python's.
Each name is imported on first use, so importing streamkit is instant and does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamkit.errors import (
    DownloadError,
    LabelError,
    MemoryBudgetError,
    SampleError,
    SourceError,
    StorageError,
    StreamkitError,
)

if TYPE_CHECKING:
    from streamkit.datasets.cached import CachedDataset
    from streamkit.datasets.celeba import CelebA
    from streamkit.datasets.detection import DetectionDataset
    from streamkit.datasets.folds import Fold, folds
    from streamkit.datasets.function import cached
    from streamkit.datasets.image import ImageDataset
    from streamkit.datasets.pack import pack
    from streamkit.datasets.stream import StreamDataset
    from streamkit.downloads.download import download
    from streamkit.loading.collate import pad_collate
    from streamkit.loading.loader import Loader
    from streamkit.loading.samplers import Sampler
    from streamkit.memory.configure import configure
    from streamkit.memory.guard import guard
    from streamkit.memory.hook import EmptyCacheHook
    from streamkit.memory.release import release
    from streamkit.memory.usage import usage
    from streamkit.records.fields import Field
    from streamkit.sources.locate import Source
    from streamkit.sources.locate import open as open
    from streamkit.ui.widgets.download import Download
    from streamkit.ui.widgets.monitor import monitor

__version__ = "0.1.0"

__all__ = [
    "CachedDataset",
    "CelebA",
    "DetectionDataset",
    "Download",
    "DownloadError",
    "EmptyCacheHook",
    "Field",
    "Fold",
    "ImageDataset",
    "LabelError",
    "Loader",
    "MemoryBudgetError",
    "SampleError",
    "Sampler",
    "Source",
    "SourceError",
    "StorageError",
    "StreamDataset",
    "StreamkitError",
    "cached",
    "configure",
    "download",
    "folds",
    "guard",
    "monitor",
    "pack",
    "pad_collate",
    "release",
    "usage",
]

_MODULES = {
    "CachedDataset": "datasets.cached",
    "CelebA": "datasets.celeba",
    "DetectionDataset": "datasets.detection",
    "Download": "ui.widgets.download",
    "EmptyCacheHook": "memory.hook",
    "Field": "records.fields",
    "Fold": "datasets.folds",
    "ImageDataset": "datasets.image",
    "Loader": "loading.loader",
    "Sampler": "loading.samplers",
    "Source": "sources.locate",
    "StreamDataset": "datasets.stream",
    "cached": "datasets.function",
    "configure": "memory.configure",
    "download": "downloads.download",
    "folds": "datasets.folds",
    "guard": "memory.guard",
    "monitor": "ui.widgets.monitor",
    "open": "sources.locate",
    "pack": "datasets.pack",
    "pad_collate": "loading.collate",
    "release": "memory.release",
    "usage": "memory.usage",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'streamkit' has no attribute {name!r}")
        return getattr(import_module(f"streamkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "open", "__version__"]
