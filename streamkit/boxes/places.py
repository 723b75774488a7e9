"""Where images and their annotation files are. A path in one only picks among a source's files."""

import collections
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamkit.errors import SourceError
from streamkit.sources.fileset import FileSet
from streamkit.sources.storage import Storage, read_exactly
from streamkit.util import structured
from streamkit.util.split_names import is_split, split_in
from streamkit.util.text import examples

# Folders that tell images from their annotations, and not one image from another.
_BY_KIND = re.compile(r"(?<![a-z])(jpeg)?(images?|imgs?|annotations?|labels?|xmls?)(?![a-z])")


class Document(NamedTuple):
    """An annotation file. `name` is its path in the source, or its bare name if it is elsewhere."""

    name: str
    location: str
    size: int
    content: "Storage | tuple[FileSet, int]"

    @classmethod
    def within(cls, files: FileSet, at: int) -> "Document":
        return cls(files.names[at], files.describe(at), files.sizes.item(at), (files, at))

    @classmethod
    def elsewhere(cls, storage: Storage) -> "Document":
        location = storage.location.rstrip("#")
        return cls(posixpath.basename(location), location, storage.size, storage)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name)

    def read(self) -> bytes:
        structured.check_size(self.size, self.location)
        if isinstance(self.content, tuple):
            return self.content[0].read_at(self.content[1])
        return read_exactly(self.content, 0, self.size)

    def lines(self) -> list[str]:
        return [line.strip() for line in text_of(self.read()).splitlines()]


class Request(NamedTuple):
    """`images` are positions in `files`. Annotation files are looked for in `notes`."""

    files: FileSet
    images: np.ndarray
    notes: FileSet
    split: str | None
    masks: bool

    def documents(self, *endings: str) -> list[Document]:
        return [
            Document.within(self.notes, at)
            for at, name in enumerate(self.notes.names)
            if name.lower().endswith(endings) and "/." not in f"/{name}"
        ]

    def images_of_the_split(self, others: Iterable[str] = ()) -> np.ndarray:
        """By their folders. `others` are the splits that the annotations name."""
        folders = [posixpath.dirname(name) for name in self.files.names.take(self.images)]
        found = {folder: split_of(folder) for folder in set(folders)}
        real = sorted({*others, *filter(None, found.values())})
        if self.split is None:
            if len(set(filter(None, found.values()))) > 1:
                raise several_splits(self.files, real)
            return self.images
        own = set(named_for(self.split, found))
        if not own:
            raise no_such_split(self.files, self.split, real)
        return self.images[[folder in own for folder in folders]]


def text_of(data: bytes) -> str:
    return data.decode("utf-16" if b"\0" in data[:4] else "utf-8-sig", errors="replace")


def split_of(path: str) -> str | None:
    """The last part of a path that is named like a split."""
    return next((part for part in reversed(path.split("/")) if split_in(part)), None)


def is_in_split(path: str, split: str) -> bool:
    """The last such part decides, since an export may well lie in a folder called ``test``."""
    if split_in(split) and (part := split_of(path)):
        return is_split(part, split)
    return any(is_split(part, split) for part in path.split("/"))


def named_for(split: str, paths: Iterable[str]) -> list[str]:
    """The paths of this split. One such as ``train_val`` counts only where there is no other."""
    found = [path for path in paths if is_in_split(path, split)]
    return [path for path in found if not _names_several_splits(path)] or found


def _names_several_splits(path: str) -> bool:
    words = re.findall("[a-z]+", (split_of(path) or "").lower())
    return len(set(filter(None, map(split_in, words)))) > 1


def several_splits(files: FileSet, names: Sequence[str]) -> SourceError:
    return SourceError(
        f"{files.location} has the splits {examples(names, 20)}. Pass one as split=."
    )


class NoSuchSplit(SourceError):
    pass


def no_such_split(files: FileSet, split: str, names: Sequence[str]) -> SourceError:
    choices = f"Choose from {examples(names, 20)}" if names else "It has none. Leave out split="
    return NoSuchSplit(f"{files.location} has no split {split!r}. {choices}.")


def pair_up(images: Sequence[str], notes: Sequence[str]) -> list[int | None]:
    """For each image, the position of the annotation file of its name, if there is one.

    That lies beside it, or in a folder like its own. Failing that, it is the only one so named.
    """
    found: list[int | None] = [None] * len(images)
    for key_of in (_place, _place_in_any_case, _stem_in_any_case):
        taken = set(found)
        # A folder that mirrors one of images holds the annotations of no other.
        mirrors = {_folder_of(notes[at]) for at in taken if at is not None}
        free = _by_key((key_of(name), at) for at, name in enumerate(notes) if at not in taken)
        lacking = _by_key((key_of(name), at) for at, name in enumerate(images) if found[at] is None)
        for key, namesakes in lacking.items():
            if len(own := free.get(key, [])) == 1 and (len(namesakes) == 1 or key_of is _place):
                note, folder = notes[own[0]], _folder_of(notes[own[0]])
                for image in namesakes:
                    is_near = folder not in mirrors or _folder_of(images[image]).startswith(folder)
                    if is_near and _may_share_a_split(images[image], note):
                        found[image] = own[0]
    return found


def check_pairs(
    owners: Sequence[int | None],
    documents: Sequence[Document],
    request: Request,
    warnings: list[str],
) -> None:
    """Speak up about annotation files that went with no image."""
    paired = set(owners) - {None}
    strays = [one.name for at, one in enumerate(documents) if at not in paired]
    if not paired:
        raise SourceError(
            f"No annotation file has the name of an image in {request.files.location}: they are "
            f"{examples(strays, 3) or 'missing'}, and the images "
            f"{examples(request.files.names.take(request.images), 3)}. "
            "Check that they belong together."
        )
    if strays:
        warnings.append(f"{len(strays):,} annotation files have no image: {examples(strays, 3)}.")


def stem_of(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def _place(name: str) -> str:
    return _folder_of(name) + stem_of(name)


def _folder_of(name: str) -> str:
    parts = _BY_KIND.sub("", posixpath.dirname(name).lower()).split("/")
    return "".join(f"{kept}/" for part in parts if (kept := part.strip("-_ ")))


def _place_in_any_case(name: str) -> str:
    return _place(name).lower()


def _stem_in_any_case(name: str) -> str:
    return stem_of(name).lower()


def _may_share_a_split(*names: str) -> bool:
    splits = {split_in(split_of(posixpath.dirname(name)) or "") for name in names}
    return len(splits - {None}) < 2


def _by_key(pairs: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    groups = collections.defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
