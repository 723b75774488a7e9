"""Which samples each fold trains and validates on, from the arguments of `folds`."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from streamkit.datasets.base import BaseDataset
from streamkit.errors import LabelError
from streamkit.records.foreign import ForeignRecords, catalog_of
from streamkit.records.labels.ids import Matcher
from streamkit.util.names import Names
from streamkit.util.text import examples

# One value for each sample: a column's name, a function of the key, or the values themselves.
PerSample = str | Callable[[str], object] | Iterable[object]
Stratify = PerSample | bool | None
# The positions to train on, and those to validate on.
Split = tuple[np.ndarray, np.ndarray]


class Splitter(Protocol):
    """One of scikit-learn's, such as ``StratifiedGroupKFold``."""

    def split(self, X: Any, y: Any, groups: Any) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


Splits = int | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]


class _Default(int):
    """A number that the caller did not give."""


USUAL_K = _Default(5)


def choose_splits(
    dataset: BaseDataset,
    k: Splits,
    stratify: Stratify,
    groups: PerSample | None,
    column: PerSample | None,
    seed: int,
) -> list[Split]:
    grouping = None if groups is None else _values(dataset, groups, "groups")
    if column is not None:
        return _by_column(dataset, column, grouping, k)
    if isinstance(k, Iterable) or hasattr(k, "split"):
        return _as_given(dataset, k, stratify, grouping)
    return _assigned(dataset, operator.index(k), stratify, grouping, seed)


def _assigned(
    dataset: BaseDataset, k: int, stratify: Stratify, groups: np.ndarray | None, seed: int
) -> list[Split]:
    if k < 2:
        raise ValueError(f"k must be at least 2, not {k}.")
    if groups is None:
        groups = _copies(dataset)
    else:
        _require_together(dataset, groups := _codes(groups), "groups")
    return _splits_of(_fold_of_each(len(dataset), k, _strata(dataset, stratify, k), groups, seed))


def _by_column(
    dataset: BaseDataset, column: PerSample, groups: np.ndarray | None, k: object
) -> list[Split]:
    fold_of = _given(_values(dataset, column, "column"), None if groups is None else _codes(groups))
    _require_together(dataset, fold_of, "column")
    every = _splits_of(fold_of)
    if k is not USUAL_K and not (isinstance(k, int | np.integer) and k == len(every)):
        raise ValueError(f"column= has {len(every)} folds, but k is {k!r:.60}. Leave out one.")
    return every


def _splits_of(fold_of: np.ndarray) -> list[Split]:
    numbers = range(fold_of.max() + 1)
    return [(np.flatnonzero(fold_of != one), np.flatnonzero(fold_of == one)) for one in numbers]


def _as_given(
    dataset: BaseDataset, given: Any, stratify: Stratify, groups: np.ndarray | None
) -> list[Split]:
    """The splits of a splitter or of a list, once they are seen not to leak."""
    positions = np.arange(len(dataset))
    if isinstance(given, str):
        raise TypeError(
            f"k is a number, a splitter or a list. For a column, pass column={given!r}."
        )
    if hasattr(given, "split"):
        given = given.split(positions[:, None], _labels_to_split_by(dataset, stratify), groups)
    every = [(_positions(dataset, train), _positions(dataset, val)) for train, val in given]
    if not every:
        raise ValueError("k has no splits. If it is a generator, it may have been used up.")
    units = {
        "samples": positions,
        "rows of one file": _copies(dataset),
        "samples of one group": None if groups is None else _codes(groups),
    }
    for (what, marks), (train, val) in itertools.product(units.items(), every):
        if marks is not None and (shared := np.isin(marks[val], marks[train])).any():
            raise LabelError(
                f"A split both trains and validates on {what}, such as "
                f"{examples(dataset.keys.take(val[shared]), 3)}. Use a splitter that keeps groups "
                "together, such as GroupKFold, with groups=. For files, that is dataset.keys."
            )
    return every


def _positions(dataset: BaseDataset, indices: ArrayLike) -> np.ndarray:
    positions = np.arange(len(dataset))
    labels = catalog_of(dataset).table_index if hasattr(indices, "get_indexer") else None
    if labels is not None and not np.array_equal(labels, positions):
        raise LabelError(
            "k has a pandas Index, whose labels are not the positions of this dataset's samples. "
            "Pass positions, as np.flatnonzero(frame.fold == 0) gives, or pass column=."
        )
    return positions[np.asarray(indices)]


