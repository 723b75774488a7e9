"""Finding a source's images among its masks and other strays, and the classes of its folders."""

import collections
import itertools
import posixpath
import re
import warnings
from collections.abc import Sequence

import numpy as np

from streamkit.decode import dicom
from streamkit.decode.image import EXTENSIONS
from streamkit.errors import LabelError, SourceError
from streamkit.records.labels.catalog import Catalog, Classes, class_list, number_classes
from streamkit.sources import surroundings
from streamkit.sources.fileset import FileSet
from streamkit.sources.index import span
from streamkit.util.file_names import (
    MASK_WORD,
    SPLITS,
    folder_around,
    names_a_mask,
    several_splits,
    split_in,
    words_of,
)
from streamkit.util.names import Names
from streamkit.util.patching import without_warnings
from streamkit.util.text import examples

_IMAGE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages"}

# What marks a picture that was made from a sample: its mask, or a drawing on it.
_DERIVED = rf"{MASK_WORD}|vis|viz|visuali[sz](?:ations?|ed)|overlays?|previews?|annotated"
_DERIVED_WORD = re.compile(_DERIVED, re.IGNORECASE)
_DERIVED_AFFIX = re.compile(rf"^(?:{_DERIVED})[_.-]|[_.-](?:{_DERIVED})(?:_\d+)?$")
# Where training programs leave their plots.
_OUTPUTS = {"runs", "plots", "figures", "outputs", "results", "logs", "lightning_logs", "wandb"}
# Files that are expected beside images, and that nobody takes for one.
_COMPANIONS = {
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".md", ".html", ".pdf"),
    *(".db", ".ini", ".mat", ".cls", ".py", ".ipynb", ".log", ".xlsx", ".parquet", ".zip", ""),
}
_IMAGES = EXTENSIONS + dicom.EXTENSIONS
_COMPARED = 8


def find_images(source: FileSet, are_picked: bool = False) -> np.ndarray:
    """The positions of the image files: DICOM or others, or both if they `are_picked` later."""
    found = with_extension(source, EXTENSIONS)
    if len(found) < len(source) and len(scans := with_extension(source, dicom.EXTENSIONS)):
        if len(found) and not are_picked:
            raise SourceError(
                f"{source.location} holds both DICOM files, {examples(source.names.take(scans), 2)}"
                f", and other images, {examples(source.names.take(found), 2)}. Say which are "
                "samples: give a list of paths as the source, a table as labels=, or "
                "sk.StreamDataset a pattern such as '{key}.dcm'."
            )
        found = np.union1d(found, scans)
    if not len(found):
        raise SourceError(
            f"{source.location} holds no images. It holds {examples(source.names) or 'nothing'}. "
            "Point at the folder or inner archive with the images, or read other kinds of file "
            "with sk.StreamDataset."
        )
    return found


def with_extension(source: FileSet, extensions: tuple[str, ...]) -> np.ndarray:
    """The positions of such files, leaving out hidden files and folders."""
    wanted = (
        name.lower().endswith(extensions) and name[0] != "." and "/." not in name
        for name in source.names
    )
    return np.flatnonzero(np.fromiter(wanted, bool, len(source)))


def find_samples(source: FileSet, classes: list[str], are_folders: bool) -> np.ndarray:
    """`find_images`, without a second copy of them all and without their masks."""
    members = _without_a_second_copy(source, find_images(source))
    return _without_masks(source, members, classes, are_folders)


def refuse_several_splits(source: FileSet, members: np.ndarray, classes: list[str]) -> None:
    """Raise if these files lie in the folders of more than one split."""
    splits = several_splits(source.names.take(members))
    if not {posixpath.basename(folder) for folder in splits} <= set(classes):
        raise _splits_error(source.location, splits, 'split="all" reads them together. ')


