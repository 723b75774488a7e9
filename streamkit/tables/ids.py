"""Finding the file that a table's id stands for."""

import unicodedata
from functools import cached_property

import numpy as np

from streamkit.tables.split_names import split_in
from streamkit.util.names import Names

ABSENT, AMBIGUOUS = -1, -2
_FEW = 8


class _ExactIndex:
    """By hashes in an array: a dict of a million names would take ten times the memory."""

    def __init__(self, names: Names) -> None:
        self._names = names
        hashes = np.fromiter(map(hash, names), np.int64, len(names))
        self._order = np.argsort(hashes)
        self._hashes = hashes[self._order]

    def look_up(self, ids: Names, found: np.ndarray) -> None:
        """Write into `found` the position of each id that is one of the names."""
        hashes = np.fromiter(map(hash, ids), np.int64, len(ids))
        nearest = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        (rows,) = np.nonzero(self._hashes[nearest] == hashes)
        positions = self._order[nearest[rows]]
        are_equal = map(str.__eq__, ids.take(rows), self._names.take(positions))
        same = np.fromiter(are_equal, bool, len(rows))
        found[rows[same]] = positions[same]


class Matcher:
    """Looks ids up by alias, then path, then name, then stem. `names` lie in `location`."""

    def __init__(self, names: Names, aliases: Names | None, location: str = "") -> None:
        self._split = _last_split(location.rstrip("/").split("/")[-2:])
        self.names = names
        self._exact = [_ExactIndex(one) for one in (names, aliases) if one]  # the last one wins
        self._namesakes: dict[str, dict[str, list[int]]] = {}
        self._answers: dict[tuple[str, str, str], list[int]] = {}

    def find(self, ids: Names) -> np.ndarray:
        """The position of each id's file, or `ABSENT` or `AMBIGUOUS`."""
        found = self._exactly(ids)
        (others,) = np.nonzero(found == ABSENT)
        loose = map(self._loosely, ids.take(others))
        each = (c[0] if len(c) == 1 else AMBIGUOUS if c else ABSENT for c in loose)
        found[others] = np.fromiter(each, int, len(others))
        return found

    def candidates(self, id_: str) -> list[int]:
        at = self._exactly(Names.of([id_])).item()
        return self._loosely(id_) if at == ABSENT else [at]

    def _exactly(self, ids: Names) -> np.ndarray:
        found = np.full(len(ids), ABSENT)
        for index in self._exact:
            index.look_up(ids, found)
        return found

    def _loosely(self, id_: str) -> list[int]:
        folder, stem, extension = _split(id_)
        found = self._in_folder(stem, folder, extension) if extension else []
        # What looked like an extension may be part of the stem, as in 1.2.840.5.
        return found or self._in_folder(stem + extension, folder, "")

    def padded(self, id_: str) -> int | None:
        """A file whose stem is this number with zeros in front."""
        return self._padded.get(id_)

    @cached_property
    def _padded(self) -> dict[str, int]:
        stems = self._stems.items()
        return {
            stem.lstrip("0") or "0": at if isinstance(at, int) else at[0]
            for stem, at in stems
            if len(stem) > 1 and stem[0] == "0" and stem.isdecimal()
        }

    @cached_property
    def _stems(self) -> dict[str, int | list[int]]:
        stems: dict[str, int | list[int]] = {}
        for i, name in enumerate(self.names):
            stem = _split(name)[1]
            held = stems.setdefault(stem, i)
            if isinstance(held, list):
                held.append(i)
            elif held != i:
                stems[stem] = [held, i]
        return stems

    def _in_folder(self, stem: str, folder: str, extension: str) -> list[int]:
        """Files with this stem, where one of the two folders is the end of the other."""
        held = self._stems.get(stem)
        if held is None:
            return []
        if isinstance(held, int) and not folder and not extension:
            return [held]
        if isinstance(held, int) or len(held) <= _FEW:
            return self._among([held] if isinstance(held, int) else held, folder, extension)
        near = self._narrow(stem, held, folder)
        if len(near) <= _FEW:
            return self._among(near, folder, extension)
        if (asked := (stem, folder, extension)) not in self._answers:
            self._answers[asked] = self._among(near, folder, extension)
        return self._answers[asked]

    def _among(self, held: list[int], folder: str, extension: str) -> list[int]:
        exact, near = [], []
        for i in held:
            its, _, ending = _split(self.names[i])
            if extension and ending.lower() != extension.lower():
                continue
            if its == folder and (folder or extension):
                exact.append(i)
            elif its.endswith(folder) or (folder.endswith(its) and self._may_be_above(folder, its)):
                near.append(i)
        return exact or near

    def _may_be_above(self, folder: str, its: str) -> bool:
        """An id may start with folders above the source, but not with those of another split."""
        if self._split is None:
            return True
        return _last_split(folder.removesuffix(its).split("/")[-2:]) in (None, self._split)

    def _narrow(self, stem: str, held: list[int], folder: str) -> list[int]:
        """Thousands of folders may each hold a 0001.jpg: look only in those that end alike."""
        if stem not in self._namesakes:
            groups = self._namesakes[stem] = {}
            for i in held:
                its = _split(self.names[i])[0]
                for ending in (f"={its}", *_endings(its)[1:]):  # "=" marks a whole folder
                    groups.setdefault(ending, []).append(i)
        groups = self._namesakes[stem]
        longer = groups.get(folder, [])
        shorter = [i for ending in _endings(folder) for i in groups.get(f"={ending}", ())]
        return longer + shorter if shorter else longer


def _endings(folder: str) -> list[str]:
    """The folder, and what is left as each part is taken from its front."""
    return [*(folder[at:] for at, letter in enumerate(folder) if letter == "/"), ""]


def _last_split(folders: list[str]) -> str | None:
    return next(filter(None, map(split_in, reversed(folders))), None)


def _split(path: str) -> tuple[str, str, str]:
    """The folder (empty, or with a slash before each part), stem and extension."""
    folder, _, name = unicodedata.normalize("NFC", path).replace("\\", "/").rpartition("/")
    if folder:
        folder = "".join(f"/{part}" for part in folder.split("/") if part not in ("", ".", ".."))
    dot = len(name) - 7 if name[-7:].lower() == ".nii.gz" else name.rfind(".")
    return (folder, name[:dot], name[dot:]) if dot > 0 else (folder, name, "")
