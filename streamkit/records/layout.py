"""Finding the images in a source, and the classes that its folders stand for."""

import collections
import contextlib
import warnings

import numpy as np

from streamkit.decode import dicom
from streamkit.decode.image import EXTENSIONS
from streamkit.errors import LabelError, SourceError
from streamkit.records import strays
from streamkit.sources.fileset import FileSet
from streamkit.tables.catalog import Catalog, Classes, class_list, number_classes
from streamkit.util.names import Names
from streamkit.util.split_names import SPLITS, split_in
from streamkit.util.text import examples

_MOSTLY = 10


def find_images(source: FileSet) -> np.ndarray:
    """The positions of the image files. DICOM files are that where they far outnumber the rest."""
    found = with_extension(source, EXTENSIONS)
    if (1 + _MOSTLY) * len(found) < len(source):
        slices = with_extension(source, dicom.EXTENSIONS)
        found = slices if len(slices) > _MOSTLY * len(found) else found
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


def find_samples(source: FileSet) -> np.ndarray:
    """`find_images`, without a second copy of them all and without their masks."""
    return strays.without_masks(source, strays.without_a_second_copy(source, find_images(source)))


def classes_across(source: FileSet, split: str, splits: list[str]) -> list[str] | None:
    """The classes of all `splits` that share some with this one, so that all number them alike."""
    found = {}
    for folder in splits:
        with contextlib.suppress(LabelError, SourceError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are given when that split itself is opened
            part = source.under(folder)
            counts, _ = _count_by_folder(part.names.take(find_samples(part)))
            root, children = _class_root(part, counts, [])
            found[folder] = set(children or root[-1:])
    classes = set(found.get(split, ()))
    for _ in splits:  # two small splits may meet only through a third
        classes.update(*(other for other in found.values() if other & classes))
    return sorted(classes) if len(classes) > 1 else None


def by_folder(source: FileSet, classes: Classes | None) -> tuple[np.ndarray, Catalog]:
    """Images and their labels, in torchvision's order: by class, then folder, then name."""
    images, given = find_images(source), class_list(classes) or []
    members = strays.without_a_second_copy(source, images)
    if not any(name.lower() in strays.MASK_FOLDERS for name in given):
        members = strays.without_masks(source, members)
    names = source.names.take(members)
    counts, folder_of = _count_by_folder(names)
    number = {folder: position for position, folder in enumerate(counts)}
    root, children = _class_root(source, counts, given)
    above_classes = root if children else root[:-1]
    strays.warn_of_other_formats(source, images, "".join(f"{part}/" for part in above_classes))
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
    exact = {SPLITS[name.lower()] for name in children if name.lower() in SPLITS}
    # "seg_train" and "val2017" are splits, but "bullet_train" among other classes is not.
    like = [name for name in children if split_in(name)]
    inside = collections.defaultdict(set)
    for parts in below:
        inside[parts[0]].add(parts[1] if len(parts) > 1 else "")
    holds_classes = any(
        name.lower() in SPLITS and len(inside[name]) > 1 and "" not in inside[name]
        for name in children
    )
    few = len(children) <= 2 * len(like)
    # Among many classes, two may well be called "test" and "train".
    stand_out = len(children) <= 3 * len(like) or any(inside[name] != {""} for name in like)
    if (len(exact) > 1 and stand_out) or (few and (len(like) > 1 or holds_classes)):
        pick = next((name for name in like if "train" in name.lower()), like[0])
        raise LabelError(
            f"{where} holds {examples(children)}, which look like splits. If they are classes, "
            "list them in classes=. Otherwise pick one with split=, or by its path: "
            f"sk.ImageDataset({f'{where}/{pick}'!r})"
        )
    lowered = {name.lower() for name in children}
    if lowered & strays.IMAGE_FOLDERS and lowered & strays.MASK_FOLDERS:
        raise LabelError(
            f"{where} holds {examples(children)}, which are not classes. Add the images' folder "
            "to the path, or pair images with masks using sk.StreamDataset."
        )