def by_folder(source: FileSet, classes: Classes | None) -> tuple[np.ndarray, Catalog]:
    """Images and their labels, in torchvision's order: by class, then folder, then name."""
    given = class_list(classes) or []
    members = find_samples(source, given, are_folders=True)
    names = source.names.take(members)
    counts, folder_of = _count_by_folder(names)
    number = {folder: position for position, folder in enumerate(counts)}
    root, children = _class_root(source, counts, given)
    above_classes = root if children else root[:-1]
    if not given:
        given = _with_those_of_other_splits(source, _class_folders(source, root, children))
        classes = given or None
    _warn_of_other_formats(source, "".join(f"{part}/" for part in above_classes))
    depth = len(root)
    if children:
        class_of = {
            folder: parts[depth]
            for folder in number
            if (parts := _parts(folder))[:depth] == root and len(parts) > depth
        }
    else:
        class_of = {"/".join(root): root[-1] if root else ""}
    folders = sorted(class_of, key=lambda folder: (class_of[folder], folder))
    rank = np.full(len(number), -1)
    rank[[number[folder] for folder in folders]] = np.arange(len(folders))
    ranks = rank[folder_of]
    if (ranks < 0).any():
        warnings.warn(
            f"{source.location}: left out images that lie beside the folders in use: "
            f"{examples(names.take(ranks < 0))}. Pass labels=None to read every image.",
            stacklevel=4,
        )
    order = np.argsort(ranks, kind="stable")[(ranks < 0).sum() :]
    keys = names.take(order)
    # One folder is a wrapper around unlabelled images, unless it is known to be a class.
    if not children and not set(class_of.values()) <= set(given):
        return members[order], Catalog.unlabelled(keys, classes)
    labels, found = number_classes([class_of[f] for f in folders], classes, source.location)
    return members[order], Catalog(keys, labels[ranks[order]], found)


def _class_folders(source: FileSet, root: list[str], children: list[str]) -> set[str]:
    """The folders with images under `root`, and the empty ones, which keep their numbers."""
    if not children:
        return set(root[-1:])
    found, top = set(children), "".join(f"{part}/" for part in root)
    for name in {one[:-1] for one in surroundings.entries(source, top) if one[-1] == "/"} - found:
        rows = span(source.names, top + name)
        held = [one for one in source.names[rows.start : rows.stop] if "/." not in one]
        if not held:
            found.add(name)
        elif not any(one.lower().endswith(EXTENSIONS) for one in held):  # else it is a copy
            raise LabelError(
                f"In {source.location}, the folder {top + name!r} holds no images but "
                f"{examples(held, 3)}. Whether it is a class decides the numbers of the others: "
                "list the classes in classes=, or convert those files."
            )
    return found


def _with_those_of_other_splits(source: FileSet, own: set[str]) -> list[str]:
    """The sorted classes of all splits that share some with this one. A lone folder is no class."""
    others = collections.defaultdict[str, set[str]](set)
    for path, kind in surroundings.other_splits(source).items() if own else ():
        # A split's warnings are given when it is opened itself.
        others[kind] |= without_warnings(_classes_beside, source, path, own)
    classes = set(own)
    for _ in others:  # two small splits may meet only through a third
        classes.update(*(other for other in others.values() if other & classes))
    return sorted(classes) if len(classes) > 1 else []


def _classes_beside(source: FileSet, path: str, own: set[str]) -> set[str]:
    entries = surroundings.entries(source, path)
    folders = {name[:-1] for name in entries if name.endswith("/")}
    if entries and folders <= own:  # as it usually is, so that split's files need no listing
        return folders
    part = None
    try:
        part = surroundings.files_at(source, path)
        counts, _ = _count_by_folder(part.names.take(find_samples(part, [], True)))
        return _class_folders(part, *_class_root(part, counts, []))
    except (LabelError, SourceError) as error:
        if part is None or any(own.intersection(name.split("/")[:-1]) for name in part.names):
            raise LabelError(
                f"{source.location} is numbered like the split beside it, whose classes are "
                f"unclear. Pass classes= to both. {error}"
            ) from None
    return set()


def _count_by_folder(names: Names) -> tuple[dict[str, int], np.ndarray]:
    """How many names each folder has, and each name's folder as a position in that dict."""
    number: dict[str, int] = {}
    ids = (number.setdefault(name.rpartition("/")[0], len(number)) for name in names)
    folder_of = np.fromiter(ids, np.int64, len(names))
    return dict(zip(number, np.bincount(folder_of).tolist(), strict=True)), folder_of


def _parts(folder: str) -> list[str]:
    return folder.split("/") if folder else []


