"""The decoders by name, and which file extension gets which."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from streamkit.decode import arrays, image
from streamkit.errors import SampleError, StreamkitError


class Request(NamedTuple):
    """One file to decode."""

    data: bytes
    name: str
    options: image.ImageOptions


def _image(file: Request) -> Any:
    from torchvision import tv_tensors

    planes = image.to_planes(image.decode_image(file.data, file.name, file.options))
    return tv_tensors.Image(torch.from_numpy(np.require(planes, requirements="W")))


_DECODERS: dict[str, Callable[[Request], Any]] = {
    "image": _image,
    "npy": lambda file: arrays.decode_npy(file.data),
    "npz": lambda file: arrays.decode_npz(file.data, file.name),
    "json": lambda file: json.loads(file.data),
    "bytes": lambda file: file.data,
}
_BY_EXTENSION = {
    **dict.fromkeys(image.EXTENSIONS, "image"),
    **{".npy": "npy", ".npz": "npz", ".json": "json", ".bin": "bytes"},
}
KINDS = tuple(_DECODERS)


def kind_of(name: str) -> str | None:
    """The decoder that a file's extension stands for."""
    return _BY_EXTENSION.get("." + name.lower().rpartition(".")[2])


def decode(kind: str, file: Request) -> Any:
    try:
        return _DECODERS[kind](file)
    except (StreamkitError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise SampleError(
            f"{file.name} cannot be decoded as {kind} ({error}). Replace the file, or pass "
            'on_error="skip"; dataset.check() lists all bad files.'
        ) from error
