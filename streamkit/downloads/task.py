"""One download from its arguments to its final name, run on the caller's thread."""

import contextlib
import errno
import gzip
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from streamkit.downloads.destination import Destination, checksum_of, is_occupied
from streamkit.downloads.http.link import Link
from streamkit.downloads.http.retry import Setback
from streamkit.downloads.partial import BLOCK, Partial, Record
from streamkit.downloads.transfer import Transfer
from streamkit.errors import DownloadError
from streamkit.util import files
from streamkit.util.concurrency import interrupts

MOST_CONNECTIONS = 32


class Exists(Exception):
    """The host has named the file, and that name is taken. `checksum` is the host's."""

    def __init__(self, checksum: str | None) -> None:
        self.checksum = checksum


class DownloadTask:
    """One file's download.

    Any thread may read its `name`, which can change once the host has answered, the bytes `done`
    so far, and their `total` if that is known.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        dest: str | os.PathLike[str] | None,
        checksum: str | None,
        headers: Mapping[str, str] | None,
        connections: int | str,
    ) -> None:
        urls = [url] if isinstance(url, str) else list(url)
        if not urls:
            raise ValueError("url is an empty list. Give a URL, or a list of mirrors.")
        self._request = tuple(urls), frozenset((headers or {}).items())
        self.links = [Link(each, headers) for each in urls]
        self.checksum = None if checksum is None else _parse_checksum(checksum)
        self.connections = _parse_connections(connections)
        text = "." if dest is None else os.fspath(dest)
        path = Path(text).expanduser().absolute()
        is_folder = path.is_dir() or text.endswith(("/", os.sep))
        self.folder = path if is_folder else path.parent
        self.chosen = None if is_folder else path.name
        self.name = self.chosen or self.links[0].name or "download"
        self.done = 0
        self.total: int | None = None
        # Whether `done` now moves with the network, and not with a check of old bytes.
        self.fetching = False
        self._setback: Setback | None = None

    @property
    def purpose(self) -> tuple[object, ...]:
        """A value that is equal for two tasks that would do the very same."""
        return self._request, self.folder, self.chosen, self.checksum

    @interrupts.shielded()
    def run(self, on_tick: Callable[[], None]) -> Path:
        """Download, and give the path. `on_tick` is called often, and may raise to stop it."""

        def tick() -> None:
            interrupts.deliver()  # only here, where the files are in order
            on_tick()

        try:
            place = Destination(self.folder, [link.address for link in self.links], tick)
            if not self._found(place):
                with place.locked(place.key):
                    # Another process may have finished it meanwhile.
                    if not self._found(place):
                        self._download(place)
            path = self.folder / self.name
            self.done = self.total = path.stat().st_size
            return path
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise DownloadError(
                f"Could not save {self.name} in {self.folder}: {error.strerror or error}. "
                f"{'Free some space' if full else 'Check that the folder can be written'}, "
                "then run the same call again to resume."
            ) from error
        finally:
            for link in self.links:
                link.close()

    def _found(self, place: Destination) -> bool:
        self.name = self.chosen or place.known_name() or self.name
        if place.has(self.name, self.checksum):
            return True
        if self.chosen and is_occupied(self.folder / self.chosen):
            raise place.refuse(self.chosen, self.checksum)
        return False

    def _download(self, place: Destination) -> None:
        with place.partial() as partial:
            partial.load(place.tick)
            try:
                self._try_mirrors(place, partial)
            except Exists as exists:
                checksum = self.checksum or exists.checksum
                if not place.has(self.name, checksum):
                    raise place.refuse(self.name, checksum) from None
                with contextlib.suppress(OSError):
                    place.remember(self.name)
            except BaseException:
                with contextlib.suppress(OSError):
                    partial.checkpoint(last=True)
                raise
            partial.clear()

    def _try_mirrors(self, place: Destination, partial: Partial) -> None:
        def admit(header: Record, held: int) -> None:
            self.name = self.chosen or header["name"] or self.name
            if not self.chosen and link.longer_name and place.came_from_elsewhere(self.name):
                self.name = link.longer_name
            if is_occupied(self.folder / self.name):
                raise Exists(header["checksum"])
            if header["encoding"] not in (None, "gzip", "x-gzip"):
                raise DownloadError(
                    f"The host sends {self.name} in the encoding {header['encoding']!r}, though "
                    "none was asked for. Use another URL for it."
                )
            if header["total"] is not None:
                place.check_space(self.name, header["total"], held)

        def tick(setback: Setback | None) -> None:
            self._report(partial, setback)
            place.tick()

        failures = []
        begun = partial.header.get("address")
        for link in sorted(self.links, key=lambda link: link.address != begun):
            try:
                checked = self.checksum is not None
                self._fetch(Transfer(link, partial, self.connections, checked, admit, tick))
                admit(partial.header, partial.held.size)
                with contextlib.ExitStack() as stack:
                    whole, checksum = self._verified(place, partial, link, stack)
                    if not self.chosen:
                        place.remember(self.name)
                    place.publish(whole, self.name, checksum)
                return
            except DownloadError as error:
                if len(self.links) == 1 or partial.complete:
                    raise
                failures.append(f"\n- {error}")
        raise DownloadError(f"Every mirror of {self.name} failed:{''.join(failures)}")

    def _fetch(self, transfer: Transfer) -> None:
        self._report(transfer.partial, None)
        self.fetching = True
        try:
            transfer.tick(None)
            transfer.run()
        finally:
            self._report(transfer.partial, None)
            self.fetching = False

    def _report(self, partial: Partial, setback: Setback | None) -> None:
        self.done, self.total, self._setback = partial.held.size, partial.total, setback

    def _verified(
        self, place: Destination, partial: Partial, link: Link, stack: contextlib.ExitStack
    ) -> tuple[Partial, str | None]:
        """The file to publish and its checksum. Bytes that turn out wrong are thrown away."""
        wanted = self.checksum or partial.header["checksum"]
        os.ftruncate(partial.fd, partial.held.size)
        actual = wanted and checksum_of(partial.path, wanted, place.tick)
        if wanted and actual == wanted:
            return partial, wanted
        whole = partial
        if partial.header["encoding"]:
            plain = stack.enter_context(Partial(place.work, f"{place.key}-decoded"))
            stack.callback(plain.clear)
            try:
                _gunzip(partial.path, plain, place.tick)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                partial.clear()
                raise DownloadError(
                    f"{link.shown} arrived as broken gzip ({error}). Run the call again."
                ) from None
            # Hosts also label a stored .gz file as encoded, and then it is wanted as it is.
            stored = self.name.lower().endswith((".gz", ".tgz"))
            if wanted or not stored or files.read_at(plain.fd, 0, 2) == b"\x1f\x8b":
                whole = plain
                actual = wanted and checksum_of(plain.path, wanted, place.tick)
        if actual != wanted:
            partial.clear()
            raise DownloadError(
                f"{self.name} from {link.shown} has checksum {actual}, but {wanted} was expected. "
                "It was not kept. Check the checksum and the URL, then run the call again."
            )
        return whole, wanted


def _gunzip(path: Path, plain: Partial, tick: Callable[[], None]) -> None:
    plain.begin({})
    with gzip.open(path) as file:
        while data := file.read(BLOCK):
            plain.write(data, plain.held.size, zlib.crc32(data))
            tick()


def _parse_checksum(checksum: str) -> str:
    text = str(checksum).strip().lower()
    if not re.fullmatch(r"sha256:[0-9a-f]{64}|md5:[0-9a-f]{32}", text):
        raise ValueError(
            f"checksum={checksum!r} is not understood. "
            "Give 'sha256:' and 64 hex digits, or 'md5:' and 32."
        )
    return text


def _parse_connections(connections: int | str) -> int | None:
    if connections == "auto":
        return None
    if not isinstance(connections, int) or not 1 <= connections <= MOST_CONNECTIONS:
        raise ValueError(
            f"connections={connections!r} is not understood. "
            f"Give 'auto', or a number from 1 to {MOST_CONNECTIONS}."
        )
    return connections