def _class_root(
    source: FileSet, counts: dict[str, int], given: list[str]
) -> tuple[list[str], list[str]]:
    """Go down through wrapper folders. Gives the path reached and the classes under it."""
    root: list[str] = []
    while True:
        below = [
            parts[len(root) :]
            for folder in counts
            if (parts := _parts(folder))[: len(root)] == root and len(parts) > len(root)
        ]
        children = sorted({parts[0] for parts in below})
        if len(children) > 1 and set(children) <= set(given):
            return root, children
        where = "/".join([source.location.rstrip("/"), *root])
        loose = counts.get("/".join(root), 0)
        if children and loose > sum(counts["/".join(root + parts)] for parts in below):
            raise LabelError(
                f"{where} holds {loose:,} images of its own and fewer in {examples(children)}, so "
                "its folders may not be classes. Pass labels=None to read them all without "
                "labels, or give labels= a table or a function of the name."
            )
        if len(children) != 1:
            _refuse_non_classes(where, children, below)
            return root, children
        root.append(children[0])


def _refuse_non_classes(where: str, children: list[str], below: list[list[str]]) -> None:
    # "seg_train" and "val2017" are splits, but "bullet_train" among other classes is not.
    like = [name for name in children if split_in(name)]
    inside = collections.defaultdict(set)
    for parts in below:
        inside[parts[0]].add(parts[1] if len(parts) > 1 else "")
    holds_classes = any(
        name.lower() in SPLITS and len(inside[name]) > 1 and "" not in inside[name]
        for name in children
    )
    are_most = len(children) <= 2 * len(like) and (len(like) > 1 or holds_classes)
    splits = several_splits("/".join([*parts, ""]) for parts in below)
    if are_most or (splits and "/" not in splits[0]):
        raise _splits_error(where, like, "")
    has_images = any(name.lower() in _IMAGE_FOLDERS for name in children)
    if has_images and any(map(names_a_mask, children)):
        raise LabelError(
            f"{where} holds {examples(children)}, which are not classes. Add the images' folder "
            "to the path, or pair images with masks using sk.StreamDataset."
        )


def _splits_error(where: str, splits: list[str], advice: str) -> LabelError:
    pick = next((name for name in splits if "train" in name.lower()), splits[0])
    path = f"{where.rstrip('/')}/{pick}"
    return LabelError(
        f"{where} holds {examples(splits)}, which look like splits. If they are classes, list "
        f"them in classes=. {advice}Pick one with split=, or by its path: sk.ImageDataset({path!r})"
    )


def _without_a_second_copy(source: FileSet, members: np.ndarray) -> np.ndarray:
    """The members without their copies: archives often hold their whole tree twice."""
    if len(members) % 2:
        return members
    names = source.names.take(members)
    wrapper = len(folder_around(names))
    tops = collections.Counter(name[wrapper:].partition("/")[0] for name in names)
    for top in reversed([top for top, count in tops.items() if 2 * count == len(members)]):
        prefix = f"{names[0][:wrapper]}{top}/"
        inside = np.fromiter((name.startswith(prefix) for name in names), bool, len(names))
        if 2 * inside.sum() == len(names) and _repeats(
            source, members[inside], members[~inside], len(prefix)
        ):
            warnings.warn(
                f"{source.location}: left out {prefix!r}, which is a second copy of the other "
                "images. To read every file as it is, pass labels=None.",
                stacklevel=2,
            )
            return members[~inside]
    return members


def _repeats(source: FileSet, copies: np.ndarray, originals: np.ndarray, skipped: int) -> bool:
    if not np.array_equal(source.sizes[copies], source.sizes[originals]):
        return False
    for copy, original in zip(source.names.take(copies), source.names.take(originals), strict=True):
        within = copy[skipped:]
        if "/" not in within or not f"/{original}".endswith(f"/{within}"):
            return False
    step = 1 + len(copies) // _COMPARED
    pairs = zip(copies[::step].tolist(), originals[::step].tolist(), strict=True)
    return all(source.read_at(copy) == source.read_at(original) for copy, original in pairs)


def _without_masks(
    source: FileSet, members: np.ndarray, classes: Sequence[str], are_folders: bool
) -> np.ndarray:
    """Leaves out masks, drawings and plots. Refuses a folder that may be those, or a class.

    A folder that is among `classes` is a class. If the classes `are_folders`, no other one is.
    """
    names = source.names.take(members)
    sure, doubtful = _masks_among(names, classes)
    doubtful = doubtful or _png_twins(names, classes)
    if doubtful and not (classes and are_folders):
        raise LabelError(
            f"{source.location} holds {examples([names[at] for at in doubtful], 3)}, which look "
            "like masks, drawings or plots. List the real class folders in classes=, or add the "
            "images' folder to the path. To pair images with masks, use sk.StreamDataset."
        )
    if left_out := sure + doubtful:
        warnings.warn(
            f"{source.location}: left out {len(left_out):,} masks, drawings or plots, such as "
            f"{names[left_out[0]]!r}. To pair images with masks, use sk.StreamDataset; "
            "labels=None reads every file.",
            stacklevel=2,
        )
    return np.delete(members, left_out)