def _labels_to_split_by(dataset: BaseDataset, stratify: Stratify) -> np.ndarray | None:
    if stratify is None or stratify is False:
        return None
    if stratify is True or (isinstance(stratify, str) and stratify == "auto"):
        return None if (dataset.targets == -1).all() else dataset.targets
    return _values(dataset, stratify, "stratify")


def _values(dataset: BaseDataset, given: PerSample, argument: str) -> np.ndarray:
    """One value for each sample."""
    if isinstance(given, str):
        pipeline = dataset.__streamkit_pipeline__()
        given = pipeline.records.column(given).take(pipeline.rows)
    elif callable(given):
        given = [given(key) for key in dataset.keys]
    elif hasattr(given, "iloc"):
        given = _by_index(dataset, given, argument)
    values = np.asarray(given if hasattr(given, "__array__") else list(given))
    if values.ndim == 0 or len(values) != len(dataset):
        raise LabelError(
            f"{argument}= has {values.size:,} values for {len(dataset):,} samples. "
            "Give one for each, in the order of dataset.keys."
        )
    if values.ndim == 1:
        blank = [str(value) in ("", "nan", "None", "<NA>") for value in values.tolist()]
        if any(blank):
            keys = examples(dataset.keys.take(np.array(blank)))
            raise LabelError(f"{argument}= has no value for {keys}. Fill those in.")
    return values.astype(str) if values.dtype == object else values


def _by_index(dataset: BaseDataset, series: Any, argument: str) -> Iterable[object]:
    """The values of a Series in the samples' order. Its index is of table rows, or else of keys."""
    if series.index.dtype.kind in "iu" and series.index.name is None:
        return _by_table_rows(dataset, series, argument)
    index = Names.of(map(str, series.index))
    has_no_names = isinstance(dataset.__streamkit_pipeline__().records, ForeignRecords)
    if has_no_names or index == dataset.keys:
        return series
    rows = Matcher(index, None).find(dataset.keys)
    if (rows < 0).any():
        raise LabelError(
            f"The index of {argument}= does not have {examples(dataset.keys.take(rows < 0), 3)} "
            "exactly once. Index it by dataset.keys, or pass .to_numpy() if it is in their order."
        )
    return series.iloc[rows]


def _by_table_rows(dataset: BaseDataset, series: Any, argument: str) -> Iterable[object]:
    catalog, index = catalog_of(dataset), series.index
    own = catalog.columns.get(getattr(series, "name", None) or "")
    if own is not None and list(map(str, own)) == list(map(str, series)):
        return series  # the table's own column, whatever became of its index
    wanted = catalog.table_index
    if wanted is not None and np.array_equal(wanted, index):
        return series
    # An index of 0, 1, 2 and so on may be that of the table, or may only count the samples.
    only_counts = np.array_equal(index, np.arange(len(dataset)))
    is_covered = wanted is not None and index.is_unique and np.isin(wanted, index).all()
    if is_covered and not only_counts:
        return series.loc[wanted]
    if index.is_monotonic_increasing and not is_covered:
        return series
    raise LabelError(
        f"The index of {argument}= is {examples(index.tolist())}, which does not show which value "
        "is whose. Pass the name of the table's column, a Series indexed by dataset.keys, or "
        ".to_numpy() if the values are in the order of the samples."
    )


def _copies(dataset: BaseDataset) -> np.ndarray | None:
    """A number for each sample, which its copies share. None if there are no copies."""
    pipeline = dataset.__streamkit_pipeline__()
    # A table may spell one file's name in two ways, so keys count only where there are no files.
    files = [one.members[pipeline.rows] for one in pipeline.records.file_columns.values()]
    marks = files or [dataset.keys.hashes()]
    if len(np.unique(marks[0])) == len(dataset):
        return None
    codes = _codes(np.stack(marks, axis=1))
    return codes if codes.max() + 1 < len(codes) else None


def _require_together(dataset: BaseDataset, values: np.ndarray, argument: str) -> None:
    if (copies := _copies(dataset)) is None:
        return
    first_copies = np.unique(copies, return_index=True)[1][copies]
    if (parted := values != values[first_copies]).any():
        raise LabelError(
            f"{argument}= differs between the repeated rows of "
            f"{examples(sorted(set(dataset.keys.take(parted))), 3)}, which could then be both "
            "trained and validated on. Give all rows of a sample one value."
        )


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True, axis=0)[1].reshape(-1)


