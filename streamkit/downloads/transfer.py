"""Filling a partial download from one link, over one connection or several."""

import time
import zlib
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamkit.downloads.http.retry import Backoff, Setback, Transient
from streamkit.downloads.partial import BLOCK, Partial, Record
from streamkit.errors import DownloadError
from streamkit.util import files
from streamkit.util.concurrency import stopping, threads

if TYPE_CHECKING:
    from streamkit.downloads.http.connection import Reply
    from streamkit.downloads.http.link import Link

# Bytes fetched again and compared, wherever new bytes join old ones.
OVERLAP = 1 << 14
# The least that is worth a connection of its own.
SHARE = 4 << 20
# On a fast link, more connections only compete for the cores: eight ran at half the speed of two.
FEW, MANY, FAST = 2, 8, 128 << 20
RESTARTS = 4
# Seconds that a slow connection may spend filling one block.
PATIENCE = 0.5
ENDLESS = 1 << 62
# What closes a range while the size is not known: more than any file, yet within a server's types.
FAR = 1 << 42
# Seconds for which the connections of a round that has ended are waited for.
LINGERING = 0.3


class Restart(Exception):
    """What the host sends cannot be joined to what is held."""


@dataclass(eq=False)
class Span:
    """Bytes still missing. `start` advances as they arrive."""

    start: int
    stop: int
    taken: bool = False


@dataclass
class Transfer:
    """Rounds of connections to one link, until the file is whole or the link is given up."""

    link: "Link"
    partial: Partial
    # None starts with FEW, and goes up to MANY if they are slow.
    connections: int | None
    # Whether the caller has a checksum, which makes joining safe without a validator.
    checked: bool
    # Sees the header and the bytes held before any are written, and may raise to stop.
    admit: Callable[[Record, int], None]
    # Called often on the caller's thread, with any try that is awaited. It may raise to stop.
    tick: Callable[[Setback | None], None]
    # The host has answered a range with all of the file, so ranges are now as plain as can be.
    is_wary: bool = False

    def run(self) -> None:
        partial, restarts, fresh = self.partial, 0, False
        while not partial.complete:
            before = partial.held.size
            try:
                Round(self, fresh).run()
            except Restart as error:
                if (restarts := restarts + 1) > RESTARTS:
                    raise DownloadError(
                        f"{self.link.shown} had to start over {RESTARTS} times: {error}. "
                        "Try again later, or give a mirror."
                    ) from None
                fresh = True
                continue
            except Transient as error:
                # Another connection may have got further since the one that gave up.
                if fresh or partial.held.size <= before or error.wait or self.connections == 1:
                    raise DownloadError(
                        f"Gave up on {self.link.shown}: {str(error).rstrip('.')}. "
                        "Run the same call again to resume."
                    ) from None
                self.connections = 1
            fresh = False


