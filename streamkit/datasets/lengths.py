"""How long each sample is, found without decoding it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from streamkit import progress
from streamkit.datasets.labels import examples
from streamkit.decode import formats
from streamkit.errors import LabelError, SampleError
from streamkit.sources import saved
from streamkit.sources.index import Index
from streamkit.sources.names import Names
from streamkit.sources.source import Source
from streamkit.sources.storage import digest

if TYPE_CHECKING:
    from streamkit.datasets.base import BaseDataset

WAYS = (
    "Pass lengths= an array, a column of the table, a function of the key, or "
    '"bytes" for the sizes of the files.'
)
_AHEAD = 64


def lengths_of(dataset: "BaseDataset", by: Any) -> np.ndarray:
    """One length for each sample of a view. See `BaseDataset.lengths`."""
    fields, columns = dataset._measurable(), dataset._catalog.columns
    if by is None and not fields:
        raise LabelError(f"No header in {dataset._name} gives a sample's length. {WAYS}")
    if by is None or (isinstance(by, str) and by in fields):
        return _from_headers(dataset, *fields[by or next(iter(fields))])
    if isinstance(by, str) and by == "bytes" and by not in columns:
        return _file_sizes(dataset)
    if isinstance(by, str):
        by = dataset._column(by)
    elif callable(by):
        with progress.bar("Measuring", len(dataset), "samples") as bar:
            by = [(by(key), bar.update())[0] for key in dataset.keys]
    return checked(by, len(dataset), dataset.keys.__getitem__)


def checked(given: Any, count: int, name: Callable[[int], Any]) -> np.ndarray:
    """Lengths from a user, as float64."""
    try:
        lengths = np.array(given if hasattr(given, "__len__") else list(given), np.float64)
    except (TypeError, ValueError) as error:
        raise LabelError(f"Lengths must be numbers ({error}). {WAYS}") from None
    if lengths.shape != (count,):
        raise LabelError(
            f"There are {lengths.size:,} lengths for {count:,} samples. Give one for each, as "
            "fold.train.lengths() does for a fold."
        )
    if len(bad := np.flatnonzero(~(np.isfinite(lengths) & (lengths >= 0)))):
        raise LabelError(
            f"Samples {examples([name(i) for i in bad.tolist()])} have a length that is missing or "
            "negative. Correct it."
        )
    return lengths


def _file_sizes(dataset: "BaseDataset") -> np.ndarray:
    if not (files := dataset._files()):
        raise LabelError(f"{dataset._name} has no files to measure. Pass lengths= an array.")
    picked = [(source, members[dataset._rows]) for source, members in files]
    return np.array([source._sizes[at] * (at >= 0) for source, at in picked], float).sum(0)


def _from_headers(
    dataset: "BaseDataset", source: Source, members: np.ndarray, kind: str
) -> np.ndarray:
    # Folds share one measurement of the whole, which a small trial subset need not wait for.
    rows = dataset._rows
    wanted = np.unique(members[rows] if 20 * len(rows) < len(members) else members)

    def build() -> Index:
        nameless = np.zeros(len(wanted), np.uint8)
        values = _measure(source, wanted, kind).view(np.uint64)
        return Index(Names(b"", nameless, nameless), {"value": values}, [])

    address = f"lengths {kind} {source._location} {digest(wanted.tobytes())}"
    measured = saved.load_or_build(address, source._identity, build).columns["value"]
    lengths = measured.view(np.float64)[np.searchsorted(wanted, members[rows])]
    for position in np.flatnonzero(np.isnan(lengths)).tolist():
        try:  # again, for the error
            lengths[position] = _length(source, int(members[rows[position]]), kind)
        except SampleError as error:
            dataset._fail(int(rows[position]), error)
            lengths[position] = 0
    return lengths


def _measure(source: Source, members: np.ndarray, kind: str) -> np.ndarray:
    """NaN stands for a bad file."""
    lengths = np.zeros(len(members))
    with progress.bar("Reading headers", len(members), "files") as bar:
        for position, member in enumerate(members.tolist()):
            if source._is_remote and position % _AHEAD == 0:
                coming = members[position : position + _AHEAD]
                source._ahead(coming[(coming >= 0) & (source._sizes[coming] < 1 << 20)], now=True)
            try:
                lengths[position] = _length(source, member, kind) if member >= 0 else 0
            except SampleError:
                lengths[position] = np.nan
            bar.update()
    return lengths


def _length(source: Source, member: int, kind: str) -> float:
    with source.open(source.names[member]) as file:
        return formats.length(kind, file, source._describe(member))
