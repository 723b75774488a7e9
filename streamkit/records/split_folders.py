"""Sources that hold ``train/``, ``val/`` and the like."""

import posixpath
import warnings
from collections.abc import Sequence

from streamkit.errors import SourceError
from streamkit.sources.fileset import FileSet
from streamkit.util.split_names import SPLITS, split_in
from streamkit.util.text import examples


def find_split(source: FileSet, split: str) -> tuple[str, list[str]]:
    """The shallowest folder that is `split`, by that name or another, and the splits beside it."""
    folders = _folders(source)
    for depth in sorted({folder.count("/") for folder in folders}):
        level = {one: posixpath.basename(one) for one in folders if one.count("/") == depth}
        found = [one for one, name in level.items() if name.lower() == split.lower()]
        if not found and (meant := SPLITS.get(split.lower())):
            found = [one for one, name in level.items() if split_in(name) == meant]
        if len(found) > 1:
            raise SourceError(
                f"In {source.location}, split={split!r} could be {examples(found)}. Add the one "
                "that is meant to the path."
            )
        if found:
            parent = posixpath.dirname(found[0])
            beside = [one for one in level if posixpath.dirname(one) == parent]
            return found[0], [one for one in beside if one == found[0] or split_in(level[one])]
        if any(name.lower() in SPLITS for name in level.values()):
            break  # deeper folders are classes, one of which may be called "test"
    real = [one for one in folders if split_in(posixpath.basename(one))]
    choices = f"Its splits are {examples(real)}" if real else "It has no folders such as train/"
    raise SourceError(f"{source.location} has no split {split!r}. {choices}.")


def warn_of_own_numbers(where: str, split: str | None, classes: Sequence[str]) -> None:
    """For a split that is read alone: if it lacks a class, all later ones get another number."""
    are_numbers = list(classes) == list(map(str, range(len(classes))))
    if split is not None and split_in(split) != "train" and not are_numbers:
        warnings.warn(
            f"{where}: the {len(classes):,} classes of the split {split!r} are numbered by its "
            "own names alone. Pass classes= those of the training split, so that both agree.",
            stacklevel=5,
        )


def _folders(source: FileSet) -> list[str]:
    found: set[str] = set()
    for folder in {name.rpartition("/")[0] for name in source.names}:
        while folder and "/." not in f"/{folder}":
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return sorted(found)
