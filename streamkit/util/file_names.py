"""What the names of a dataset's files and folders say: their split, their shard, or a mask."""

import collections
import posixpath
import re
from collections.abc import Iterable, Sequence

from streamkit.errors import SourceError
from streamkit.util.text import examples

# Older uploads put a hash after the total, which differs from one shard to the next.
_SHARD = re.compile(
    r"(?P<stem>.*?)(?P<number>\d+)[-_]of[-_](?P<total>\d+)(?:-[0-9a-f]{8,})?"
    r"(?P<rest>[^/\\]*\.(?:parquet|pq|arrow|feather|zip|tar|tgz|tar\.\w+|np[yz]|h5|hdf5))"
)
_ADVICE = "To read them as they are, pass a list of their paths."

MASK_WORD = (
    r"masks?|seg(?:map)?s?|segmentation(?:s|class|object)?|label(?:map)?s?"
    r"|annot(?:ation)?s?|trimaps?|gts?|(?:ground)?truths?"
)
_MASK = re.compile(MASK_WORD)

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# As split=, it asks for the files of every split together.
ALL = "all"


def check_shards(names: Iterable[str], where: str, spare: Iterable[str] = ()) -> None:
    """Raise if a numbered shard is missing or doubled. Those in `spare` were left on purpose."""
    others = _series(spare)
    for key, shards in _series(names).items():
        shown = examples([shard[0] for shard in shards])
        totals = {int(shard["total"]) for shard in shards}
        numbers = {int(shard["number"]) for shard in shards}
        if len(totals) > 1 or len(numbers) < len(shards):
            raise SourceError(
                f"{where} has shards of more than one upload, so samples would be doubled: "
                f"{shown}. Delete the older ones. {_ADVICE}"
            )
        (total,) = totals
        numbers.update(int(one["number"]) for one in others[key] if int(one["total"]) == total)
        if len(numbers) < total:
            raise SourceError(
                f"{where} has only {len(numbers)} of the {total} files of a series, so samples "
                f"are missing: {shown}. Fetch the others. {_ADVICE}"
            )


def _series(names: Iterable[str]) -> dict[tuple[str, str], list[re.Match[str]]]:
    series = collections.defaultdict(list)
    for name in names:
        if "of" in name and (shard := _SHARD.fullmatch(name)):
            series[shard["stem"], shard["rest"]].append(shard)
    return series


def words_of(name: str) -> list[str]:
    """The words of a name in lower case, as ``gtFine_2`` has ``gt`` and ``fine``."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def names_a_mask(name: str) -> bool:
    """Whether one of its words says so. ``masked_face`` and ``length`` do not."""
    return any(map(_MASK.fullmatch, words_of(name)))


def split_in(name: str) -> str | None:
    """Which split a folder such as ``seg_train`` or ``val2017`` may be."""
    return next((SPLITS[word] for word in words_of(name) if word in SPLITS), None)


def split_at_end(path: str) -> str | None:
    """The split that one of a path's last two parts names. Either slash divides them."""
    parts = re.split(r"[/\\]", path.rstrip("/\\"))
    return next(filter(None, map(split_in, reversed(parts[-2:]))), None)


def is_split(name: str, wanted: str) -> bool:
    """Whether a folder, or a file's stem, stands for the split `wanted`, by any of its names."""
    if re.search(rf"(?<![a-z0-9]){re.escape(wanted.lower())}(?![a-z0-9])", name.lower()):
        return True
    return wanted.lower() in SPLITS and split_in(name) == SPLITS[wanted.lower()]


def split_part(path: str) -> str | None:
    """The last part of a path that is named like a split, such as ``val2017``."""
    return next((part for part in reversed(path.split("/")) if split_in(part)), None)


def split_along(path: str) -> str | None:
    """Which split a path's `split_part` stands for."""
    return split_in(split_part(path) or "")


def is_in_split(path: str, split: str) -> bool:
    """Whether a path is of `split`. Its `split_part` decides, as all may lie in a ``test/``."""
    if split_in(split) and (part := split_part(path)):
        return is_split(part, split)
    return any(is_split(part, split) for part in path.split("/"))


