"""`sk.open`: from what a user writes to its files. A path may go on into nested archives."""

import codecs
import collections
import contextlib
import errno
import os
import posixpath
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from streamkit.errors import SourceError, StreamkitError
from streamkit.sources import limits, patterns
from streamkit.sources.archives import is_sample, open_archive
from streamkit.sources.blocks import BlockCache, stored
from streamkit.sources.fileset import ArchiveReader, FileSet, Lookup, MemberReader
from streamkit.sources.folders import FolderReader
from streamkit.sources.index import span, spelling
from streamkit.sources.merged import MergedReader
from streamkit.sources.remote import BucketFile, HttpFile
from streamkit.sources.storage import LocalFile, Storage, failed
from streamkit.sources.tars import TarReader
from streamkit.util import markup
from streamkit.util.file_names import check_shards
from streamkit.util.names import Names
from streamkit.util.text import format_size

_INTO_AN_ARCHIVE = re.compile(r"#|\.(zip|tar)/", re.IGNORECASE)


class Source:
    """The files of a folder or archive, read where they lie. Get one from `sk.open`.

    It can be used from any thread or forked child, and pickled.

    Example::

        with sk.open("photos.zip") as source:
            first = source.read(source.names[0])
    """

    def __init__(self, files: FileSet) -> None:
        self._files = files

    def __streamkit_files__(self) -> FileSet:
        return self._files

    @property
    def names(self) -> Names:
        """The names of the files, sorted, with ``/`` between folders.

        Example: ``source.names[0] == "cat/001.jpg"``.
        """
        return self._files.names

    def read(self, name: str) -> bytes:
        """The bytes of one file.

        Example: ``json.loads(source.read("meta.json"))``.
        """
        return self._files.read(name)

    def open(self, name: str) -> BinaryIO:
        """One file, as a seekable binary file object.

        It is read on demand, except that a compressed member of a zip is read whole.

        Example: ``pandas.read_csv(source.open("train.csv"))``.
        """
        return self._files.open(name)

    def close(self) -> None:
        """Close the archive's file. A later read opens it again.

        Example: ``source.close()`` before unmounting a drive.
        """
        self._files.close()

    def __len__(self) -> int:
        return len(self._files)

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        count = f"{len(self):,} file{'' if len(self) == 1 else 's'}"
        return f"<Source {self._files.location!r}: {count}, {self._total_size()}>"

    def _repr_html_(self) -> str:
        some = self.names[:: 1 + len(self) // 50_000]
        tops = collections.Counter("".join(name.partition("/")[:2]) for name in some)
        folders = [(top, n * len(self) // len(some)) for top, n in tops.items() if top[-1] == "/"]
        about = "" if len(some) == len(self) else "about "
        facts = [
            ("location", self._files.location),
            ("files", f"{len(self):,}, {self._total_size()}"),
            *[("first", name) for name in self.names[:1]],
        ]
        return markup.card(
            "Source", facts, markup.bars([(t, n, f"{about}{n:,}") for t, n in folders])
        )

    def _total_size(self) -> str:
        return format_size(self._files.sizes.sum(dtype=float))


_One = str | os.PathLike[str] | Source
Location = _One | Sequence[_One]
# Windows answers a name with a wildcard in it with EINVAL.
_NO_SUCH_PATH = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL


class _Absent(SourceError):
    """Nothing is at the path, as opposed to something that cannot be read."""


def open(location: Location, *, encoding: str | None = None) -> Source:
    """Open a folder, zip, tar or compressed tar, or a path into one, without extracting it.

    A zip or plain tar can also be streamed from a URL. A list or glob of any of these is merged,
    as if all had been extracted into one folder.
    The format comes from the content, not the extension. `encoding` is that of the names in an
    archive that does not say, such as ``"gbk"`` for a zip from Chinese Windows.

    Example::

        source = sk.open("competition.zip/train.zip/cat")
        data = source.read(source.names[0])
    """
    if isinstance(location, Source):
        return location
    return Source(open_files(location, encoding))


def open_files(location: Location, encoding: str | None = None) -> FileSet:
    """The files at whatever `sk.open` takes."""
    if isinstance(location, Source):
        return location.__streamkit_files__()
    if encoding is not None:
        encoding = codecs.lookup(encoding).name
    parts: list[FileSet] = []
    notes: list[str] = []
    count = 0
    for one in location if isinstance(location, list | tuple) else [location]:
        opened = isinstance(one, Source)
        for part in [open_files(one)] if opened else _sources(one, encoding, notes):
            if parts and not opened:
                part.close()  # there may be more parts than descriptors
            parts.append(part)
            count += len(part)
            limits.check_members(f"{parts[0].location}, with the other parts,", count)
    if not parts:
        raise SourceError("The list of locations is empty. Check the pattern that made it.")
    source = parts[0]
    if len(parts) > 1:
        reader = MergedReader(parts, f"{source.location} and {len(parts) - 1:,} more")
        notes += reader.warnings()
        above = [partial(_inside, part) for part in parts if part.folder]
        source = FileSet(reader, "", [*above, *(place for part in parts for place in part.above)])
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=3)
    return source


def read_file(location: str | os.PathLike[str]) -> bytes:
    """The bytes of one file, whose path or URL may go through archives."""
    return _read(os.fsdecode(location), None)


def open_loose(location: str | os.PathLike[str]) -> list[Storage]:
    """The files, not archives, that a path, URL or pattern stands for. It may go into archives."""
    found = []
    for text in patterns.expand(os.fsdecode(location)):
        with _explained(text):
            try:
                for storage in _loose(text):
                    storage.close()  # there may be more files than descriptors
                    found.append(storage)
            except _Absent as error:
                raise SourceError(str(error)) from None
    return found


def some_files_of(folder: str, names: Sequence[str]) -> FileSet:
    """Those of `names` that a folder on disk has. The rest of it is not listed."""
    path = Path(folder).expanduser().absolute()
    above: list[Lookup] = [partial(_on_disk, str(one), None) for one in (path, *path.parents)]
    return FileSet(FolderReader(str(path), folder, only=names), "", above)


def place_of(file: str) -> FileSet:
    """A source without files, from which to look around one. On a server, only in its archive."""
    if patterns.is_url(file) and _INTO_AN_ARCHIVE.search(file):
        with contextlib.suppress(StreamkitError):  # the URL is as shown, without its secrets
            whole, inner = _innermost(file, None)
            return FileSet(whole.reader, inner)
    return some_files_of(file, [])


def nearby(source: FileSet, path: str) -> tuple[bytes, str] | None:
    """The bytes and description of a file in `source`, or in the nearest place above it."""
    places: list[Lookup] = [partial(_inside, source), *source.above]
    return next(filter(None, (place(path) for place in places)), None)


def _loose(text: str) -> Iterator[Storage]:
    if os.path.isfile(path := os.path.expanduser(text)):
        yield stored(LocalFile(os.path.realpath(path), text))
    elif patterns.is_url(text) and not _INTO_AN_ARCHIVE.search(text):
        yield BlockCache(_kind_of_remote(text)(text))
    else:
        whole, inner = _innermost(text, None)
        names = [inner] if whole.find(inner) >= 0 else patterns.matching(whole.names, inner)
        if not names:
            raise whole.missing("file", inner)
        yield from (whole.storage_at(whole.find(name)) for name in names)


def _read(text: str, encoding: str | None) -> bytes:
    with _explained(text):
        if os.path.isfile(path := os.path.expanduser(text)):
            return Path(path).read_bytes()
        if os.path.isdir(path):
            raise _Absent(f"{text} is a folder. Give the path of a file.")
        whole, inner = _innermost(text, encoding)
        if whole.find(inner) < 0:
            raise _Absent(str(whole.missing("file", inner)))
        return whole.read(inner)


def _innermost(text: str, encoding: str | None) -> tuple[FileSet, str]:
    """The last archive that a path goes through, and the rest of the path."""
    reader, inner = _reader(text, encoding)
    whole, inner, _ = _descend(FileSet(reader), inner, encoding, [])
    return whole, inner


def _on_disk(folder: str, encoding: str | None, path: str) -> tuple[bytes, str] | None:
    with contextlib.suppress(_Absent):
        return _read(os.path.join(folder, path), encoding), os.path.join(folder, path)
    return None


def _sources(location: object, encoding: str | None, notes: list[str]) -> Iterator[FileSet]:
    """All that one path, URL or pattern stands for. Adds their warnings to `notes`."""
    if not isinstance(location, str | os.PathLike):
        is_dataset = hasattr(location, "__getitem__") and hasattr(location, "__len__")
        advice = " For a dataset, use sk.CachedDataset(dataset, transform)." if is_dataset else ""
        raise TypeError(
            f"Expected the path of a folder or archive, not a {type(location).__name__}.{advice}"
        )
    written = os.fsdecode(location)
    if not written or "\0" in written:
        raise SourceError(f"{written!r} is not a path. Give the path of a folder or archive.")
    texts = patterns.expand(written)
    if patterns.is_glob(written) and not patterns.is_url(written) and texts != [written]:
        check_shards(texts, written)
    for text in texts:
        with _explained(text):
            try:
                reader, inner = _reader(text, encoding)
            except _Absent as error:  # whose name would head the traceback
                raise SourceError(str(error)) from None
            above: list[Lookup] = [partial(_inside, FileSet(reader))]
            if not patterns.is_url(text):
                folders = Path(os.path.expanduser(reader.location)).parents
                above += [partial(_on_disk, str(path.absolute()), encoding) for path in folders]
            notes += reader.warnings()
            yield from _within(FileSet(reader, "", above), inner, encoding, notes)


@contextlib.contextmanager
def _explained(text: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise SourceError(f"{text} cannot be opened: permission denied. Check its mode.") from error
    except OSError as error:
        raise failed(text, error) from error


def _reader(text: str, encoding: str | None) -> tuple[MemberReader, str]:
    """Open the longest part of the path that exists. Also returns the rest of the path."""
    if patterns.is_url(text):
        return _remote_reader(text, encoding)
    written = Path(text)
    for outer in (written, *written.parents):
        path = os.path.expanduser(outer)
        try:
            mode = os.stat(path).st_mode
        except OSError as error:
            if error.errno in _NO_SUCH_PATH:
                continue
            raise
        real, inner = os.path.realpath(path), "/".join(written.parts[len(outer.parts) :])
        if stat.S_ISREG(mode):
            return open_archive(stored(LocalFile(real, str(outer))), encoding), inner
        if inner:
            break
        if stat.S_ISDIR(mode):
            return FolderReader(real, str(outer)), ""
        raise SourceError(
            f"{text} is a pipe or a device, which cannot be read out of order. "
            "Save it to a file and open that."
        )
    where = "" if os.path.isabs(os.path.expanduser(text)) else f" (looked in {os.getcwd()})"
    fault = "does not exist and matches nothing" if patterns.is_glob(text) else "does not exist"
    if text.startswith("/content/drive/") and not os.path.isdir("/content/drive/MyDrive"):
        raise _Absent(f'{text} {fault}. Mount Drive: google.colab.drive.mount("/content/drive").')
    raise _Absent(f"{text} {fault}{where}. Check the path, or download it first.")


def _kind_of_remote(url: str) -> type[HttpFile] | type[BucketFile]:
    from streamkit.downloads.http.link import can_download  # requests is slow to import

    return HttpFile if can_download(url) else BucketFile


def _remote_reader(text: str, encoding: str | None) -> tuple[MemberReader, str]:
    """Open a URL. The path into the archive follows its name, or a "#"."""
    kind = _kind_of_remote(text)
    url, _, inner = text.partition("#")
    if parts := re.fullmatch(
        r"([^?]*?://[^?]+?/[^?]*?\.(?:zip|tar))/([^?]*)(\?.*)?", url, re.IGNORECASE
    ):
        remote: HttpFile | BucketFile | None = None
        with contextlib.suppress(SourceError):  # a folder on the host can have such a name too
            remote = kind(parts[1] + (parts[3] or ""))
        if remote:
            return open_archive(BlockCache(remote), encoding), unquote(parts[2]).strip("/")
    return open_archive(BlockCache(kind(url)), encoding), unquote(inner).strip("/")


def _within(
    whole: FileSet, inner: str, encoding: str | None, notes: list[str]
) -> Iterator[FileSet]:
    """The folder or the archives that `inner` names in an archive."""
    whole, inner, depth = _descend(whole, inner, encoding, notes)
    if whole.find(inner) >= 0 and not span(whole.names, inner):
        yield _enter(whole, inner, encoding, notes, depth + 1)
        return
    matches = []
    if patterns.is_glob(inner) and not span(whole.names, spelling(whole.names, inner)):
        matches = patterns.matching(whole.names, inner)
    check_shards(matches, whole.location)
    for name in matches:
        yield _enter(whole, name, encoding, notes, depth + 1)
    if not matches:
        yield whole.under(inner)


def _descend(
    whole: FileSet, inner: str, encoding: str | None, notes: list[str]
) -> tuple[FileSet, str, int]:
    """Enter each archive that `inner` goes through: the last, the path left, and its depth."""
    path, depth = "", 1
    for part in inner.split("/"):
        if whole.find(path) >= 0 and not span(whole.names, path):
            depth += 1
            whole, path = _enter(whole, path, encoding, notes, depth), ""
        path = spelling(whole.names, f"{path}/{part}" if path else part)
        # A tar of tars lists "a.tar" as the folder "a".
        is_tar = isinstance(whole.reader, TarReader) and path.lower().endswith(".tar")
        if is_tar and whole.find(path) < 0 and not span(whole.names, path):
            path = path[:-4] if span(whole.names, path[:-4]) else path
    return whole, path, depth


def _enter(
    whole: FileSet, name: str, encoding: str | None, notes: list[str], depth: int
) -> FileSet:
    """Open a member as an archive."""
    outer, row = whole.reader, whole.find(name)
    limits.check_depth(outer.describe(row), depth)
    if is_sample(name) or not isinstance(outer, ArchiveReader) or not whole.sizes[row]:
        raise SourceError(
            f"{outer.describe(row)} is a file inside an archive, not a folder or an archive. "
            f"Read it with sk.open({outer.location!r}).read({name!r})."
        )
    reader = open_archive(outer.member(row), encoding, depth)
    notes += reader.warnings()
    folder = FileSet(outer, posixpath.dirname(name))
    return FileSet(reader, "", [partial(_inside, folder), *whole.above])


def _inside(source: FileSet, path: str) -> tuple[bytes, str] | None:
    """A file in the archive of `source`, from its folder upwards, or in an archive in there."""
    whole, folders = FileSet(source.reader), source.folder.split("/")
    for depth in range(len(folders), -1, -1):
        name = posixpath.normpath(posixpath.join("", *folders[:depth], path))
        holder, name, _ = _descend(whole, name, None, [])
        if (i := holder.find(name)) >= 0:
            return holder.read_at(i), holder.describe(i)
    return None
