"""Listing and reading a folder."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from streamkit.downloads.http.retry import Transient, persist
from streamkit.sources.blocks import stored
from streamkit.sources.fileset import MemberReader, join
from streamkit.sources.index import IndexBuilder, is_litter, unreachable
from streamkit.sources.storage import LocalFile, Storage, StorageFile, digest, failed, fault_of
from streamkit.util import files, progress
from streamkit.util.names import encode

_UNREACHABLE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)


class FolderReader(MemberReader):
    """A folder, listed afresh each time, since only a listing shows whether it has changed."""

    may_be_edited = True

    def __init__(self, root: str, location: str, only: Sequence[str] | None = None) -> None:
        """With `only`, it has those of these files that exist, and looks at no others."""
        self.root, self._may_recover = root, files.is_network(root)
        builder, state = IndexBuilder(location, "size", "stamp"), hashlib.sha256()
        skipped: list[str] = []
        with progress.bar(f"Listing {location}", None, unit=" files") as bar:
            found = _walk(root, location, skipped) if only is None else _those_found(root, only)
            for name, status in found:
                builder.add(name, status.st_size, stamp_of(status))
                # The change time shows files that were swapped, or copied with their old times.
                times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
                state.update(encode(f"{name}\0{status.st_size} {times}\0"))
                bar.update()
        if skipped:
            what = "broken links or unreadable folders"
            builder.warnings.append(unreachable(location, skipped, what))
        super().__init__(location, digest(root, state.digest()), builder.finish())

    def read(self, row: int) -> bytes:
        if self._may_recover:
            return persist(lambda: self._read(row), self.describe(row))
        return self._read(row)

    def _read(self, row: int) -> bytes:
        try:
            with open(self._path(row), "rb", buffering=0) as file:
                return file.readall()
        except OSError as error:
            if self._may_recover:
                raise Transient(fault_of(self.root, error)) from None
            raise failed(self.describe(row), error) from error

    def open(self, row: int) -> BinaryIO:
        return files.buffered(_ClosingFile(self._file(row)))

    def member(self, row: int) -> Storage:
        return stored(self._file(row))

    def _file(self, row: int) -> LocalFile:
        try:
            return LocalFile(self._path(row), self.describe(row))
        except OSError as error:
            raise failed(self.describe(row), error) from error

    def edits(self, row: int) -> int:
        try:
            return stamp_of(os.stat(self._path(row))) ^ self.index.columns["stamp"].item(row)
        except OSError:  # what is cached of a deleted file is still the last that it held
            return 0

    def close(self) -> None:
        pass

    def _path(self, row: int) -> str:
        return f"{self.root}{os.sep}{self.index.names[row]}"


def stamp_of(status: os.stat_result) -> int:
    """A number that changes whenever a file is written or replaced."""
    return abs(hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns)))


def _those_found(root: str, names: Sequence[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            yield name, os.stat(os.path.join(root, name))


class _ClosingFile(StorageFile):
    """A file that has its storage to itself, and so closes it."""

    def close(self) -> None:
        self._storage.close()
        super().close()


def _walk(root: str, location: str, skipped: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Every file, in a fixed order. Links are followed, except back to a folder above them."""
    pending: list[tuple[str, str, tuple[str, ...]]] = [("", root, ())]
    while pending:
        prefix, real, above = pending.pop()
        above += (real,)
        try:
            with os.scandir(real) as listing:
                entries = sorted(listing, key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            if not prefix:
                raise
            if not isinstance(error, PermissionError):
                raise failed(join(location, prefix), error) from error
            skipped.append(prefix)
            continue
        while entries:
            entry = entries.pop()  # an entry keeps its status, so let each go
            if is_litter(encode(entry.name)):
                continue
            name = prefix + entry.name
            try:
                status = entry.stat()
            except OSError as error:
                if error.errno not in _UNREACHABLE:
                    raise failed(join(location, name), error) from error
                # A link to elsewhere, such as a drive that is not mounted, may be a whole class.
                leads_out = not os.path.realpath(entry.path).startswith(root + os.sep)
                skipped.append(f"{name}/" if leads_out and "." not in entry.name else name)
                continue
            if stat.S_ISREG(status.st_mode):
                yield name, status
            elif stat.S_ISDIR(status.st_mode):
                path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                if path not in above:
                    pending.append((f"{name}/", path, above))
