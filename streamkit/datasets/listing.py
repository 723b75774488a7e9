"""A dataset's files and labels, as torchvision's ``ImageFolder`` lists them."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from streamkit.pipeline.pipeline import Pipeline

Pair = tuple[str, Any]


class Listing(Sequence[Pair]):
    """``(path, label)`` pairs, each made when it is asked for. It cannot be edited."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __len__(self) -> int:
        return len(self._pipeline)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> list[Pair]: ...
    def __getitem__(self, index: int | slice) -> Pair | list[Pair]:
        rows = self._pipeline.rows
        if isinstance(index, slice):
            return list(map(self._pair, rows[index].tolist()))
        return self._pair(rows.item(operator.index(index)))

    def __iter__(self) -> Iterator[Pair]:
        return map(self._pair, self._pipeline.rows.tolist())

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __repr__(self) -> str:
        return (
            repr(self[:]) if len(self) <= 4 else f"{repr(self[:3])[:-1]}, ... {len(self):,} in all]"
        )

    def positions_of(self, pairs: Any) -> np.ndarray | None:
        """Where `pairs` are in it. None unless each is one of ours, with the label it has."""
        position_of = {path: position for position, (path, _) in enumerate(self)}
        try:
            listed = [(position_of[str(path)], label) for path, label in pairs]
        except (KeyError, TypeError, ValueError):
            return None
        if all(np.array_equal(self[at][1], label) for at, label in listed):
            return np.array([at for at, _ in listed], np.int64)
        return None

    def _pair(self, row: int) -> Pair:
        records = self._pipeline.records
        return records.describe(row), records.catalog.targets[row].tolist()