class Round:
    """Connections working on one version of the file. The first to be answered starts the rest."""

    def __init__(self, transfer: Transfer, fresh: bool) -> None:
        self.transfer, self.link, self.partial = transfer, transfer.link, transfer.partial
        self.lock = self.partial.lock
        # Validators of different mirrors cannot be compared.
        self.same_host = self.partial.header.get("address") == self.link.address
        self.plain = fresh
        self.fresh = fresh or not (self.same_host or (self.partial.header and transfer.checked))
        gaps = self.partial.held.gaps(self.partial.total or ENDLESS)
        self.spans = [Span(0, ENDLESS)] if self.fresh else [Span(*gap) for gap in gaps]
        self.replies: set[Reply] = set()
        self.admitted = self.spread = False
        self.workers = 0
        self.backoffs: list[Backoff] = []
        self.width = transfer.connections or FEW
        self.since = (0.0, 0)  # the time and the bytes held when the connections were spread
        self.error: BaseException | None = None
        self.endings: list[futures.Future[None]] = []  # one for each connection's thread
        self.over = stopping.Stop()  # once it is set, no connection may touch the file

    def run(self) -> None:
        try:
            self._spawn()
            while not self.over.wait(0.05):
                self.transfer.tick(self._setback())
                self.partial.checkpoint()
                self._widen()
        finally:
            with self.lock:
                self.over.set()
            futures.wait(self.endings, LINGERING)
        if self.error and not (self.admitted and self.partial.complete):
            raise self.error

    def _setback(self) -> Setback | None:
        """The next try that is awaited. None while some connection is being answered."""
        if self.replies:
            return None
        setbacks = [one.setback for one in list(self.backoffs) if one.setback]
        coming = [one for one in setbacks if one.until > time.monotonic()]
        return min(coming or setbacks[-1:], key=lambda one: one.until, default=None)

    def _spawn(self) -> None:
        with self.lock:
            self.workers += 1
            self.endings.append(threads.Helper(self._work, "download", self.over).future)

    def _work(self) -> None:
        self.backoffs.append(backoff := Backoff())
        error: BaseException | None = None
        try:
            while backoff.persist(lambda: self._fetch_next(backoff)):
                pass
        except BaseException as failure:
            error = failure
        with self.lock:
            self.workers -= 1
            if self.over.is_set():
                return
            self.error = error or self.error
            # A host may refuse extra connections and still serve the others.
            fatal = error and not isinstance(error, Transient | DownloadError)
            if fatal or not self.workers or (self.admitted and self.partial.complete):
                self.over.set()

    def _fetch_next(self, backoff: Backoff) -> bool:
        """Make one request for a span that is missing. False if there is none to take."""
        if not (span := self._take()):
            return False
        before = span.start
        try:
            self._fetch(span)
        finally:
            span.taken = False
            if span.start > before:
                backoff.progressed()
        return True

    def _take(self) -> Span | None:
        with self.lock:
            stopping.check()
            self.spans = [span for span in self.spans if span.start < span.stop or span.taken]
            free = next((span for span in self.spans if not span.taken), None) or self._split()
            if free:
                free.taken = True
            return free

    def _split(self) -> Span | None:
        """Cut the largest span in two, so that a slow connection does not hold up the end."""
        large = max(self.spans, key=lambda span: span.stop - span.start, default=None)
        if not self.spread or large is None or large.stop - large.start < 2 * SHARE:
            return None
        half = Span((large.start + large.stop) // 2, large.stop)
        large.stop = half.start
        self.spans.append(half)
        return half

    def _fetch(self, span: Span) -> None:
        with self.lock:
            stopping.check()
            overlap = 0 if self.fresh else min(OVERLAP, self.partial.held.run_before(span.start))
            start = span.start - overlap
            expected = files.read_at(self.partial.fd, start, overlap)
            headers = {} if self.plain else self._asking_for(start, span.stop)
        with self.link.get(headers) as reply:
            could_be_plainer = "If-Range" in headers or headers.get("Range", "").endswith("-")
            if reply.status == 200 and (start or self.spread) and could_be_plainer:
                self.transfer.is_wary = True
                return
            with self.lock:
                stopping.check()
                position = self._accept(reply, start)
                self.replies.add(reply)
            try:
                before = span.start
                while position < start:
                    position += len(self._read(reply, min(BLOCK, start - position), exact=True))
                if self._read(reply, overlap, exact=True) != expected:
                    raise Restart("the file changed on the host")
                self._copy(reply, span)
            finally:
                with self.lock:
                    self.replies.discard(reply)
        if self.partial.total is None and self._ended(reply, span.start):
            with self.lock:
                stopping.check()
                self.partial.note({"total": span.start})
                span.stop = span.start
        elif span.start < span.stop and (span.start == before or reply.status == 200):
            raise Transient("the host sent less than was asked for")

    def _asking_for(self, start: int, stop: int) -> dict[str, str]:
        """The headers for a range. Some hosts serve only closed ones, or none with If-Range."""
        is_wary = self.transfer.is_wary
        last = min(stop, start + FAR) - 1 if is_wary or stop < ENDLESS else ""
        headers = {"Range": f"bytes={start}-{last}"}
        is_conditional = self.same_host and not (self.fresh or is_wary or self._has_same_version())
        if is_conditional and (validator := self.partial.header["validator"]):
            headers["If-Range"] = validator
        return headers

    def _has_same_version(self) -> bool:
        """Whether the host vouches for the same content, whatever each server's validator is."""
        version = self.link.version
        return version is not None and version == self.partial.header["checksum"]

    def _accept(self, reply: "Reply", start: int) -> int:
        """Check that a reply belongs to the file held, and say where its body starts."""
        partial = self.partial
        if reply.status == 206 and reply.range and reply.range[0] <= start:
            position, _, total = reply.range
        elif reply.status == 200 and start == 0 and not self.spread:
            position, total = 0, reply.length
        else:
            # A 200 is not used here: some hosts send it with only the slice asked for.
            raise Restart("the file changed, or the host cannot resume")
        encoding = reply.headers["Content-Encoding"].strip().lower() if reply.encoded else None
        header = partial.header
        if self.fresh:
            header = {
                "address": self.link.address,
                "name": self.link.name,
                "total": total,
                "validator": reply.validator,
                "encoding": encoding,
                "checksum": self.link.checksum,
            }
        elif (
            encoding != header["encoding"]
            or _differ(total, partial.total)
            or (total is not None and total < start)
            or (
                self.same_host
                and _differ(reply.validator, header["validator"])
                and not self._has_same_version()
            )
            or _differ(self.link.checksum if self.same_host else None, header["checksum"])
        ):
            raise Restart("the file changed on the host")
        if not self.admitted:
            self.transfer.admit(header | {"total": total}, 0 if self.fresh else partial.held.size)
            if self.fresh:
                partial.begin(header)
                self.same_host = True
            self.admitted, self.fresh, self.plain = True, False, False
        if total is not None:
            if partial.total is None:
                partial.note({"total": total})
            for span in self.spans:
                span.stop = min(span.stop, total)
            safe = self.transfer.checked or header["validator"] or header["checksum"]
            if reply.status == 206 and safe and not self.spread:
                self._spread()
        return position

    def _spread(self) -> None:
        self.spread, self.since = True, (time.monotonic(), self.partial.held.size)
        while len(self.spans) < self.width and self._split():
            pass
        for _ in range(min(self.width, len(self.spans)) - self.workers):
            self._spawn()

    def _widen(self) -> None:
        with self.lock:
            began, held_then = self.since
            seconds = time.monotonic() - began
            is_slow = seconds > 0.1 and self.partial.held.size - held_then < FAST * seconds
            may_widen = self.transfer.connections is None and self.width < MANY and self.spread
            if may_widen and is_slow and not self.over.is_set():
                self.width = MANY
                self._spread()

    def _read(self, reply: "Reply", count: int, exact: bool = False) -> bytes:
        pieces, deadline = [], time.monotonic() + PATIENCE
        try:
            while count and (piece := reply.read(count)):
                stopping.check()
                pieces.append(piece)
                count -= len(piece)
                if not exact and time.monotonic() > deadline:
                    break
        except Transient:
            # Keep what came before a cut. The next read raises again.
            if exact or not pieces:
                raise
        if count and exact:
            if self.partial.total is None:
                raise Restart("the file changed on the host")
            raise Transient("the host sent less than was asked for")
        return b"".join(pieces)

    def _copy(self, reply: "Reply", span: Span) -> None:
        stop = reply.range[1] if reply.range else ENDLESS
        # A split leaves at least SHARE bytes, so it never cuts into the block being read.
        while data := self._read(reply, max(0, min(BLOCK, min(stop, span.stop) - span.start))):
            crc = zlib.crc32(data)
            with self.lock:
                stopping.check()
                self.partial.write(data, span.start, crc)
                span.start += len(data)
            del data  # so that a connection does not hold two blocks

    def _ended(self, reply: "Reply", position: int) -> bool:
        """Tell the end of a file of unknown size from a cut."""
        if reply.status == 200 and "chunked" in reply.headers.get("Transfer-Encoding", "").lower():
            return True
        with self.link.get({"Range": f"bytes={position}-{position + BLOCK}"}) as more:
            if more.status == 206:
                return more.range is not None and more.range[1] <= position
            return more.status == 416 or more.length in (None, position)


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other
