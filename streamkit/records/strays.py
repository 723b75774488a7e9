"""Files that lie among a source's images and are no samples, or that are and cannot be read."""

import collections
import posixpath
import re
import warnings

import numpy as np

from streamkit.sources.fileset import FileSet
from streamkit.util.names import Names
from streamkit.util.text import examples

IMAGE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages"}
MASK_FOLDERS = {"mask", "masks", "labels", "annotations", "segmentationclass"}

_MASK_ENDING = re.compile(r"[_-](mask|seg|segmentation|gt)(_\d+)?$", re.IGNORECASE)
_HINTS_AT_MASKS = re.compile("mask|seg|gt|label|annot", re.IGNORECASE)
# Files that are expected beside images, and that nobody takes for one.
_COMPANIONS = {
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".md", ".html", ".pdf"),
    *(".db", ".ini", ".mat", ".cls", ".py", ".ipynb", ".log", ".xlsx", ".parquet", ".zip", ""),
}
_COMPARED = 8


def without_a_second_copy(source: FileSet, members: np.ndarray) -> np.ndarray:
    """Archives are often packed with their whole tree in them twice."""
    if len(members) % 2:
        return members
    names = source.names.take(members)
    wrapper = len(_wrapper(names))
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


def _wrapper(names: Names) -> str:
    """The folders that sorted names all start with, up to and with the last slash."""
    shared = posixpath.commonprefix([names[0], names[-1]])
    return shared[: shared.rfind("/") + 1]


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


def without_masks(source: FileSet, members: np.ndarray) -> np.ndarray:
    """Leaves out what can only be masks. Those that might be a class are kept, with a warning."""
    names = source.names.take(members)
    suspects = [at for at, name in enumerate(names) if _HINTS_AT_MASKS.search(name)]
    if not suspects:
        return members
    paths = {posixpath.splitext(name)[0].lower() for name in names}
    stems = {path.rpartition("/")[2] for path in paths}
    wrapper, sure, likely = _wrapper(names).rstrip("/"), [], []
    for at in suspects:
        folder, _, stem = posixpath.splitext(names[at])[0].lower().rpartition("/")
        plain = _MASK_ENDING.sub("", stem)
        parent, _, last = folder.rpartition("/")
        # At the top, images/ beside masks/ is refused instead: there are no classes to be had.
        is_in_a_class = last in MASK_FOLDERS and len(parent) > len(wrapper)
        homes = [posixpath.join(parent, one) for one in IMAGE_FOLDERS] * is_in_a_class
        if any(posixpath.join(home, plain) in paths for home in homes + [folder] * (plain != stem)):
            sure.append(at)
        elif plain != stem and plain in stems:
            likely.append(at)
    advice = "To pair images with masks, use sk.StreamDataset; labels=None reads every file"
    if sure:
        left_out = f"{len(sure):,} masks, such as {names[sure[0]]!r}"
        warnings.warn(f"{source.location}: left out {left_out}. {advice}.", stacklevel=2)
    elif 4 * len(likely) > len(names):
        kept = f"{len(likely):,} files, such as {names[likely[0]]!r}"
        warnings.warn(
            f"{source.location}: {kept}, look like masks but are samples. {advice}.", stacklevel=2
        )
    return np.delete(members, sure)


def warn_of_other_formats(source: FileSet, images: np.ndarray, root: str) -> None:
    """Of files in the class folders under `root` that are left out for their extension."""
    others = np.ones(len(source), bool)
    others[images] = False
    left_out = [
        name
        for name in source.names.take(others)
        if name.startswith(root) and "/" in name[len(root) :] and "/." not in f"/{name}"
        if posixpath.splitext(name)[1].lower() not in _COMPANIONS
    ]
    if left_out:
        extensions = sorted({posixpath.splitext(name)[1].lower() for name in left_out})
        warnings.warn(
            f"{source.location}: left out {len(left_out):,} files, since {examples(extensions)} is "
            f"not read beside these images: {examples(left_out, 2)}. A folder with only such "
            "files is no class. Convert them, or read them with sk.StreamDataset.",
            stacklevel=2,
        )
