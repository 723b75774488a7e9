"""From what a user writes to a `Source`."""

import codecs
import contextlib
import errno
import os
import re
import stat
import warnings
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from streamkit import files
from streamkit.errors import SourceError
from streamkit.sources.blocks import Blocks
from streamkit.sources.folders import FolderReader
from streamkit.sources.formats import open_archive
from streamkit.sources.reader import Reader
from streamkit.sources.remote import BucketFile, HttpFile, MountedFile
from streamkit.sources.source import Source
from streamkit.sources.storage import LocalFile, failed

Location = str | os.PathLike[str] | Source


def open(location: Location, *, encoding: str | None = None) -> Source:
    """Open a folder, zip, tar or compressed tar, or a folder inside one, without extracting it.

    A zip or plain tar can also be streamed from a URL.
    The format comes from the content, not the extension. `encoding` is that of the names in an
    archive that does not say, such as ``"gbk"`` for a zip from Chinese Windows.

    Example::

        source = sk.open("competition.zip/train_images")
        data = source.read(source.names[0])
    """
    if isinstance(location, Source):
        return location
    if not isinstance(location, str | os.PathLike):
        raise TypeError(
            f"Expected the path of a folder or archive, not a {type(location).__name__}."
        )
    if encoding is not None:
        encoding = codecs.lookup(encoding).name
    text = os.fsdecode(location)
    if not text or "\0" in text:
        raise SourceError(f"{text!r} is not a path. Give the path of a folder or archive.")
    try:
        reader, inner = _reader(text, encoding)
    except PermissionError as error:
        raise SourceError(f"{text} cannot be opened: permission denied. Check its mode.") from error
    except OSError as error:
        raise failed(text, error) from error
    for warning in reader.index.warnings:
        warnings.warn(f"{reader.location}: {warning}", stacklevel=2)
    above = [] if "://" in text else Path(text).expanduser().parents
    source = Source(reader, "", [partial(_look, str(p.absolute())) for p in above])
    if inner and source._find(inner) >= 0:
        raise SourceError(
            f"{text} is a file inside an archive, and only folders inside one can be opened. "
            f"Read it with sk.open({reader.location!r}).read({inner!r}), or extract it."
        )
    return source._under(inner)


def read_file(location: str | os.PathLike[str]) -> bytes:
    """The bytes of one file, whose path or URL may go through archives."""
    text = os.fsdecode(location)
    if os.path.isfile(path := os.path.expanduser(text)):
        return Path(path).read_bytes()
    reader, inner = _reader(text, None)
    return Source(reader).read(inner)


def _look(folder: str, path: str) -> tuple[bytes, str] | None:
    with contextlib.suppress(SourceError):
        return read_file(os.path.join(folder, path)), os.path.join(folder, path)
    return None


def _reader(text: str, encoding: str | None) -> tuple[Reader, str]:
    """Open the longest part of the path that exists. Also returns the rest of the path."""
    if re.match(r"\w{2,}://", text):
        return _remote_reader(text, encoding)
    written = Path(text)
    for outer in (written, *written.parents):
        path = os.path.expanduser(outer)
        try:
            mode = os.stat(path).st_mode
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                continue
            raise
        real, inner = os.path.realpath(path), "/".join(written.parts[len(outer.parts) :])
        if stat.S_ISREG(mode):
            file = LocalFile(real, str(outer))
            on_drive = files.mount_type(real) == "fuse.drive"
            return open_archive(Blocks(MountedFile(file)) if on_drive else file, encoding), inner
        if inner:
            break
        if stat.S_ISDIR(mode):
            return FolderReader(real, str(outer)), ""
        raise SourceError(
            f"{text} is a pipe or a device, which cannot be read out of order. "
            "Save it to a file and open that."
        )
    where = "" if os.path.isabs(os.path.expanduser(text)) else f" (looked in {os.getcwd()})"
    raise SourceError(f"{text} does not exist{where}. Check the path, or download it first.")


def _remote_reader(text: str, encoding: str | None) -> tuple[Reader, str]:
    """Open a URL. The path into the archive follows its name, or a "#"."""
    from streamkit.downloads.link import is_url  # requests is slow to import

    kind = HttpFile if is_url(text) else BucketFile
    url, _, inner = text.partition("#")
    if parts := re.fullmatch(
        r"([^?]*?://[^?]+?/[^?]*?\.(?:zip|tar))/([^?]*)(\?.*)?", url, re.IGNORECASE
    ):
        with contextlib.suppress(SourceError):  # a folder on the host can have such a name too
            remote = kind(parts[1] + (parts[3] or ""))
            return open_archive(Blocks(remote), encoding), unquote(parts[2]).strip("/")
    return open_archive(Blocks(kind(url)), encoding), unquote(inner).strip("/")