def likely_classes(names: Names) -> list[str]:
    """The top folders of these images, apart from those that look like masks or plots."""
    wrapper, odd = len(folder_around(names)), set().union(*_masks_among(names, ()))
    inside = (name[wrapper:] for at, name in enumerate(names) if at not in odd)
    return sorted({name.partition("/")[0] for name in inside if "/" in name})


def _masks_among(names: Names, classes: Sequence[str]) -> tuple[list[int], list[int]]:
    """The positions of the pictures that are surely no samples, and of those that may be none."""
    wrapper = len(folder_around(names))
    folders = collections.Counter(name[wrapper:].rpartition("/")[0] for name in names)
    unlisted = {one: set(one.split("/")).difference(classes) for one in folders}
    outputs = {one for one in folders if one.partition("/")[0] in _OUTPUTS & unlisted[one]}
    marked = {one for one in folders if _is_marked(" ".join(unlisted[one]))}
    if not (outputs or marked or _may_have_affixes(names)):
        return [], []
    paths = [posixpath.splitext(name[wrapper:])[0].rpartition("/")[::2] for name in names]
    originals = collections.defaultdict(set)  # for each stem, the folders with such a sample
    suspects = {}
    for at, (folder, stem) in enumerate(paths):
        plain = _DERIVED_AFFIX.sub("", stem.lower())
        if folder in marked or plain != stem.lower():
            suspects[at] = plain
        else:
            originals[plain].add(folder)
    sure, twins = [], collections.defaultdict(list)
    for at, plain in suspects.items():
        folder = paths[at][0]
        if any(_lies_with(folder, home) for home in originals[plain]):
            sure.append(at)
        elif originals[plain] and unlisted[folder]:
            twins[folder].append(at)
    doubtful = [at for one, found in twins.items() if 2 * len(found) > folders[one] for at in found]
    return sure, doubtful + [at for at, (folder, _) in enumerate(paths) if folder in outputs]


def _png_twins(names: Names, classes: Sequence[str]) -> list[int]:
    """Of two folders, the positions in one that holds a PNG for each photograph in the other."""
    half, wrapper = len(names) // 2, len(folder_around(names))
    for pngs, photos in itertools.permutations([range(half), range(half, len(names))]):
        if len(pngs) == len(photos) > 1 and all(
            _is_png_twin(names[png][wrapper:], names[photo][wrapper:], classes)
            for png, photo in zip(pngs, photos, strict=True)
        ):
            return list(pngs)
    return []


def _is_png_twin(png: str, photo: str, classes: Sequence[str]) -> bool:
    folder, _, name = png.partition("/")
    stem, extension = posixpath.splitext(photo.partition("/")[2])
    return name == f"{stem}.png" and extension != ".png" and folder not in classes


def _is_marked(name: str) -> bool:
    return any(map(_DERIVED_WORD.fullmatch, words_of(name)))


def _may_have_affixes(names: Names) -> bool:
    """A quick test, which spares most sources a look at each name."""
    text = names.blob.lower()
    hints = b"mask seg label annot trimap gt truth vis viz overlay preview".split()
    return any(hint in text for hint in hints)


def _lies_with(folder: str, home: str) -> bool:
    """Whether a mask's folder is its image's, or is beside ``images/`` within one class."""
    parent, _, last = home.rpartition("/")
    is_beside = bool(parent) and posixpath.dirname(folder) == parent
    return folder == home or (is_beside and last.lower() in _IMAGE_FOLDERS)


def _warn_of_other_formats(source: FileSet, root: str) -> None:
    """Warn of files in the class folders under `root` that are left out for their extension."""
    left_out = [
        name
        for name in source.names
        if not name.lower().endswith(_IMAGES)
        if name.startswith(root) and "/" in name[len(root) :] and "/." not in f"/{name}"
        if posixpath.splitext(name)[1].lower() not in _COMPANIONS
    ]
    if left_out:
        extensions = sorted({posixpath.splitext(name)[1].lower() for name in left_out})
        warnings.warn(
            f"{source.location}: left out {len(left_out):,} files, since {examples(extensions)} is "
            f"not read beside these images: {examples(left_out, 2)}. Convert them, or read "
            "them with sk.StreamDataset.",
            stacklevel=2,
        )
