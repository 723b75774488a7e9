"""Which of a repository's files make up each config and split, by the Hub's own rules."""

import collections
import itertools
import posixpath
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from streamkit.downloads.hub.repository import Card, Features, text_of
from streamkit.errors import SourceError
from streamkit.util import globs
from streamkit.util.file_names import ALL, SPLITS, check_shards, folder_around
from streamkit.util.parsing import Parsed
from streamkit.util.text import examples

ROW_FILES = (".parquet", ".pq", ".arrow")
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# Files that describe samples, and are none themselves.
_NOTES = (".json", ".jsonl", ".yaml", ".yml", ".xml", ".txt", ".csv", ".tsv", ".names", ".data")

_NO_DATA = re.compile(
    r"(^|/)(\.|__.*/|cache-\w+\.arrow$)|\.(md|py|ipynb)$|(^|/)LICENSE[^/]*$"
    r"|(^|/)(dataset_infos?|dataset_dict|state|config)\.json$"
)
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_COCO = re.compile(r"(coco|instances|annotations)[^/]*\.json$")
_SAVED = re.compile(r"([^/]+)/data-\d{5}-of-\d{5}\.arrow")
# In the order in which ``datasets`` gathers their files.
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_KEYWORD = re.compile(rf"(?<![^-._= 0-9/])(?:{'|'.join(_KEYWORDS)})(?![^-._= 0-9/])")
# ``datasets`` heeds neither "Train" nor "split=train".
_HEEDED_KEYWORD = re.compile(_KEYWORD.pattern.replace("=", ""))
# Text that ``datasets`` would read as the rows, if there is more of it than of Parquet.
_TEXT_ROWS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
_BY_GLOB = "End the path with a glob that picks the files, and leave out split=."
# Pictures beside files of rows are for the README, if there are no more of them than this.
_ILLUSTRATIONS = 20
_FEW = 5

Splits = dict[str, list[str]]


