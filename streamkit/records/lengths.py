"""How long each sample is, found without decoding it."""

from collections.abc import Callable, Iterable

import numpy as np

from streamkit.decode.decoders import DECODERS
from streamkit.errors import LabelError, SampleError
from streamkit.records.records import Records
from streamkit.records.stored import InFiles, StoredField
from streamkit.sources import saved
from streamkit.sources.storage import digest
from streamkit.util import progress
from streamkit.util.text import examples

# The headers, a field or column, a function of the key, or the lengths themselves.
LengthsBy = None | str | Callable[[str], float] | Iterable[float]
OnFault = Callable[[int, Exception], None]

WAYS = (
    "Pass lengths= an array, a column of the table, a function of the key, or "
    '"bytes" for the sizes of the files.'
)
_AHEAD = 64


def lengths_of(records: Records, rows: np.ndarray, by: LengthsBy, on_fault: OnFault) -> np.ndarray:
    """One length for each of `rows`. See `BaseDataset.lengths`."""
    fields, catalog = _measurable(records), records.catalog
    if by is None and not fields:
        raise LabelError(f"No header in {records.name} gives a sample's length. {WAYS}")
    if by is None or (isinstance(by, str) and by in fields):
        field = by or fields[0]
        if shape := records.stored[field].shape:
            return np.full(len(rows), float(shape[0]))
        return _from_headers(records, field, rows, on_fault)
    if isinstance(by, str) and by == "bytes" and by not in catalog.columns:
        return _file_sizes(records, rows)
    keys = catalog.keys.take(rows)
    if isinstance(by, str):
        return checked(records.column(by).take(rows), len(rows), keys.__getitem__)
    if not callable(by):
        return checked(by, len(rows), keys.__getitem__)
    measured = []
    with progress.bar("Measuring", len(rows), "samples") as bar:
        for key in keys:
            measured.append(by(key))
            bar.update()
    return checked(measured, len(rows), keys.__getitem__)


def checked(given: Iterable[object], count: int, name: Callable[[int], object]) -> np.ndarray:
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


def _measurable(records: Records) -> list[str]:
    """The fields whose headers or shapes state a length, the likeliest to be meant first."""
    with_headers = [
        name
        for decoder in DECODERS.values()
        for name, used in records.decoders.items()
        if decoder.measure and used == decoder
    ]
    arrays = [name for name, one in records.stored.items() if one.shape]
    return with_headers if records.lone_images else with_headers + arrays


def _file_sizes(records: Records, rows: np.ndarray) -> np.ndarray:
    if not records.file_columns:
        raise LabelError(f"{records.name} has no files to measure. Pass lengths= an array.")
    total = np.zeros(len(rows))
    for one in records.file_columns.values():
        total[one.members[rows] >= 0] += one.files.sizes[one.present(rows)]
    return total


def _from_headers(records: Records, field: str, rows: np.ndarray, on_fault: OnFault) -> np.ndarray:
    """The lengths of these rows' files or cells. They are kept on disk for the next time."""
    stored, decoder = records.stored[field], records.decoders[field]
    assert decoder is not None
    # Folds share one measurement of the whole, which a small trial subset need not wait for.
    among = rows if 20 * len(rows) < len(records) else np.arange(len(records))
    wanted, firsts = np.unique(stored.members[among], return_index=True)

    def measure(row: int) -> float:
        return stored.length(row, decoder, records.describe(row))

    def build() -> saved.Arrays:
        return {"lengths": _measure(measure, stored, among[firsts])}

    address = f"lengths {decoder.name} {field} {stored.source.location} {digest(wanted.tobytes())}"
    edits = stored.edits(among[firsts]) if stored.may_be_edited else None
    measured = saved.arrays_or_build(address, digest(stored.identity, edits), build)["lengths"]
    lengths = measured[np.searchsorted(wanted, stored.members[rows])]
    for position in np.flatnonzero(np.isnan(lengths)).tolist():
        try:  # again, for the error
            lengths[position] = measure(int(rows[position]))
        except SampleError as error:
            on_fault(int(rows[position]), error)
            lengths[position] = 0
    return lengths


def _measure(measure: Callable[[int], float], stored: StoredField, rows: np.ndarray) -> np.ndarray:
    """The length of each row, or NaN for a bad file."""
    lengths = np.zeros(len(rows))
    with progress.bar("Reading headers", len(rows), "files") as bar:
        for position, row in enumerate(rows.tolist()):
            if isinstance(stored, InFiles) and stored.files.is_remote and position % _AHEAD == 0:
                coming = stored.present(rows[position : position + _AHEAD])
                stored.files.ahead(coming[stored.files.sizes[coming] < 1 << 20], now=True)
            try:
                lengths[position] = measure(row)
            except SampleError:
                lengths[position] = np.nan
            bar.update()
    return lengths
