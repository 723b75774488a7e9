"""What a notebook shows for a dataset."""

from typing import TYPE_CHECKING

import numpy as np

from streamkit import markup
from streamkit.errors import StreamkitError
from streamkit.memory.ledger import ledger
from streamkit.units import format_size

if TYPE_CHECKING:
    from streamkit.datasets.base import BaseDataset


def html(dataset: "BaseDataset") -> str:
    facts = [("source", dataset._name), ("samples", f"{len(dataset):,}")]
    if dataset.classes:
        facts.append(("classes", f"{len(dataset.classes):,}"))
    facts += [("decoded", _decoded(dataset)), ("cached now", f"{dataset._cached_share():.0%}")]
    counts = zip(dataset.classes, class_counts(dataset), strict=False)
    bars = markup.bars([(name, count, f"{count:,}") for name, count in counts])
    return markup.card(type(dataset).__name__, facts, bars)


def class_counts(dataset: "BaseDataset") -> list[int]:
    """Samples of each class, or with each tag. Empty if the targets are neither."""
    targets, classes = dataset.targets, len(dataset.classes)
    if targets.ndim == 1 and targets.dtype.kind == "i" and classes:
        return np.bincount(targets[targets >= 0], minlength=classes)[:classes].tolist()
    if targets.shape[1:] == (classes,) and ((targets == 0) | (targets == 1)).all():
        return np.count_nonzero(targets, axis=0).tolist()
    return []


def _decoded(dataset: "BaseDataset") -> str:
    cache, each = dataset._cache, None
    if cache and (count := int(cache.ram.has(slice(None)).sum())):
        each = cache.ram.size / count
    elif len(dataset):
        try:
            each = dataset._estimate(dataset._rows[:: max(1, len(dataset) // 5)][:5])
        except StreamkitError:
            each = None
    if each is None:
        return "not known until a sample is read"
    total, budget = each * len(dataset), ledger().budget
    verdict = "fits in" if total <= budget else f"{budget / total:.0%} fits in"
    return f"about {format_size(total)}; {verdict} the budget of {format_size(budget)}"
