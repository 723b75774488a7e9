"""Finding the file that a table's id stands for."""

import unicodedata
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from streamkit.util.names import Names

ABSENT, AMBIGUOUS = -1, -2


class Matcher:
    """Looks ids up by alias, then path, then name, then stem."""

    def __init__(self, names: Names, aliases: Names | None) -> None:
        self.names = names
        self._exact = {name: i for i, name in enumerate(names)}
        self._exact.update((alias, i) for i, alias in enumerate(aliases or ()))
        self._namesakes: dict[str, dict[str, list[int]]] = {}

    def find(self, ids: Iterable[str]) -> np.ndarray:
        """The position of each id's file, or `ABSENT` or `AMBIGUOUS`."""
        found = map(self.candidates, ids)
        return np.array([c[0] if len(c) == 1 else AMBIGUOUS if c else ABSENT for c in found], int)

    def candidates(self, id_: str) -> list[int]:
        if (at := self._exact.get(id_)) is not None:
            return [at]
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
        if isinstance(held, list) and len(held) > 8:
            held = self._narrow(stem, held, folder)
        exact, near = [], []
        for i in [held] if isinstance(held, int) else held:
            its, _, ending = _split(self.names[i])
            if extension and ending.lower() != extension.lower():
                continue
            if its == folder and (folder or extension):
                exact.append(i)
            elif its.endswith(folder) or folder.endswith(its):
                near.append(i)
        return exact or near

    def _narrow(self, stem: str, held: list[int], folder: str) -> list[int]:
        """Thousands of folders may each hold a 0001.jpg: look only in those of the right name."""
        if stem not in self._namesakes:
            groups = self._namesakes[stem] = {}
            for i in held:
                groups.setdefault(_split(self.names[i])[0].rpartition("/")[2], []).append(i)
        groups = self._namesakes[stem]
        return groups.get(folder.rpartition("/")[2], []) + groups.get("", []) if folder else held


def _split(path: str) -> tuple[str, str, str]:
    """The folder (empty, or with a slash before each part), stem and extension."""
    folder, _, name = unicodedata.normalize("NFC", path).replace("\\", "/").rpartition("/")
    if folder:
        folder = "".join(f"/{part}" for part in folder.split("/") if part not in ("", ".", ".."))
    dot = len(name) - 7 if name[-7:].lower() == ".nii.gz" else name.rfind(".")
    return (folder, name[:dot], name[dot:]) if dot > 0 else (folder, name, "")
