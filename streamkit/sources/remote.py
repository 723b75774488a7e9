"""Files that are far away: behind HTTP, in a bucket, or on a mounted Drive."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from streamkit.downloads.http import fetcher
from streamkit.downloads.http.retry import Transient, persist
from streamkit.errors import DownloadError, SourceError, StorageError
from streamkit.sources.storage import LocalFile, changed, digest, fault_of
from streamkit.util.concurrency import forking

if TYPE_CHECKING:
    from streamkit.downloads.http.link import Reply

T = TypeVar("T")

_BUCKET_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_VERSION_FIELDS = ("ETag", "etag", "generation", "VersionId", "LastModified", "mtime", "created")
_SAMPLED = 4096


class Remote(ABC):
    """A file whose every read is a request that may fail."""

    location: str
    address: str
    size: int
    version: str | None  # changes with the content; None if the host has no such thing
    block = 64 << 10  # the least that is worth one request

    @abstractmethod
    def fetch(self, offset: int, count: int) -> bytes:
        """Some of the bytes asked for, at least one, in one attempt. Raises `Transient`."""

    def verify(self) -> None:  # noqa: B027
        """Raise if the file has changed in a way that `fetch` would not have noticed."""

    def close(self) -> None:  # noqa: B027
        """Let go of connections or descriptors until the next fetch."""


class HttpFile(Remote):
    """A file on a host that serves ranges."""

    def __init__(self, url: str) -> None:
        from streamkit.downloads.http.link import Link  # requests is slow to import

        try:
            self._link = Link(url)
            self.address = self._link.address
            # What is joined to a location must still open: see `locate`.
            plain = re.search(r"\.(zip|tar)$", self._link.shown, re.IGNORECASE)
            self.location = self._link.shown + ("" if plain else "#")
            self.size, validator = fetcher.run(lambda: persist(self._probe, self._link.shown))
            self.version = self._link.version or validator
            self._end = b"" if self.version else self._read_end()
        except DownloadError as error:
            raise SourceError(str(error)) from None

    def fetch(self, offset: int, count: int) -> bytes:
        try:
            with self._link.get({"Range": f"bytes={offset}-{offset + count - 1}"}) as reply:
                return self._body(reply, offset, count)
        except DownloadError as error:
            raise StorageError(str(error)) from None

    def verify(self) -> None:
        if not self.version and self._read_end() != self._end:
            raise changed(self.location)

    def close(self) -> None:
        self._link.close()

    def _read_end(self) -> bytes:
        """The last bytes, where a zip lists its members' checksums."""
        count = min(self.size, _SAMPLED)
        read = functools.partial(self.fetch, self.size - count, count)
        return fetcher.run(lambda: persist(read, self.location))

    def _probe(self) -> tuple[int, str | None]:
        with self._link.get({"Range": f"bytes=0-{_SAMPLED - 1}"}) as reply:
            if reply.status == 416 or reply.length == 0:
                raise SourceError(f"{self._link.shown} is empty. Check the link.")
            if reply.status != 206 or reply.encoded or not reply.range or not reply.range[2]:
                raise not_streamable(self.location, "its host does not serve ranges of it")
            return reply.range[2], reply.validator

    def _body(self, reply: "Reply", offset: int, count: int) -> bytes:
        total = reply.range[2] if reply.range else reply.length
        # A CDN may leave the validator off some replies, which shows no change.
        version = self._link.version or reply.validator
        other = self.version and version and version != self.version
        if other or reply.status == 416 or total not in (None, self.size):
            raise changed(self.location)
        if reply.status != 206 or reply.encoded or not reply.range:
            raise Transient("the host ignored the range that was asked for")
        start, stop, _ = reply.range
        if not start <= offset < stop or offset - start > 1 << 20:
            raise Transient("the host sent another range than was asked for")
        pieces, left = [], min(stop, offset + count) - start
        while left:
            if not (piece := reply.read(left)):
                raise Transient("the connection was cut")
            pieces.append(piece)
            left -= len(piece)
        return b"".join(pieces)[offset - start :]


class BucketFile(Remote):
    """A file behind fsspec, which brings its own credentials."""

    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0]
        self._url = url
        self._options: dict[str, bool] = {}
        self.location = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
        self.address = digest(url)
        try:
            self.size, self.version = persist(lambda: self._attempt(self._info), self.location)
        except ImportError:
            packages = f"fsspec {_BUCKET_PACKAGES.get(scheme, '')}".strip()
            raise SourceError(
                f"{scheme}:// needs another package: pip install {packages}"
            ) from None
        except (StorageError, ValueError) as error:
            raise SourceError(f"{self.location} cannot be opened: {error}") from None

    def fetch(self, offset: int, count: int) -> bytes:
        data = self._attempt(lambda fs, path: fs.cat_file(path, start=offset, end=offset + count))
        if self._attempt(self._info) != (self.size, self.version):
            raise changed(self.location)
        if not 0 < len(data) <= count:
            raise Transient("the store sent another range than was asked for")
        return bytes(data)

    def _info(self, system: Any, path: str) -> tuple[int, str | None]:
        system.invalidate_cache(path)
        info = system.info(path)
        if info["type"] != "file":
            raise SourceError(f"{self.location} is a folder. Give the URL of one zip or tar.")
        marks = [str(info[name]) for name in _VERSION_FIELDS if info.get(name)]
        return info["size"], " ".join(marks) or None

    def _attempt(self, action: Callable[[Any, str], T]) -> T:
        system, path = _fsspec().core.url_to_fs(self._url, **self._options)  # which it caches
        try:
            return action(system, path)
        except SourceError:
            raise
        except (FileNotFoundError, PermissionError) as error:
            fault = "does not exist" if isinstance(error, FileNotFoundError) else "is not permitted"
            if self._options:
                fault += ", and no credentials were found"
            raise StorageError(f"{self.location} {fault}. Check the URL and credentials.") from None
        except Exception as error:  # each store's client has exceptions of its own
            if "Credentials" not in type(error).__name__:
                raise Transient(type(error).__name__) from None
            if self._options or not self._url.startswith(("s3://", "s3a://")):
                raise StorageError(f"{self.location} needs credentials: {error}.") from None
        self._options = {"anon": True}  # s3fs wants credentials even for a public bucket
        return self._attempt(action)


@functools.cache
def _fsspec() -> ModuleType:
    import fsspec.asyn

    # Older versions, Colab's among them, leave a forked worker waiting on its parent's event loop.
    if not hasattr(fsspec.asyn, "reset_after_fork"):
        forking.in_children(fsspec.asyn.reset_lock)
    return fsspec


class MountedFile(Remote):
    """A file on Colab's Drive mount, where each read is a slow request that can fail."""

    block = 1 << 20

    def __init__(self, file: LocalFile) -> None:
        self._file = file
        self.location, self.address, self.size = file.location, file.address, file.size
        self.version = persist(lambda: self._attempt(file.identity), file.location)

    def fetch(self, offset: int, count: int) -> bytes:
        data = self._attempt(lambda: self._file.read(offset, count))
        self._attempt(self._file.verify)
        return data

    def close(self) -> None:
        self._file.close()

    def _attempt(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except StorageError as error:
            self._file.close()  # a descriptor does not outlive its mount
            cause = error.__cause__
            fault = fault_of(self.address, cause) if isinstance(cause, OSError) else str(error)
            raise Transient(fault) from None


def not_streamable(location: str, why: str) -> SourceError:
    return SourceError(
        f"{location.rstrip('#')} cannot be streamed, because {why}. "
        'Fetch it first: sk.open(sk.download(url, "data/")).'
    )
