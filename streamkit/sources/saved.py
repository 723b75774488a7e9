"""What is made once from a source and saved in the scratch folder.

Indexes are saved as zips of arrays, and what cannot be read out of order where it lies as a copy.
"""

import contextlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeGuard, cast

import numpy as np

from streamkit import settings
from streamkit.errors import StorageError
from streamkit.memory.budget import making, pressure, system
from streamkit.memory.budget.ledger import ledger
from streamkit.memory.cache import disk
from streamkit.sources import limits
from streamkit.sources.index import Index
from streamkit.sources.storage import LocalFile, ScratchCopy, Slice, Storage, digest, read_exactly
from streamkit.util import files, progress
from streamkit.util.concurrency import interrupts
from streamkit.util.names import Names
from streamkit.util.text import format_size

# Raise this whenever the same archive would give a different index.
VERSION = 4

Arrays = dict[str, np.ndarray]

PIECE = 1 << 20
_RESERVE = 32 << 20  # left free, so that the notebook can still be saved
_ADVICE = "Free some space, or choose another scratch folder with sk.configure(home=...)."

_DIGEST = "[0-9a-f]{32}"
_UNFINISHED = r"(\.\d+-[0-9a-f]{8}\.tmp)?"  # as `atomic_write` names it
_INDEX = re.compile(rf"{_DIGEST}\.index{_UNFINISHED}")
_UNPACKED = re.compile(rf"({_DIGEST}\.{_DIGEST}(\.\d+)?\.(tar|member)|parts\.new){_UNFINISHED}")
_PARTS = re.compile(rf"{_DIGEST}\.{_DIGEST}\.parts")
_PART = re.compile(rf"{_DIGEST}-\d+")


def load_or_build(address: str, identity: str, build: Callable[[], Index]) -> Index:
    """The index of the archive at `address`: the saved one if it is sound and for `identity`."""
    arrays = arrays_or_build(address, digest(VERSION, identity), lambda: _as_arrays(build()))
    blob = cast(bytes, arrays.pop("blob").base)  # the bytes that it views, with no copy
    names = Names(blob, arrays.pop("start"), arrays.pop("length"))
    warnings, empty_folders = json.loads(arrays.pop("texts").item())
    return Index(names, arrays, warnings, empty_folders)


def _as_arrays(index: Index) -> Arrays:
    return {
        "blob": np.frombuffer(index.names.blob, np.uint8),
        "start": index.names.starts,
        "length": index.names.lengths,
        "texts": np.array(json.dumps([index.warnings, index.empty_folders]).encode()),
        **index.columns,
    }


def arrays_or_build(address: str, identity: str, build: Callable[[], Arrays]) -> Arrays:
    """What has been found out about the source at `address`, saved for as long as `identity`."""
    folder = settings.scratch("index")
    if folder is None:
        return build()
    path = folder / f"{digest(address)}.index"
    if found := _load(path, identity):
        return found
    with turn(path), interrupts.exposed():
        if found := _load(path, identity):
            return found
        built = build()
        with contextlib.suppress(OSError):  # a full disk costs speed, not function
            _save(path, identity, built)
        return built


@contextlib.contextmanager
def turn(path: Path) -> Iterator[None]:
    """Wait for others who are writing `path`, and clear up after any that were killed.

    The block is shielded from interrupts.
    """
    lock, partials = path.with_suffix(".lock"), f"{path.name.partition('.')[0]}.*.tmp"
    with interrupts.shielded(), contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without locks, the work is merely done twice
            was_begun = lock.exists()  # listing the folder for each of many shards would be slow
            stack.enter_context(files.locked(lock))
            for partial in path.parent.glob(partials) if was_begun else ():
                partial.unlink()
        yield


@interrupts.shielded()  # zipfile would turn an interrupt into a ValueError
def _save(path: Path, identity: str, arrays: Arrays) -> None:
    layouts = [(name, array.shape, array.dtype.str) for name, array in arrays.items()]
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as kept:
        kept.writestr(zipfile.ZipInfo(".layouts"), json.dumps([identity, layouts]))
        for name, array in arrays.items():
            kept.writestr(zipfile.ZipInfo(name), array.ravel().view(np.uint8).data)


