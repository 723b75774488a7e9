"""Fields: which files make up a sample, matched by pattern and joined by key."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from streamkit.datasets.labels import examples
from streamkit.decode import formats
from streamkit.errors import LabelError, SourceError
from streamkit.sources.source import Source

_TOKENS = re.compile(r"(\{key\}|\*\*/|\.\*$|\*|\?|\.\w+$)")
_WILDCARDS = {
    "**/": "(?:.*/)?",
    "*": "[^/]*",
    "?": "[^/]",
    ".*": r"\.(?i:nii\.gz|[^./]+)",  # one extension
}


@dataclass(frozen=True)
class Field:
    """One file of each sample of a `StreamDataset`.

    Args:
        pattern: A path with ``{key}`` in it. ``*`` and ``?`` match within one folder, ``**/``
            matches any folders, and a final ``.*`` any one extension.
        decode: A decoder's name, or a function of the file's bytes. Default: by extension.
        source: Where this field's files are, if not in the dataset's source.
        optional: Give None where the file is missing, and keep the sample.
        mapping: For masks: new numbers for stored ones, ``{255: 1}``, or for every colour.
        keep_depth: For images: float32 from 0 to 1, which keeps all 16 bits.
        mono: For audio: average the channels, giving shape ``(time,)``.
        rate: For audio: resample to this many samples a second.

    Example::

        mask = sk.Field("{key}_mask.gif", decode="mask", source="train_masks.zip")
    """

    pattern: str
    decode: str | Callable[[bytes], Any] | None = None
    _: KW_ONLY
    source: Any = None
    optional: bool = False
    mapping: Mapping[Any, int] | None = None
    keep_depth: bool = False
    mono: bool = False
    rate: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str) or "{key}" not in self.pattern:
            raise ValueError(
                f"The pattern {self.pattern!r} has no {{key}}. Write it like 'images/{{key}}.jpg', "
                "and not as an f-string."
            )
        if not (self.decode is None or callable(self.decode) or self.decode in formats.KINDS):
            raise ValueError(
                f"decode={self.decode!r} is not known. Give a function of the bytes, or one of: "
                f"{', '.join(formats.KINDS)}."
            )
        if self.mapping is not None and self.decode != "mask":
            raise ValueError('mapping= applies to masks. Add decode="mask".')
        if callable(self.decode) and (self.keep_depth or self.mono or self.rate):
            raise ValueError("keep_depth=, mono= and rate= do not apply to your own decoder.")
        if self.rate is not None and not (isinstance(self.rate, int) and self.rate > 0):
            raise ValueError(f"rate= takes samples a second, such as 16000, not {self.rate!r}.")


def complete_keys(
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
        warnings.warn(f"{where}: left out {left_out}, which have {report}.", stacklevel=3)
    return keys


def match_fields(
    fields: Mapping[str, Field], sources: Mapping[str, Source]
) -> dict[str, dict[str, int]]:
    """For each field, the position in its source of each key's file."""
    keys = {name: _keys(name, field, sources[name]) for name, field in fields.items()}
    found = {}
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
        for member, key in own.items():
            if (other := by_key.setdefault(key[wrapper:], member)) != member:
                names = sources[name].names
                raise LabelError(
                    f"In {sources[name]._location}, both {names[other]!r} and {names[member]!r} "
                    f"match the field {name!r} with the key {key[wrapper:]!r}. "
                    f"Make the pattern {fields[name].pattern!r} more exact."
                )
    return found


def _keys(name: str, field: Field, source: Source) -> dict[int, str]:
    """The key of each file that matches, from the root or else below any wrapper folders."""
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
    if field.optional:
        return {}
    spread = source.names[:: max(1, len(source) // 5)]
    raise SourceError(
        f"No file in {source._location} matches {field.pattern!r}, the field {name!r}. "
        f"Its files look like {examples(list(spread)[:5]) or 'nothing'}. Correct the pattern."
    )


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