def named_for(split: str, paths: Iterable[str]) -> list[str]:
    """The paths of this split. One such as ``train_val`` counts only where there is no other."""
    found = [path for path in paths if is_in_split(path, split)]
    return [path for path in found if not _names_several_splits(path)] or found


def may_share_a_split(*names: str) -> bool:
    """Whether the folders of these files name at most one split between them."""
    return len({split_along(posixpath.dirname(name)) for name in names} - {None}) < 2


def without_split(name: str) -> list[str]:
    """The words that ``seg_train`` and ``seg_test2`` have in common."""
    return [word for word in words_of(name) if word not in SPLITS]


def for_training(name: str) -> str:
    """A name as the training split would have it: ``val/{key}`` gives ``train/{key}``."""

    def replaced(found: re.Match[str]) -> str:
        word = found[0]
        if SPLITS.get(word.lower(), "train") == "train":
            return word
        return "TRAIN" if word.isupper() else "Train" if word.istitle() else "train"

    return name if split_in(name) == "train" else re.sub("[A-Z]?[a-z]+|[A-Z]+", replaced, name)


def find_split(names: Sequence[str], split: str, where: str) -> str:
    """The shallowest folder of these files that is `split`, by that name or another."""
    folders = _folders(names)
    for depth in sorted({folder.count("/") for folder in folders}):
        level = {one: posixpath.basename(one) for one in folders if one.count("/") == depth}
        found = [one for one, name in level.items() if name.lower() == split.lower()]
        if not found and (meant := SPLITS.get(split.lower())):
            found = [one for one, name in level.items() if split_in(name) == meant]
        if len(found) > 1:
            raise SourceError(
                f"In {where}, split={split!r} could be {examples(found)}. Add the one that is "
                "meant to the path or to the patterns, or list its files."
            )
        if found:
            return found[0]
        if any(name.lower() in SPLITS for name in level.values()):
            break  # deeper folders are classes, one of which may be called "test"
    if split == ALL:
        return ""
    real = [one for one in folders if split_in(posixpath.basename(one))]
    choices = f"Its splits are {examples(real)}" if real else "It has no folders such as train/"
    lists = [name for name in names if name.lower().endswith((".csv", ".tsv", ".jsonl", ".txt"))]
    lists = [name for name in lists if is_in_split(name.replace("trainval", "train"), split)]
    lists = [name for name in lists if not _names_several_splits(name)]
    if lists and not real:
        choices += f". Pass the split's list as labels= or table= instead: {examples(lists, 3)}"
    raise SourceError(f"{where} has no split {split!r}. {choices}.")


def several_splits(names: Iterable[str]) -> list[str]:
    """The folders of unlike splits that lie side by side among these files. Empty if none do."""
    inside = collections.defaultdict(list)
    for folder in _folders(names):
        inside[posixpath.dirname(folder)].append(folder)
    for beside in inside.values():
        like = {one: name for one in beside if split_in(name := posixpath.basename(one))}
        exact = {SPLITS[name.lower()] for name in like.values() if name.lower() in SPLITS}
        # Among many classes, two may well be called "test" and "bullet_train".
        stand_out = len(beside) <= 3 * len(like) or any(one in inside for one in like)
        are_most = len(beside) <= 2 * len(like) and len(set(map(split_in, like.values()))) > 1
        if are_most or (len(exact) > 1 and stand_out):
            return list(like)
    return []


def folder_around(names: Sequence[str]) -> str:
    """The deepest folder that holds all these sorted names, with a final slash, or nothing."""
    return "".join(posixpath.commonprefix([*names[:1], *names[-1:]]).rpartition("/")[:2])


def _names_several_splits(path: str) -> bool:
    words = re.findall("[a-z]+", (split_part(path) or "").lower())
    return len(set(filter(None, map(split_in, words)))) > 1


def _folders(names: Iterable[str]) -> list[str]:
    """Every folder that holds one of these files, at any depth, apart from hidden ones."""
    found: set[str] = set()
    for folder in {name.rpartition("/")[0] for name in names}:
        while folder and "/." not in f"/{folder}":
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return sorted(found)
