"""Which of a repository's files make up each config and split, by the Hub's own rules."""

import collections
import posixpath
import re
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from streamkit.errors import SourceError
from streamkit.util.split_names import SPLITS
from streamkit.util.structured import Parsed, parse_yaml
from streamkit.util.text import examples

ROW_FILES = (".parquet", ".pq", ".arrow")
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# Files that describe samples, and are none themselves.
_NOTES = (".json", ".jsonl", ".yaml", ".yml", ".xml", ".txt", ".csv", ".tsv", ".names", ".data")

_NO_DATA = re.compile(
    r"(^|/)(\.|__|cache-\w+\.arrow$)|\.(md|py|ipynb)$|(^|/)LICENSE[^/]*$"
    r"|(^|/)(dataset_infos?|dataset_dict|state|config)\.json$"
)
_CONVERTED = re.compile(r"([^/]+)/([^/]+?)(?:-part\d+)?/\d{4,5}\.parquet")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_SAVED = re.compile(r"([^/]+)/data-\d{5}-of-\d{5}\.arrow")
_NUMBERED = re.compile(r"(.*)-\d{5}-of-(\d{5})[^/]*")
_HUB_NAMES = {"train": "train", "val": "validation", "test": "test"}
_KEYWORDS = {
    word: "test" if word.startswith("eval") else _HUB_NAMES[split] for word, split in SPLITS.items()
}
# Pictures beside files of rows are for the README, if there are no more of them than this.
_ILLUSTRATIONS = 20
_FEW = 5

Splits = dict[str, list[str]]


