"""Several labels in one cell."""

import itertools
import warnings
from collections.abc import Collection

import numpy as np

from streamkit.errors import LabelError
from streamkit.tables.catalog import number_classes
from streamkit.util.text import examples


def split(cells: list[str]) -> list[list[str]]:
    """At bars if any cell has one, or else at commas, or else at spaces."""
    distinct = set(cells)
    mark = _mark_in(distinct)
    parts = {cell: _parts(cell, mark) for cell in distinct}
    return list(map(parts.__getitem__, cells))


def multi_hot(
    rows: list[list[str]], given: list[str] | None, where: str
) -> tuple[np.ndarray, list[str]]:
    tags = list(itertools.chain.from_iterable(rows))
    if given is None and all(tag.isdecimal() for tag in tags):
        given = sorted(set(tags), key=lambda tag: (len(tag), tag))
    labels, names = number_classes(tags, given, where)
    targets = np.zeros((len(rows), len(names)), np.float32)
    targets[np.repeat(np.arange(len(rows)), list(map(len, rows))), labels] = 1
    return targets, names


def question(labels: set[str], name: str, where: str) -> None:
    """Speak up if labels that are about to become classes look like tags."""
    mark = _mark_in(labels)
    if not _recombine(labels, mark) and not (mark and _recombine(labels, mark := None)):
        return
    several = sorted(label for label in labels if len(_parts(label, mark)) > 1)
    doubt = (
        f"{where} looks like tags: {examples(several, 3)}. Pass target={f'tags:{name}'!r} to "
        f"split them, or target={f'class:{name}'!r} not to."
    )
    if mark is None:
        raise LabelError(doubt)
    warnings.warn(f"{doubt} Each combination is now a class.", stacklevel=2)


def _mark_in(labels: Collection[str]) -> str | None:
    return next((mark for mark in "|," if any(mark in label for label in labels)), None)


def _parts(label: str, mark: str | None) -> list[str]:
    return [part.strip() for part in label.split(mark) if part.strip()]


def _recombine(labels: set[str], mark: str | None) -> bool:
    """Tags recombine and stand alone; the words of "golden retriever" do neither."""
    several = [words for label in labels if len(words := _parts(label, mark)) > 1]
    vocabulary = {word for label in labels for word in _parts(label, mark)}
    if not several:
        return False
    partly_alone = sum(any(word in labels for word in words) for words in several)
    return (
        len(labels) > len(vocabulary)
        or 2 * partly_alone > len(several)
        or any(labels.issuperset(words) for words in several)
        or (mark is None and all(word.isdecimal() for word in vocabulary))
    )