def _strata(dataset: BaseDataset, stratify: Stratify, k: int) -> np.ndarray | None:
    if stratify is None or stratify is False:
        return None
    targets = dataset.targets
    if isinstance(stratify, str) and stratify == "auto":
        are_classes = targets.ndim == 1 and targets.dtype.kind == "i"
        records = dataset.__streamkit_pipeline__().records
        if isinstance(records, ForeignRecords) and not (are_classes and (targets != -1).any()):
            _warn_of_no_strata(records.name, has_labels=not are_classes)
        return _codes(targets) if are_classes else None
    if stratify is True and (targets == -1).all():
        raise LabelError("stratify=True needs labels, and this dataset has none. Pass an array.")
    values = targets if stratify is True else _values(dataset, stratify, "stratify")
    return strata_of(values, k)


def _warn_of_no_strata(name: str, has_labels: bool) -> None:
    why = f"no labels were found in {name}. Pass them as stratify=labels"
    if has_labels:
        why = f"the labels of {name} are not integers. Pass stratify=True to balance them"
    warnings.warn(f"The folds cannot be stratified: {why}, or pass stratify=False.", stacklevel=6)


def _given(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Number the given folds in sorted order, by value where they are numbers."""
    try:
        values = values.astype(float)
        validated = values != -1
    except ValueError:
        validated = np.ones(len(values), bool)
    fold_of = np.full(len(values), -1)
    fold_of[validated] = _codes(values[validated])
    if len(np.unique(fold_of)) < 2:
        raise LabelError("column= puts every sample in one fold. Give at least two values.")
    if groups is not None and len(np.unique([groups, fold_of], axis=1).T) > groups.max() + 1:
        raise LabelError("column= splits a group between folds. Correct it, or leave out groups=.")
    return fold_of


def _fold_of_each(
    count: int, k: int, strata: np.ndarray | None, groups: np.ndarray | None, seed: int
) -> np.ndarray:
    """A fold number for each sample. `strata` and `groups` are small integers, or None."""
    # NumPy promises that this generator's stream never changes, so a seed always means one split.
    random = np.random.RandomState(seed % 2**32)
    if strata is None:
        strata = np.zeros(count, np.int64)
    units = count if groups is None else int(groups.max(initial=-1)) + 1
    if units < k:
        what = "samples" if groups is None else "groups"
        raise LabelError(f"Cannot make {k} folds from {units} {what}. Lower k.")
    if groups is not None:
        return _by_group(k, strata, groups, random)
    order = random.permutation(count)
    fold = np.empty(count, np.int64)
    fold[order[np.argsort(strata[order], kind="stable")]] = np.arange(count) % k
    return fold


def strata_of(values: np.ndarray, k: int) -> np.ndarray:
    """Classes as they are, numbers by decile, tags by the rarest, and other columns combined."""
    if values.ndim > 1:
        table = values.reshape(len(values), -1)
        are_numbers = table.dtype.kind in "biuf"
        if not are_numbers or (table > 1).any():
            combined = _codes(np.stack([strata_of(column, k) for column in table.T], axis=1))
            # Many columns, such as counts of tags, give too few of each combination to share out.
            if not are_numbers or combined.max() < len(values) // k:
                return combined
        present = table > 0
        rarity = np.where(present, present.sum(axis=0), len(values) + 1)
        return np.where(present.any(axis=1), rarity.argmin(axis=1) + 1, 0)
    distinct, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind == "f" and len(distinct) > 10:
        bins = max(1, min(10, len(values) // k))
        return np.argsort(np.argsort(values, kind="stable")) * bins // len(values)
    return codes


def _by_group(
    k: int, strata: np.ndarray, groups: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    """Give each group, weightiest first, to the fold that is shortest of its classes."""
    totals = np.bincount(strata)
    sizes = np.bincount(groups)
    members = np.split(strata[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    # A group with much of a rare class is harder to place than a merely large one.
    weight = np.bincount(groups, 1 / totals[strata]).round(12)
    order = random.permutation(len(sizes))
    held = np.zeros((k, len(totals)))
    load = np.zeros(k)
    fold_of = np.empty(len(sizes), np.int64)
    for group in order[np.argsort(-weight[order], kind="stable")]:
        classes, counts = np.unique(members[group], return_counts=True)
        shares = counts / totals[classes]
        fold = np.lexsort((load, (held[:, classes] @ shares).round(12)))[0]
        held[fold, classes] += shares
        load[fold] += sizes[group]
        fold_of[group] = fold
    return fold_of[groups]
