"""What a `Source` needs from each kind of container."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import BinaryIO

from streamkit.sources.index import Index
from streamkit.sources.storage import Storage


class Reader(ABC):
    """A container's members, by their row in its index."""

    is_remote = False

    def __init__(self, location: str, identity: str, index: Index) -> None:
        self.location, self.identity, self.index = location, identity, index

    @abstractmethod
    def read(self, row: int) -> bytes: ...

    @abstractmethod
    def open(self, row: int) -> BinaryIO: ...

    @abstractmethod
    def close(self) -> None: ...

    def ahead(self, rows: list[int], now: bool) -> list[Future[None]]:
        """Start fetching these members, if they are far away."""
        return []

    def describe(self, row: int) -> str:
        return join(self.location, self.index.names[row])


class ArchiveReader(Reader):
    def __init__(self, storage: Storage, identity: str, index: Index) -> None:
        super().__init__(storage.location, identity, index)
        self.storage, self.is_remote = storage, storage.is_remote

    @abstractmethod
    def _extent(self, row: int) -> tuple[int, int]:
        """The offset and count of the bytes that reading a member touches."""

    def ahead(self, rows: list[int], now: bool) -> list[Future[None]]:
        return self.storage.ahead(map(self._extent, rows), now)

    def close(self) -> None:
        self.storage.close()


def join(location: str, name: str) -> str:
    """A location and a name as one path that can be printed, whatever bytes they came from."""
    return f"{location.rstrip('/')}/{name}".encode(errors="backslashreplace").decode()
