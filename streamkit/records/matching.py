"""Finding each sample's files by pattern, and its rows in a table."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamkit.errors import LabelError, SourceError
from streamkit.records.fields import Field
from streamkit.sources.fileset import FileSet
from streamkit.sources.locate import open_files
from streamkit.tables import joining
from streamkit.tables.catalog import Catalog, Classes
from streamkit.tables.finding import TableSource
from streamkit.util.names import Names
from streamkit.util.text import examples

_TOKENS = re.compile(r"(\{key\}|\*\*/|\.\*$|\*|\?|\.\w+$)")
_WILDCARDS = {
    "**/": "(?:.*/)?",
    "*": "[^/]*",
    "?": "[^/]",
    ".*": r"\.(?i:nii\.gz|[^./]+)",  # one extension
}


class Series(NamedTuple):
    """The files of a field that has several for each key, each beside the first of its key."""

    firsts: np.ndarray
    members: np.ndarray

    @classmethod
    def among(cls, keys: Mapping[int, str], first_of: Mapping[str, int]) -> "Series":
        pairs = np.array(sorted((first_of[key], member) for member, key in keys.items()), np.int64)
        return cls(*pairs.reshape(-1, 2).T.copy())

    def of(self, first: int) -> np.ndarray:
        return self.members[slice(*self.firsts.searchsorted([first, first + 1]))]


@dataclass
class Matched:
    """The samples that were found. For each field, `members` are positions in its `files`, or -1.

    Where a sample has several rows of a table, `groups` has those rows, and where each sample's
    begin.
    """

    files: Mapping[str, FileSet]
    members: Mapping[str, np.ndarray]
    catalog: Catalog
    labelled: bool = False
    groups: tuple[Catalog, np.ndarray] | None = None
    series: Mapping[str, Series] = dataclasses.field(default_factory=dict)

    @classmethod
    def find(cls, main: FileSet, fields: Mapping[str, Field], classes: Classes | None) -> "Matched":
        files = {
            name: main if field.source is None else open_files(field.source)
            for name, field in fields.items()
        }
        found, series = _match_fields(fields, files)
        keys = _complete_keys(fields, found, main.location)
        members = {
            name: np.fromiter((by_key.get(key, -1) for key in keys), np.int64, len(keys))
            for name, by_key in found.items()
        }
        return cls(files, members, Catalog.unlabelled(Names.of(keys), classes), series=series)

    def join(
        self,
        table: TableSource,
        main: FileSet,
        *,
        key: str | None,
        target: joining.TargetColumns,
        classes: Classes | None,
        drop: bool,
        grouped: bool,
        encoding: str | None,
    ) -> None:
        """Keep the samples that the table lists, in its order."""
        picked, catalog, _ = joining.join(
            table,
            main,
            self._file_names(),
            aliases=self.catalog.keys,
            key=key,
            target=target,
            classes=classes,
            infer_target=False,
            drop=drop,
            repeats=grouped,
            encoding=encoding,
        )
        if grouped:
            _, firsts, groups = np.unique(picked, return_index=True, return_inverse=True)
            order = np.argsort(firsts[groups], kind="stable")
            firsts = np.sort(firsts)
            bounds = np.cumsum([0, *np.bincount(groups)[groups[firsts]]])
            self.groups = catalog.take(order), bounds
            targets = _one_for_each_group(self.groups[0], bounds, target)
            picked = picked[firsts]
            catalog = dataclasses.replace(catalog.take(firsts), targets=targets)
        self.members = {name: members[picked] for name, members in self.members.items()}
        self.catalog = catalog
        self.labelled = target is not None and target is not False

    def label(self, target: Callable[[str], object], classes: Classes | None) -> None:
        """Take each sample's label from a function of its key."""
        self.catalog = self.catalog.labelled_by(target, classes)
        self.labelled = True

    def _file_names(self) -> Names:
        """What a table may call the samples, apart from their keys."""
        for name, members in self.members.items():
            if members.min() >= 0:
                return self.files[name].names.take(members)
        return self.catalog.keys


def _one_for_each_group(rows: Catalog, bounds: np.ndarray, target: object) -> np.ndarray:
    """The tags of all its rows, or the label on which they agree."""
    starts = bounds[:-1]
    most, least = np.fmax.reduceat(rows.targets, starts), np.fmin.reduceat(rows.targets, starts)
    are_tags = rows.targets.ndim == 2 and np.isin(rows.targets, (0, 1)).all()
    differ = (most > least).reshape(len(starts), -1).any(axis=1)
    if differ.any() and not are_tags:
        raise LabelError(
            f"The rows of {examples(rows.keys.take(starts[differ]), 3)} differ in {target!r}, so "
            'they have no one label. Write "tags:" before the column\'s name to get them all, or '
            "leave out target= and take the list from each sample."
        )
    return most