class Layout(NamedTuple):
    """A config's files, by split.

    Attributes:
        is_divided: False where nothing names a split, so that all files count as "train".
        notes: Annotations and tables that lie in no split, and may describe any.
        left_out: Other files that lie in no split.
    """

    splits: Splits
    is_divided: bool = True
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()

    def files_of(self, split: str | None, where: str) -> list[str]:
        names = list(self.splits)
        if split is None and len(names) > 1:
            raise SourceError(f"{where} has the splits {examples(names, 30)}. Pass one as split=.")
        wanted = names[0] if split is None else split
        alike = [name for name in names if SPLITS.get(name, name) == SPLITS.get(wanted, wanted)]
        if (found := wanted if wanted in names else alike[0] if len(alike) == 1 else None) is None:
            raise _no_split(wanted, names, where)
        if found.startswith("partial-") and split is None:
            raise _no_split(found.removeprefix("partial-"), names, where)
        if not self.splits[found]:
            raise SourceError(f"{where} lacks the files of its split {found!r}. Fetch them.")
        _warn_of_missing_shards(self.splits[found], where)
        if len(self.left_out) > min(_FEW, len(self.splits[found]) // 2):
            warnings.warn(
                f"{where}: left out {len(self.left_out):,} files that are in no split: "
                f"{examples(self.left_out, 3)}. To read them too, end the path with a glob such "
                "as /** and leave out split=.",
                stacklevel=2,
            )
        return self.splits[found]


def layout_of(names: Sequence[str], readme: bytes, config: str | None, where: str) -> Layout:
    data = [name for name in names if not _NO_DATA.search(name)]
    if declared := _declared_configs(readme, where):
        default = next((name for name, one in declared.items() if _is_default(one)), None)
        chosen = declared[_chosen(list(declared), default, config, where)]
        layout = _as_declared(chosen, data, where)
        return _with_notes(layout, data) if len(declared) == 1 else layout
    main = _of_the_main_kind(data)
    if main and all(map(_CONVERTED.fullmatch, main)):
        configs = _grouped(main, _CONVERTED, 1)
        return Layout(_grouped(configs[_chosen(list(configs), None, config, where)], _CONVERTED, 2))
    _chosen(["default"], None, config, where)
    if sum(name.lower().endswith(".xml") for name in main) > 1:
        # Pascal VOC's classes are numbered over all its splits, so all are fetched.
        return Layout({"train": main}, is_divided=False)
    return _with_notes(_by_names(main, ""), data)


def is_table(name: str) -> bool:
    return posixpath.basename(name) in TABLES


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """As the Hub reads a glob: ``*`` stays within a folder, and ``**`` does not."""
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pattern = re.sub(r"\*{3,}", "**", posixpath.normpath(pattern))
    tokens = re.split(r"(\*\*/?|\*|\?|\[(?:\w-\w|\w)+\])", pattern)
    parts = (wildcards.get(t, t) if at % 2 else re.escape(t) for at, t in enumerate(tokens))
    return list(filter(re.compile("".join(parts)).fullmatch, names))


def _declared_configs(readme: bytes, where: str) -> dict[str, Parsed]:
    front = re.match(rb"(?:\xef\xbb\xbf)?\s*---[ \r]*\n(.*?)\n---", readme, re.DOTALL)
    if front is None or b"configs" not in front[1]:
        return {}
    card = parse_yaml(front[1], f"The top of {where}/README.md")
    configs = card.get("configs") if isinstance(card, dict) else None
    named = (one for one in configs if isinstance(one, dict)) if isinstance(configs, list) else ()
    return {name: one for one in named if isinstance(name := one.get("config_name"), str)}


def _is_default(config: Parsed) -> bool:
    return config.get("default") in ("true", "True")


def _chosen(configs: list[str], default: str | None, wanted: str | None, where: str) -> str:
    if wanted is None:
        wanted = default or (configs[0] if len(configs) == 1 else "default")
        if wanted not in configs:
            raise SourceError(
                f"{where} has the configs {examples(configs, 30)}. Pass one as config=."
            )
    if wanted not in configs:
        raise SourceError(f"{where} has no config {wanted!r}. Choose from {examples(configs, 30)}.")
    return wanted


def _as_declared(config: Parsed, data: list[str], where: str) -> Layout:
    folder, declared = config.get("data_dir") or "", config.get("data_files")
    try:
        if not declared:
            inside = matching(data, posixpath.join(folder, "**"))
            return _by_names(_of_the_main_kind(inside), posixpath.normpath(folder))
        if isinstance(declared, dict):
            declared = [{"split": split, "path": path} for split, path in declared.items()]
        is_divided = isinstance(declared[0], dict)
        splits = {}
        for entry in declared if is_divided else [{"split": "train", "path": declared}]:
            globs = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
            found = [
                name for glob in globs for name in matching(data, posixpath.join(folder, glob))
            ]
            splits[str.strip(entry["split"])] = list(dict.fromkeys(found))
        return Layout(splits, is_divided)
    except (TypeError, KeyError, re.error):
        raise SourceError(
            f"The configs at the top of {where}/README.md are not understood: each needs "
            "data_files as a pattern, or as a list of split and path. Name the files in the path."
        ) from None


def _of_the_main_kind(data: list[str]) -> list[str]:
    rows = [name for name in data if name.lower().endswith(ROW_FILES) and not is_table(name)]
    archives = [name for name in data if name.lower().endswith(ARCHIVES)]
    if rows and len(data) - len(rows) - len(archives) <= _ILLUSTRATIONS:
        return rows
    if archives and len(data) - len(archives) <= _ILLUSTRATIONS:
        return [name for name in data if name in archives or is_table(name)]
    return data


def _with_notes(layout: Layout, data: list[str]) -> Layout:
    placed = set().union(*layout.splits.values())
    if all(name.lower().endswith(ROW_FILES) for name in placed):
        return layout
    return layout._replace(notes=[name for name in data if name not in placed and is_note(name)])


def is_note(name: str) -> bool:
    return name.lower().endswith(_NOTES) or is_table(name)


def _by_names(data: list[str], folder: str) -> Layout:
    """The first of these rules that finds a split wins."""
    skipped = 0 if folder in ("", ".") else len(folder) + 1
    samples = {name for name in data if not is_note(name)} or set(data)
    # A folder around them all, such as "train_test_split", decides only if nothing in it does.
    wrapper = posixpath.commonprefix(list(samples)).rpartition("/")[0]
    are_rows = all(name.lower().endswith(ROW_FILES + ARCHIVES) for name in samples)
    rules: list[Callable[[str], str | None]] = [
        lambda name: _split_of_shard(name[skipped:]),
        lambda name: _keyword_in(posixpath.dirname(name.removeprefix(wrapper))),
        lambda name: _keyword_in(posixpath.basename(name)) if are_rows else None,
        lambda name: _keyword_in(posixpath.dirname(name[skipped:])),
        lambda name: _keyword_in(posixpath.basename(name)),
    ]
    for rule in rules:
        splits = collections.defaultdict(list)
        for name in data:
            splits[rule(name)].append(name)
        tables = list(filter(is_table, splits[None]))
        left_out = [name for name in splits.pop(None) if name in samples]
        found = {str(split): own + tables for split, own in splits.items() if samples & set(own)}
        # A photograph called "train" among many is no split.
        if found and len(left_out) <= max(_ILLUSTRATIONS, len(samples) // 2):
            return Layout(found, left_out=left_out)
    return Layout({"train": data}, is_divided=False)


def _split_of_shard(name: str) -> str | None:
    shard = _SHARD.fullmatch(name) or _SAVED.fullmatch(name)
    return shard[1] if shard else None


def _keyword_in(path: str) -> str | None:
    words = re.split(r"[-._= 0-9/]+", path.lower())
    return next((_KEYWORDS[word] for word in words if word in _KEYWORDS), None)


def _grouped(names: list[str], pattern: re.Pattern[str], group: int) -> Splits:
    groups = collections.defaultdict(list)
    for match in filter(None, map(pattern.fullmatch, names)):
        groups[match[group]].append(match[0])
    return dict(groups)


def _no_split(split: str, names: list[str], where: str) -> SourceError:
    if partial := [name for name in names if name == f"partial-{split}"]:
        return SourceError(
            f"{where} has only part of the split {split!r}: a converted copy stops at 5 GB. Pass "
            f"split={partial[0]!r} if a part will do, or use the repository's own files."
        )
    return SourceError(f"{where} has no split {split!r}. Choose from {examples(names, 30)}.")


def _warn_of_missing_shards(names: list[str], where: str) -> None:
    numbered = filter(None, map(_NUMBERED.fullmatch, names))
    for (stem, total), count in collections.Counter(one.groups() for one in numbered).items():
        if count < int(total):
            warnings.warn(
                f"{where} has only {count} of the {int(total)} files of {stem!r}, so samples are "
                "missing. Fetch the others.",
                stacklevel=2,
            )
