"""The object that `sk.open` returns."""

import collections
import io
import posixpath
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from streamkit import markup, settings
from streamkit.errors import SampleError, SourceError
from streamkit.memory.pressure import require
from streamkit.sources import limits
from streamkit.sources.names import Names, encode
from streamkit.sources.ordering import find, span, spelling
from streamkit.sources.reader import Reader, join
from streamkit.sources.storage import digest
from streamkit.units import format_size

# A folder or archive above a source: gives the bytes and description of a file in it, or None.
Place = Callable[[str], tuple[bytes, str] | None]


class Source:
    """The files of a folder or archive, read where they lie. Get one from `sk.open`.

    It can be used from any thread or forked child, and pickled.

    Example::

        with sk.open("photos.zip") as source:
            first = source.read(source.names[0])
    """

    def __init__(self, reader: Reader, folder: str = "", above: Sequence[Place] = ()) -> None:
        self._reader, self._folder, self._above = reader, folder, above
        self._rows = span(reader.index.names, folder)
        self._names = reader.index.names
        self._location, self._identity = reader.location, reader.identity
        if folder:
            self._location = join(reader.location, folder)
            self._identity = digest(reader.identity, folder)
            some, cut = self._names[self._rows.start : self._rows.stop], len(encode(folder)) + 1
            self._names = Names(some.blob, some.starts + cut, some.lengths - cut)

    @property
    def names(self) -> Names:
        """The names of the files, sorted, with ``/`` between folders.

        Example: ``source.names[0] == "cat/001.jpg"``.
        """
        return self._names

    def read(self, name: str) -> bytes:
        """The bytes of one file.

        Example: ``json.loads(source.read("meta.json"))``.
        """
        return self._read_at(self._row(name) - self._rows.start)

    def open(self, name: str) -> BinaryIO:
        """One file, as a seekable binary file object.

        It is read on demand, except that a compressed member of a zip is read whole.

        Example: ``pandas.read_csv(source.open("train.csv"))``.
        """
        row = self._row(name)
        if self._reader.opens_whole(row):
            return io.BytesIO(self._read_at(row - self._rows.start))
        return self._reader.open(row)

    def close(self) -> None:
        """Close the archive's file. A later read opens it again.

        Example: ``source.close()`` before unmounting a drive.
        """
        self._reader.close()

    def __len__(self) -> int:
        return len(self._rows)

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self._reader, self._folder, self._above)

    def __repr__(self) -> str:
        count = f"{len(self):,} file{'' if len(self) == 1 else 's'}"
        return f"<Source {self._location!r}: {count}, {format_size(self._sizes.sum(dtype=float))}>"

    def _repr_html_(self) -> str:
        some = self._names[:: 1 + len(self) // 50_000]
        tops = collections.Counter("".join(name.partition("/")[:2]) for name in some)
        folders = [(top, n * len(self) // len(some)) for top, n in tops.items() if top[-1] == "/"]
        about = "" if len(some) == len(self) else "about "
        facts = [
            ("location", self._location),
            ("files", f"{len(self):,}, {format_size(self._sizes.sum(dtype=float))}"),
            *[("first", name) for name in self._names[:1]],
        ]
        return markup.card(
            "Source", facts, markup.bars([(t, n, f"{about}{n:,}") for t, n in folders])
        )

    # The rest is for streamkit's other layers. Positions are those of `names`.

    @cached_property
    def _sizes(self) -> np.ndarray:
        """Each file's uncompressed size, as int64."""
        sizes = self._reader.index.columns["size"]
        return sizes[self._rows.start : self._rows.stop].astype(np.int64)

    def _read_at(self, i: int) -> bytes:
        size = self._sizes.item(i)
        if size > settings.limit("max_member_size"):
            limits.check_size(self._describe(i), size, SampleError)
        if size > 1 << 24:
            require(2 * size, self._describe(i))  # the bytes, and what they are decoded to
        return self._reader.read(self._rows[i])

    @property
    def _is_remote(self) -> bool:
        return self._reader.is_remote

    def _ahead(self, positions: np.ndarray, now: bool) -> list[Future[None]]:
        """Start fetching files that are needed `now`, or by a later batch."""
        return self._reader.ahead((positions + self._rows.start).tolist(), now)

    def _find(self, name: str) -> int:
        """The position of `name`, or -1. Accents may be composed or not."""
        at = find(self._names, name)
        return at if at >= 0 or name.isascii() else find(self._names, spelling(self._names, name))

    def _describe(self, i: int) -> str:
        """Location and name together, for messages."""
        return self._reader.describe(self._rows[i])

    def _under(self, folder: str) -> "Source":
        """A view of one folder, with names relative to it. It shares the index and the file."""
        folder = spelling(self._names, folder.strip("/"))
        if not folder:
            return self
        if not span(self._names, folder):
            raise self._missing("folder", folder)
        return Source(self._reader, posixpath.join(self._folder, folder), self._above)

    def _row(self, name: str) -> int:
        if not isinstance(name, str):
            raise TypeError(f"Expected a name from source.names, not {name!r}.")
        if (i := self._find(name)) < 0:
            raise self._missing("file", name)
        return self._rows[i]

    def _missing(self, kind: str, name: str) -> SourceError:
        """Say that `name` is absent, and what the nearest folder above it does hold."""
        parent = name
        while parent and not span(self._names, parent):
            parent = parent.rpartition("/")[0]
        rows, prefix = span(self._names, parent), f"{parent}/" if parent else ""
        at, held = rows.start, list[str]()
        while at < rows.stop and len(held) < 8:
            child, slash, _ = self._names[at][len(prefix) :].partition("/")
            held.append(repr(prefix + child + slash))
            at = span(self._names, prefix + child).stop if slash else at + 1
        listed = ", ".join(held) + (", ..." if at < rows.stop else "")
        hint = f"Choose from what it holds: {listed}" if held else "It holds no files."
        return SourceError(f"{self._location} has no {kind} {name!r}. {hint}")