def _complete_keys(
    fields: Mapping[str, Field], found: Mapping[str, Mapping[str, int]], where: str
) -> list[str]:
    """The keys that have every required field. The others are reported."""
    every = sorted(set().union(*found.values()))
    required = [name for name, field in fields.items() if not field.optional]
    lacking = {name: [key for key in every if key not in found[name]] for name in required}
    report = "; ".join(f"no {name!r} for {examples(k)}" for name, k in lacking.items() if k)
    keys = [key for key in every if all(key in found[name] for name in required)]
    if not keys:
        raise LabelError(
            f"No key in {where} has all its fields: {report or 'nothing matches'}. Put what "
            "differs between the names in the patterns, as in '{key}_mask.png'."
        )
    if report:
        left_out = f"{len(every) - len(keys):,} of {len(every):,} keys"
        warnings.warn(f"{where}: left out {left_out}, which have {report}.", stacklevel=4)
    return keys


def _match_fields(
    fields: Mapping[str, Field], sources: Mapping[str, FileSet]
) -> tuple[dict[str, dict[str, int]], dict[str, Series]]:
    """For each field, the position in its source of each key's file, or first file."""
    keys = {name: _keys(name, field, sources[name]) for name, field in fields.items()}
    found, series = {}, {}
    for name, matched in keys.items():
        siblings = [keys[other] for other in keys if sources[other] is sources[name]]
        # "7_mask.png" matches both "{key}.png" and "{key}_mask.png". The tighter pattern has it.
        own = {
            member: key
            for member, key in matched.items()
            if all(len(sibling.get(member, key)) >= len(key) for sibling in siblings)
        }
        folders = [key[: key.rfind("/") + 1] for sibling in siblings for key in sibling.values()]
        wrapper = os.path.commonprefix(folders).rfind("/") + 1
        found[name] = by_key = dict[str, int]()
        is_series = _is_series(fields[name])
        for member, key in own.items():
            if (other := by_key.setdefault(key[wrapper:], member)) != member and not is_series:
                names = sources[name].names
                raise LabelError(
                    f"In {sources[name].location}, both {names[other]!r} and {names[member]!r} "
                    f"match the field {name!r} with the key {key[wrapper:]!r}. "
                    f"Make the pattern {fields[name].pattern!r} more exact."
                )
        if is_series:
            series[name] = Series.among({at: key[wrapper:] for at, key in own.items()}, by_key)
    return found, series


def _is_series(field: Field) -> bool:
    is_dicom = field.decode == "dicom" or (
        not field.decode and field.pattern.lower().endswith(".dcm")
    )
    return is_dicom and "*" in _TOKENS.split(field.pattern)[1::2]


def _keys(name: str, field: Field, source: FileSet) -> dict[int, str]:
    """The key of each file that matches, from the root or else below any wrapper folders."""
    if "{key}" not in field.pattern:
        raise ValueError(
            f"The pattern {field.pattern!r} has no {{key}}, and {source.location} has no columns. "
            "Write it like 'images/{key}.jpg', and not as an f-string."
        )
    pattern = field.pattern.replace("\\", "/").removeprefix("./")
    for attempt in (pattern, f"**/{pattern}"):
        match = _compile(attempt).fullmatch
        keys = {
            member: found["key"]
            for member, file in enumerate(source.names)
            if (found := match(file)) and "/." not in f"/{file}"
        }
        if keys:
            return keys
    spread = source.names[:: max(1, len(source) // 5)]
    fault = (
        f"No file in {source.location} matches {field.pattern!r}, the field {name!r}. "
        f"Its files look like {examples(list(spread)[:5]) or 'nothing'}."
    )
    if not field.optional:
        raise SourceError(f"{fault} Correct the pattern.")
    warnings.warn(f"{fault} It is None in every sample: check the pattern.", stacklevel=2)
    return {}


def _compile(pattern: str) -> re.Pattern[str]:
    parts, seen = [], False
    for position, token in enumerate(_TOKENS.split(pattern)):
        if position % 2 == 0:
            parts.append(re.escape(token))
        elif token == "{key}":
            parts.append("(?P=key)" if seen else "(?P<key>.+?)")
            seen = True
        else:
            parts.append(_WILDCARDS.get(token) or f"(?i:{re.escape(token)})")
    return re.compile("".join(parts), re.DOTALL)
