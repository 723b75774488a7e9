"""Turning a compressed tar into a plain one in the scratch folder, so that it can be shuffled."""

import contextlib
import importlib
import io
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from streamkit import files, progress, settings
from streamkit.errors import SourceError, StorageError
from streamkit.sources import saved, tars
from streamkit.sources.storage import LocalFile, Storage, Window, damaged_archive, digest
from streamkit.units import format_size

_MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", b"\x5d\0\0": "lzma"}
_PIECE = 1 << 20
_RESERVE = 32 << 20  # left free, so that the notebook can still be saved
_ADVICE = "Free some space, or choose another scratch folder with sk.configure(home=...)."


def compression(head: bytes) -> str | None:
    """The standard module that decompresses a file that starts with `head`."""
    return next((module for mark, module in _MODULES.items() if head.startswith(mark)), None)


def unpacked(storage: Storage, module: str) -> LocalFile:
    """The plain tar inside `storage`, written now unless it has been before."""
    location, folder = storage.location, settings.scratch("unpacked")
    if folder is None:
        raise StorageError(
            f"{location} is a compressed tar and has to be unpacked, but {settings.home()} cannot "
            "be written. Choose another scratch folder with sk.configure(home=...)."
        )
    stem = digest(storage.address)
    version = f"{stem}.{storage.identity()}"
    try:
        with saved.turn(folder / stem):
            # The size is in the name, which shows up a copy that was cut short afterwards.
            for old in folder.glob(f"{stem}.*.tar"):
                if old.name == f"{version}.{old.stat().st_size}.tar":
                    return LocalFile(str(old), location)
                with contextlib.suppress(OSError):
                    old.unlink()
            path = folder / f"{version}.tar"
            size = _write(storage, module, path)
            return LocalFile(str(path.replace(folder / f"{version}.{size}.tar")), location)
    except OSError as error:
        raise StorageError(
            f"Could not unpack {location} into {folder}: {error.strerror or error}. {_ADVICE}"
        ) from error


def _write(storage: Storage, module: str, path: Path) -> int:
    location = storage.location
    with (
        files.atomic_write(path) as out,
        progress.bar(f"Unpacking {location}", storage.size) as bar,
    ):
        done = 0
        for piece, used in _pieces(storage, module):
            if not out.tell() and not (
                tars.is_header(piece[: tars.BLOCK]) or tars.is_empty(piece, len(piece))
            ):
                raise _not_a_tar(location)
            # The true size is known only at the end, but it is hardly less than the packed one.
            needed = len(piece) + storage.size - used + _RESERVE
            if (free := shutil.disk_usage(path.parent).free) < needed:
                raise StorageError(
                    f"Unpacking {location} needs at least {format_size(out.tell() + needed)} in "
                    f"{path.parent}, which has {format_size(out.tell() + free)} free. {_ADVICE}"
                )
            out.write(piece)
            bar.update(used - done)
            done = used
        if not out.tell():
            raise _not_a_tar(location)
        return out.tell()


def _pieces(storage: Storage, module: str) -> Iterator[tuple[bytes, int]]:
    """Decompressed bytes, each piece with how much of `storage` has been used."""
    try:
        codec = importlib.import_module(module)
    except ImportError:
        raise SourceError(
            f"{storage.location} needs the {module} module, which this Python was built without. "
            "Extract it with `tar -xf` and open the folder."
        ) from None
    packed = io.BufferedReader(Window(storage, 0, storage.size, storage.location), _PIECE)
    try:
        with codec.open(packed) as stream:
            while piece := stream.read(_PIECE):
                yield piece, packed.tell()
    except (OSError, EOFError, zlib.error, getattr(codec, "LZMAError", OSError)) as error:
        raise damaged_archive(storage.location, f"it does not decompress ({error})") from None


def _not_a_tar(location: str) -> SourceError:
    return SourceError(
        f"{location} is a compressed file, but not a compressed tar. "
        "Decompress it, or open the folder that holds it."
    )
