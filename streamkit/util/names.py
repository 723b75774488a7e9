"""A sequence of strings held in three flat buffers."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

_BATCH = 1 << 14


class Names(Sequence[str]):
    """Strings in any order, as slices of one blob of UTF-8.

    A list would cost a Python object per name, which every forked worker ends up copying.

    Example::

        names = Names.of(["b.jpg", "a.jpg"])
        assert names.take(np.array([1])) == ["a.jpg"]
    """

    def __init__(self, blob: bytes, starts: np.ndarray, lengths: np.ndarray) -> None:
        self.blob, self.starts, self.lengths = blob, starts, lengths

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        if isinstance(names, Names):
            return names
        if isinstance(names, list) and (whole := "".join(names)).isascii():
            return cls.packed(whole.encode(), np.fromiter(map(len, names), np.int64, len(names)))
        blob, lengths = bytearray(), []
        for name in names:
            raw = encode(name)
            blob += raw
            lengths.append(len(raw))
        return cls.packed(bytes(blob), np.array(lengths, np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Names"]) -> "Names":
        """Parts that `of` made, one after another."""
        lengths = np.concatenate([part.lengths for part in parts])
        return cls.packed(b"".join(part.blob for part in parts), lengths)

    @classmethod
    def packed(cls, blob: bytes, lengths: np.ndarray) -> "Names":
        """Names that lie end to end in `blob`."""
        lengths = narrow(lengths)
        starts = np.cumsum(lengths, dtype=np.min_scalar_type(len(blob)))
        starts -= lengths
        return cls(blob, starts, lengths)

    def take(self, indices: np.ndarray | slice) -> "Names":
        """The names at these positions, or under this mask. They share the blob."""
        if not isinstance(indices, slice) and not len(indices):
            indices = slice(0)  # an empty array is often one of floats
        return Names(self.blob, self.starts[indices], self.lengths[indices])

    def raw(self, i: int) -> bytes:
        """One name as UTF-8, which sorts in the same order as the text."""
        start = self.starts.item(i)
        return self.blob[start : start + self.lengths.item(i)]

    def __dir__(self) -> list[str]:
        return dir(Sequence)  # to users it is a sequence and no more

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, i: int) -> str: ...
    @overload
    def __getitem__(self, i: slice) -> "Names": ...
    def __getitem__(self, i: int | slice) -> "str | Names":
        if isinstance(i, slice):
            return self.take(i)
        return decode(self.raw(operator.index(i)))

    def __iter__(self) -> Iterator[str]:
        blob = self.blob
        for at in range(0, len(self), _BATCH):
            starts = self.starts[at : at + _BATCH].tolist()
            lengths = self.lengths[at : at + _BATCH].tolist()
            yield from [
                blob[start : start + length].decode("utf-8", "surrogatepass")
                for start, length in zip(starts, lengths, strict=True)
            ]

    def distinct(self) -> tuple["Names", np.ndarray]:
        """Fewer names, and where each of these is among them. Long names are all kept."""
        width = int(self.lengths.max(initial=0))
        if not 0 < width < 8:
            return self, np.arange(len(self))
        letters = np.frombuffer(self.blob, np.uint8)
        packed = self.lengths.astype(np.uint64)  # the length, then seven bytes at most
        for at in range(width):
            packed <<= np.uint64(8)
            packed |= letters.take(self.starts.astype(np.intp) + at, mode="clip") * (
                self.lengths > at
            )
        _, firsts, positions = np.unique(packed, return_index=True, return_inverse=True)
        return self.take(firsts), positions

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or isinstance(other, str | bytes):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __reduce__(self) -> tuple[object, ...]:
        # A few names out of many should not carry the whole blob along.
        few = 8 * int(self.lengths.sum()) < len(self.blob)
        names = Names.of(iter(self)) if few else self
        return Names, (names.blob, names.starts, names.lengths)

    def __repr__(self) -> str:
        if len(self) <= 6:
            return repr(list(self))
        return f"[{self[0]!r}, {self[1]!r}, {self[2]!r}, ..., {self[-1]!r}] ({len(self):,} in all)"


def encode(name: str) -> bytes:
    """UTF-8 for any string, even a file name that the system could not decode."""
    return name.encode("utf-8", "surrogatepass")


def decode(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def narrow(numbers: np.ndarray) -> np.ndarray:
    """Put numbers that are not negative in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))), copy=False)