class HubLayout(NamedTuple):
    """A config's files, by split.

    Attributes:
        is_divided: False where nothing names a split, so that all files count as "train".
        notes: Annotations and tables that lie in no split, and others that every split needs.
        left_out: Other files that lie in no split.
        features: What the card says of the columns.
        faults: Why a split cannot be read, for those that cannot.
        listed: Files that were named one by one, and so need not be a whole series of shards.
        spare: Files that the card's patterns may have passed over on purpose.
        mixed: A file whose path names its split in a way that ``datasets`` does not heed.
    """

    splits: Splits
    is_divided: bool = True
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()
    features: Features = MappingProxyType({})
    faults: Mapping[str, str] = MappingProxyType({})
    listed: Collection[str] = ()
    spare: Sequence[str] = ()
    mixed: str | None = None

    def files_of(self, split: str | None, where: str) -> list[str]:
        names = list(self.splits)
        if split == ALL and split not in names:
            return list(
                dict.fromkeys(file for name in names for file in self.files_of(name, where))
            )
        if split is None and len(names) > 1:
            raise SourceError(f"{where} has the splits {examples(names, 30)}. Pass one as split=.")
        wanted = names[0] if split is None else split
        alike = [name for name in names if SPLITS.get(name, name) == SPLITS.get(wanted, wanted)]
        if (found := wanted if wanted in names else alike[0] if len(alike) == 1 else None) is None:
            raise _no_split(wanted, names, where)
        if found.startswith("partial-") and split is None:
            raise _no_split(found.removeprefix("partial-"), names, where)
        if found in self.faults:
            raise SourceError(f"The split {found!r} of {where} {self.faults[found]}")
        unlisted = (name for name in self.splits[found] if name not in self.listed)
        check_shards(unlisted, where, self.spare)
        if len(self.left_out) > min(_FEW, len(self.splits[found]) // 2):
            warnings.warn(
                f"{where}: left out {len(self.left_out):,} files that are in no split: "
                f"{examples(self.left_out, 3)}. To read them too, end the path with a glob such "
                "as /** and leave out split=.",
                stacklevel=2,
            )
        return self.splits[found]


def layout_of(
    names: Sequence[str], card_files: Mapping[str, bytes], config: str | None, where: str
) -> HubLayout:
    data = sorted(name for name in names if not _NO_DATA.search(name))
    hidden = sorted(set(names).difference(data))
    try:
        card = Card(card_files, where)
        config = card.choose(config)
        layout = _as_declared(card.configs.get(config, {}), data, hidden, where)
        layout = layout._replace(features=card.features(config))
    except Card.MALFORMED as error:
        raise SourceError(
            f"The card of {where} is not understood ({error!r}). Each config needs config_name, "
            f"and data_files as a pattern or a list of split and path. {_BY_GLOB}"
        ) from None
    return _with_notes(layout, data) if len(card.configs) < 2 else layout


def is_table(name: str) -> bool:
    return posixpath.basename(name) in TABLES


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """The names that a glob picks on the Hub: ``*`` stays within a folder, and ``**`` does not."""
    return list(filter(re.compile(globs.translate(posixpath.normpath(pattern))).fullmatch, names))


def _as_declared(config: Parsed, data: list[str], hidden: list[str], where: str) -> HubLayout:
    """The layout that a config declares. `hidden` files count only if a pattern asks for such."""
    folder, declared = text_of(config.get("data_dir") or ""), config.get("data_files")
    if not declared:
        prefix = f"{posixpath.normpath(folder)}/".removeprefix("./")
        return _undeclared([name for name in data if name.startswith(prefix)], prefix, where)
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    is_divided = isinstance(declared[0], dict)
    splits: Splits = {}
    faults, listed = {}, set()
    for entry in declared if is_divided else [{"split": "train", "path": declared}]:
        if (split := text_of(entry["split"])) in splits:
            raise ValueError(f"the split {split} is declared twice")
        splits[split] = []
        for glob in [entry["path"]] if isinstance(entry["path"], str) else entry["path"]:
            pattern = posixpath.normpath(posixpath.join(folder, glob))
            found = matching(hidden if _NO_DATA.search(pattern) else data, pattern)
            splits[split] += found
            if not re.search(r"[*?[]", glob):
                listed.update(found)
                if not found:
                    faults[split] = f"lacks the file {glob!r}. Fetch it."
        if not splits[split]:
            faults[split] = f"lacks the files {entry['path']!r}. Fetch them."
    layout = HubLayout(splits, is_divided, faults=faults, listed=listed, spare=data)
    return _of_one_format(layout) if _holds_rows(sorted(set().union(*splits.values()))) else layout


def _undeclared(data: list[str], prefix: str, where: str) -> HubLayout:
    if _holds_rows(data):
        tables = [name for name in data if _extension(name) in ROW_FILES + _TEXT_ROWS]
        return _of_one_format(_rows_by_names(tables, prefix, where))
    archives = [name for name in data if name.lower().endswith(ARCHIVES)]
    if archives and len(data) - len(archives) <= _ILLUSTRATIONS:
        data = [name for name in data if name in archives or is_table(name)]
    if sum(name.lower().endswith(".xml") for name in data) > 1:
        # Pascal VOC's classes are numbered over all its splits, so all are fetched.
        return HubLayout({"train": data}, is_divided=False)
    return _files_by_names(data, prefix)


def _extension(name: str) -> str:
    """A file's extension, or nothing for a metadata table, which never decides the format."""
    return "" if is_table(name) else posixpath.splitext(name)[1].lower()


def _holds_rows(names: list[str]) -> bool:
    counts = collections.Counter(_extension(n) for n in names if not n.lower().endswith(ARCHIVES))
    rows = sum(counts.pop(extension, 0) for extension in ROW_FILES)
    return rows > 0 and (max(counts.values(), default=0) <= max(rows, _ILLUSTRATIONS))


def _of_one_format(layout: HubLayout) -> HubLayout:
    """Keep each split's files of rows in its commonest format. Parquet wins a tie."""
    splits, faults = {}, dict(layout.faults)
    for split, names in layout.splits.items():
        counts = collections.Counter(map(_extension, names))
        kept = max(ROW_FILES, key=counts.__getitem__)
        splits[split] = [name for name in names if _extension(name) == kept]
        commonest = max((kept, *_TEXT_ROWS), key=counts.__getitem__)
        if names and (commonest != kept or not splits[split]):
            faults[split] = f"is not mainly Parquet or Arrow: {examples(names)}. {_BY_GLOB}"
    return layout._replace(splits=splits, faults=faults)


def _with_notes(layout: HubLayout, data: list[str]) -> HubLayout:
    placed = set().union(*layout.splits.values())
    if all(name.lower().endswith(ROW_FILES) for name in placed):
        return layout
    notes = [name for name in data if name not in placed and is_note(name)]
    # The training split's COCO file decides the ids of the others.
    return layout._replace(notes=notes + list(filter(_COCO.search, layout.splits.get("train", ()))))


def is_note(name: str) -> bool:
    return name.lower().endswith(_NOTES) or is_table(name)


def _rows_by_names(data: list[str], prefix: str, where: str) -> HubLayout:
    """The splits of files of rows, in the order in which ``datasets`` reads them."""
    rows = [name for name in data if _extension(name) in ROW_FILES]
    if splits := _grouped(data, lambda name: _split_of_shard(name.removeprefix(prefix))):
        return _leaving_out(splits, rows)
    wrapper = folder_around(rows)
    around = {mention.split for mention in _mentions(wrapper.removeprefix(prefix))}
    within = {one.split for name in rows for one in _mentions(name.removeprefix(wrapper))}
    if len(around) > 1:  # a folder such as "train_test_split" stands for neither
        prefix = wrapper
    elif around and len(within) > 1:
        raise SourceError(
            f"In {where}, {wrapper!r} is named like one split, but holds {examples(sorted(within))}"
            ". Add it to the path, or end the path with a glob that goes into it."
        )
    for part in (posixpath.dirname, posixpath.basename):
        mentions = {name: set(_mentions(part(name.removeprefix(prefix)))) for name in data}
        splits, faults = collections.defaultdict(list), {}
        for mention, name in sorted((one, path) for path in data for one in mentions[path]):
            splits[mention.split].append(name)
            if len(mentions[name]) > 1 and _extension(name) in ROW_FILES:
                faults[mention.split] = f"has {name!r}, which names a split twice. {_BY_GLOB}"
        if splits:
            unheeded = (n for n in rows if len(around) > 1 or not _HEEDED_KEYWORD.search(part(n)))
            mixed = next(filter(mentions.get, unheeded), None)
            return _leaving_out(dict(splits), rows)._replace(faults=faults, mixed=mixed)
    return HubLayout({"train": data}, is_divided=False)


def _files_by_names(data: list[str], prefix: str) -> HubLayout:
    """The splits of loose samples or archives. The first rule that finds one wins."""
    samples = [name for name in data if not is_note(name)] or data
    # A folder around them all, such as "train_test_split", decides only if nothing in it does.
    wrapper = folder_around(samples)
    are_archives = all(name.lower().endswith(ARCHIVES) for name in samples)
    rules: list[Callable[[str], str | None]] = [
        lambda name: _split_of_shard(name.removeprefix(prefix)),
        lambda name: _first_split(posixpath.dirname(name.removeprefix(wrapper))),
        lambda name: _first_split(posixpath.basename(name)) if are_archives else None,
        lambda name: _first_split(posixpath.dirname(name.removeprefix(prefix))),
        lambda name: _first_split(posixpath.basename(name)),
    ]
    for rule in rules:
        tables = [name for name in data if is_table(name) and rule(name) is None]
        groups = _grouped(data, rule)
        splits = {split: groups[split] + tables for split in _grouped(samples, rule)}
        layout = _leaving_out(splits, samples)
        # A photograph called "train" among many is no split.
        if splits and len(layout.left_out) <= max(_ILLUSTRATIONS, len(samples) // 2):
            return layout._replace(mixed=_unheeded(splits, wrapper.removeprefix(prefix), prefix))
    return HubLayout({"train": data}, is_divided=False)


def _unheeded(splits: Splits, wrapper: str, prefix: str) -> str | None:
    """A sample that ``datasets`` would not set apart in its split, if there is one."""
    is_in_several = len({mention.split for mention in _mentions(wrapper)}) > 1
    for split, names in splits.items() if list(splits) != ["train"] else ():
        for name in itertools.filterfalse(is_note, names):
            heeded = map(_KEYWORDS.get, _HEEDED_KEYWORD.findall(name.removeprefix(prefix)))
            if is_in_several or (split in _KEYWORDS and _KEYWORDS[split] not in heeded):
                return name
    return None


def _leaving_out(splits: Splits, samples: list[str]) -> HubLayout:
    placed = set().union(*splits.values())
    return HubLayout(splits, left_out=[name for name in samples if name not in placed])


def _split_of_shard(name: str) -> str | None:
    shard = _SHARD.fullmatch(name) or _SAVED.fullmatch(name)
    return shard[1] if shard else None


class _Mention(NamedTuple):
    """A split's keyword in a path. Mentions sort as the patterns of ``datasets`` do."""

    rank: int
    has_text_before: bool
    has_text_after: bool
    split: str


def _mentions(path: str) -> list[_Mention]:
    ranked = list(_KEYWORDS)
    return [
        _Mention(
            ranked.index(word[0]), word.start() > 0, word.end() < len(part), _KEYWORDS[word[0]]
        )
        for part in path.lower().split("/")
        for word in _KEYWORD.finditer(part)
    ]


def _first_split(path: str) -> str | None:
    """The split that a path names first. A later keyword may be a class: ``test/train/1.jpg``."""
    word = _KEYWORD.search(path.lower())
    return _KEYWORDS[word[0]] if word else None


def _grouped(names: list[str], split_of: Callable[[str], str | None]) -> Splits:
    groups = collections.defaultdict(list)
    for name in names:
        if split := split_of(name):
            groups[split].append(name)
    return dict(groups)


def _no_split(split: str, names: list[str], where: str) -> SourceError:
    if partial := [name for name in names if name == f"partial-{split}"]:
        return SourceError(
            f"{where} has only part of the split {split!r}: a converted copy stops at 5 GB. Pass "
            f"split={partial[0]!r} if a part will do, or use the repository's own files."
        )
    return SourceError(f"{where} has no split {split!r}. Choose from {examples(names, 30)}.")