def _load(path: Path, identity: str) -> Arrays | None:
    """The arrays are read-only views of the bytes that were read."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as kept:  # damage raises many kinds
        saved_for, layouts = json.loads(kept.read(".layouts"))
        if saved_for == identity:
            return {name: np.ndarray(shape, kind, kept.read(name)) for name, shape, kind in layouts}
    return None


def spooled(member: Storage, pieces: Iterator[bytes]) -> LocalFile:
    """A compressed `member` as a file, written from `pieces` unless it has been before."""

    def write(out: BinaryIO) -> None:
        with progress.bar(f"Unpacking {member.location}", member.size) as bar:
            require_room(member.location, out, member.size)
            for piece in pieces:
                bar.update(out.write(piece))

    limits.check_size(member.location, member.size)
    return once(member, "member", write)


def is_on_local_disk(storage: Storage) -> TypeGuard[LocalFile]:
    """Whether the file is safe to map: on a network mount, a page that fails kills the process."""
    return isinstance(storage, LocalFile) and not files.is_network(storage.address)


def on_local_disk(storage: Storage) -> LocalFile:
    """A file that a library may map: `storage` if it is on a local disk, and otherwise a copy."""
    if is_on_local_disk(storage):
        return storage
    starts = range(0, storage.size, PIECE)
    pieces = (read_exactly(storage, at, min(PIECE, storage.size - at)) for at in starts)
    copied = Slice(
        storage, 0, storage.size, storage.location, f"{storage.address} copy", storage.identity()
    )
    return spooled(copied, pieces)


def once(storage: Storage, suffix: str, write: Callable[[BinaryIO], None]) -> LocalFile:
    """The copy that `write` makes of `storage`. It replaces those of earlier versions."""
    stem = digest(storage.address)
    version = f"{stem}.{storage.identity()}"
    with (
        _unpacking(storage.location, settings.scratch("unpacked")) as folder,
        turn(folder / stem),
        interrupts.exposed(),
    ):
        # The size is in the name, which shows up a copy that was cut short afterwards.
        for old in folder.glob(f"{stem}.*.{suffix}"):
            if old.name == f"{version}.{old.stat().st_size}.{suffix}":
                return ScratchCopy(str(old), storage)
            with contextlib.suppress(OSError):
                old.unlink()
        with files.atomic_write(new := folder / f"{version}.{suffix}") as out:
            write(out)
            path = folder / f"{version}.{out.tell()}.{suffix}"
        return ScratchCopy(str(new.replace(path)), storage)


class InflatedParts:
    """Numbered parts of one column or array, `what`, of a file. All processes share them.

    Args:
        write: Writes one part to a file.
        weigh: The bytes of one part.
    """

    def __init__(
        self,
        storage: Storage,
        what: str,
        write: Callable[[int, BinaryIO], None],
        weigh: Callable[[int], int],
    ) -> None:
        self._location = storage.location
        self._stem = digest(storage.address)
        self._version = storage.identity()
        self._what = digest(what)
        self._write, self._weigh = write, weigh
        self._root = settings.scratch("unpacked")

    def read(self, part: int, offset: int, count: int) -> bytearray:
        with _unpacking(self._location, self._root) as root:
            path = f"{root}/{self._stem}.{self._version}.parts/{self._what}-{part}"
            if not os.path.exists(path):
                self._inflate(part, root, Path(path))
            with open(path, "rb", buffering=0) as file:
                if len(data := files.read_at(file.fileno(), offset, count)) == count:
                    return data
            os.unlink(path)
            raise OSError("its copy there was cut short, and will be made again")

    def _inflate(self, part: int, root: Path, path: Path) -> None:
        size = self._weigh(part)
        making.expect(2 * size, self._location)  # as it is stored, and inflated
        # One lock for all files, so that only one part is in RAM at a time.
        with turn(root / "parts"), interrupts.exposed():
            if path.exists():
                return
            pressure.take_from_caches(size - max(0, ledger().room()))
            if not path.parent.is_dir():
                for earlier in root.glob(f"{self._stem}.*.parts"):
                    shutil.rmtree(earlier, ignore_errors=True)
                path.parent.mkdir()
            with files.atomic_write(new := root / "parts.new") as out:
                require_room(self._location, out, size)
                self._write(part, out)
            new.replace(path)
            system.trim_heap()


@contextlib.contextmanager
def _unpacking(location: str, folder: Path | None) -> Iterator[Path]:
    """Gives the scratch folder for copies, and explains its absence or a fault in using it."""
    if folder is None:
        raise StorageError(
            f"{location} is compressed and has to be unpacked, but {settings.home()} cannot "
            "be written. Choose another scratch folder with sk.configure(home=...)."
        )
    try:
        yield folder
    except OSError as error:
        raise StorageError(
            f"Could not unpack {location} into {folder}: {error.strerror or error}. {_ADVICE}"
        ) from error


def require_room(location: str, out: BinaryIO, more: int) -> None:
    """Make sure that `more` bytes fit beside `out`, at the disk cache's expense, or say why not."""
    folder, needed = Path(out.name).parent, more + _RESERVE
    if (short := needed - shutil.disk_usage(folder).free) <= 0:
        return
    disk.give_way(folder, short)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise StorageError(
            f"Unpacking {location} needs at least {format_size(out.tell() + needed)} in "
            f"{folder}, which has {format_size(out.tell() + free)} free. {_ADVICE}"
        )


def indexes_in(folder: Path) -> Iterator[Path]:
    """What `arrays_or_build` has written in its scratch folder."""
    return _named(folder, _INDEX)


def copies_in(folder: Path) -> Iterator[Path]:
    """What `once` and `InflatedParts` have written in their scratch folder."""
    yield from _named(folder, _UNPACKED)
    for parts in _named(folder, _PARTS):
        yield from _named(parts, _PART)


def _named(folder: Path, name: re.Pattern[str]) -> Iterator[Path]:
    return (path for path in folder.glob("*") if name.fullmatch(path.name))
