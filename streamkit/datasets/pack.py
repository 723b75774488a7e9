"""Writing a folder or a dataset to a plain zip."""

import functools
import json
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image

from streamkit.datasets.base import BaseDataset
from streamkit.datasets.pipeline.sample_loader import names_a_sample, with_sample_name
from streamkit.errors import LabelError, StorageError
from streamkit.records.foreign import MapDataset, require_map_style
from streamkit.sources import locate
from streamkit.sources.fileset import FileSet
from streamkit.util import files, progress
from streamkit.util.concurrency.interrupts import deliver, exposed, shielded

# The zip's comment. Readers need nothing from it today; it lets a later layout be told apart.
_FORMAT = b"streamkit pack 1"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini"}


def pack(
    data: str | os.PathLike[str] | locate.Source | MapDataset, dest: str | os.PathLike[str]
) -> Path:
    """Write a folder, an archive or an indexed dataset to an uncompressed zip, and return its path.

    One sample is in memory at a time, whatever its size, and `dest` appears only once it is whole.
    A dict sample becomes members named ``{key}.{field}.npy`` for arrays and tensors, ``.png`` for
    PIL images, ``.bin`` for bytes and ``.json`` for the rest. The key is the sample's ``"key"``,
    or else its index. The fields of a tuple are ``0``, ``1`` and so on.

    Example::

        path = sk.pack([{"x": np.zeros(3), "y": 1}], "data.zip")
        data = sk.StreamDataset(path, {"x": "{key}.x.npy", "y": "{key}.y.json"})
    """
    dest = Path(dest).expanduser()
    if dest.is_dir():
        raise StorageError(f"{dest} is a folder. Give the zip's own name, such as {dest}/data.zip.")
    files.remove_abandoned_writes(dest)
    if isinstance(data, str | os.PathLike | locate.Source):
        write = functools.partial(_copy_files, source=locate.open_files(data), dest=dest)
    else:
        require_map_style(data, "sk.pack")
        write = functools.partial(_write_samples, data=data)
    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        with shielded(), files.atomic_write(dest) as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.comment = _FORMAT
                write(archive)
            file.flush()
            os.fsync(file.fileno())
            deliver()  # or an earlier pack would be replaced after all
    except OSError as error:
        if names_a_sample(error):  # the dataset's own
            raise
        raise StorageError(
            f"Could not write {dest}: {error.strerror or error}. Free some space or choose "
            "another folder. Nothing was left behind."
        ) from error
    return dest


def _create(archive: zipfile.ZipFile, name: str, size: int) -> IO[bytes]:
    try:
        name.encode()
    except UnicodeError:
        raise LabelError(f"The name {name!r} is not valid Unicode. Rename the file.") from None
    member = zipfile.ZipInfo(name)  # with a fixed date, so that equal data packs to equal bytes
    member.external_attr, member.file_size = 0o100644 << 16, size
    return archive.open(member, "w")


def _copy_files(archive: zipfile.ZipFile, source: FileSet, dest: Path) -> None:
    # An earlier pack may lie in the folder.
    earlier = os.path.relpath(dest.resolve(), Path(source.location).expanduser().resolve())
    with progress.bar("Packing", int(source.sizes.sum())) as bar:
        for name, size in zip(source.names, source.sizes.tolist(), strict=True):
            if name != earlier.replace(os.sep, "/"):
                with source.open(name) as file, _create(archive, name, size) as member, exposed():
                    shutil.copyfileobj(file, member, 1 << 20)
            bar.update(size)


def _write_samples(archive: zipfile.ZipFile, data: MapDataset) -> None:
    seen: set[str] = set()
    with progress.bar("Packing", len(data), "samples") as bar:
        for index in range(len(data)):
            try:
                with exposed():
                    sample = data[index]
            except Exception as error:
                with_sample_name(error, f"sample {index}")
                raise
            key = f"{index:0{max(6, len(str(len(data))))}}"
            if isinstance(sample, Mapping) and "key" in sample:
                key = str(sample["key"])
            if not _was_skipped(data, index):
                if key in seen:
                    raise LabelError(f"Sample {index} repeats the key {key!r}. Make keys unique.")
                seen.add(key)
                _write_sample(archive, key, sample)
            del sample
            bar.update()


def _was_skipped(data: MapDataset, index: int) -> bool:
    """Whether what ``data[index]`` gave stands in for a bad sample."""
    if not isinstance(data, BaseDataset):
        return False
    pipeline = data.__streamkit_pipeline__()
    return bool(pipeline.tally.skipped[pipeline.rows[index]])


def _write_sample(archive: zipfile.ZipFile, key: str, sample: object) -> None:
    if isinstance(sample, tuple | list):
        sample = dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    fields = sample if isinstance(sample, Mapping) else {"data": sample}
    for field, value in fields.items():
        if field != "key":
            for stem, leaf in _leaves(f"{key}.{field}", value):
                parts = stem.split("/")
                if "\\" in stem or "\0" in stem or any(p[:1] in "." or p in _LITTER for p in parts):
                    raise LabelError(
                        f"{stem!r} cannot name a file in a zip. Use keys and field names without "
                        "backslashes, and with no part that is empty or starts with a dot."
                    )
                _write_value(archive, stem, leaf)


def _leaves(stem: str, value: object) -> Iterator[tuple[str, object]]:
    """Open up the containers that JSON cannot hold, naming their items with dots."""
    if isinstance(value, Mapping | tuple | list) and _json(value) is None:
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{stem}.{name}", item)
    else:
        yield stem, value


def _write_value(archive: zipfile.ZipFile, stem: str, value: object) -> None:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().as_subclass(torch.Tensor)
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    if isinstance(value, Image.Image) and value.mode not in _PNG_MODES:
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        with _create(archive, f"{stem}.npy", value.nbytes) as member, exposed():
            np.lib.format.write_array(member, value, allow_pickle=False)
    elif isinstance(value, Image.Image):
        with _create(archive, f"{stem}.png", 4 * value.width * value.height) as member, exposed():
            value.save(member, "PNG", compress_level=1)
    else:
        raw, extension = (value, "bin") if isinstance(value, bytes) else (_json(value), "json")
        if raw is None:
            raise TypeError(
                f"{stem} is a {type(value).__name__}, which cannot be packed. "
                "Use arrays, tensors, PIL images, bytes, or what JSON can hold."
            )
        with _create(archive, f"{stem}.{extension}", len(raw)) as member:
            member.write(raw)


def _json(value: object) -> bytes | None:
    def scalar(item: object) -> object:
        if not isinstance(item, np.generic):
            raise TypeError
        return item.item()

    try:
        return json.dumps(value, default=scalar).encode()
    except TypeError:
        return None
