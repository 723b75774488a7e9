"""COCO: one JSON file for all the images of a split."""

import collections
import contextlib
import json
import os
import posixpath
import re
import urllib.parse
from collections.abc import Sequence

import numpy as np

from streamkit.errors import LabelError, SourceError
from streamkit.records.boxes import places
from streamkit.records.boxes.places import Document, Request
from streamkit.records.boxes.table import Collector, numbered
from streamkit.records.labels.ids import AMBIGUOUS, Matcher
from streamkit.records.labels.targets import one_spelling
from streamkit.sources.saved import Arrays
from streamkit.util.file_names import (
    is_in_split,
    may_share_a_split,
    split_along,
    split_in,
    split_part,
)
from streamkit.util.names import Names
from streamkit.util.parsing import Parsed, parse_json
from streamkit.util.text import examples

_OTHER_TASKS = re.compile(
    r"(^|/)(captions|person_keypoints|panoptic|stuff|labels|image_info)_[^/]*$"
)
# A larger JSON file among images is taken for COCO unread, and more files than this for none.
_SURELY, _MOST_FILES = 16 << 20, 200
_FAULTS = TypeError, ValueError, KeyError, OverflowError, AttributeError
# A path that leads out of the export, as into an annotation tool's own store.
_FOREIGN_PATH = re.compile(r"/|\.\./|\w+:")

Categories = dict[int | str, str]


def files_among(documents: Sequence[Document]) -> list[Document]:
    if len(documents) > _MOST_FILES:
        documents = [
            one for one in documents if re.search("coco|instances|annot", places.stem_of(one.name))
        ]
    return [one for one in documents[:_MOST_FILES] if _looks_right(one)]


def _looks_right(document: Document) -> bool:
    if document.size > _SURELY or re.search(r"\.coco\.json$|instances_[^/]*$", document.name):
        return True
    return document.has(b'"images"') and document.has(b'"file_name"|"annotations"')


def _label(document: Document) -> str:
    return document.name.removesuffix(".json")


def _for_boxes(documents: list[Document]) -> list[Document]:
    return [one for one in documents if not _OTHER_TASKS.search(one.name)] or documents


def read_one_of(documents: list[Document], request: Request) -> Arrays:
    """The file that is named for the split. If one file is for all, the folders divide it."""
    split, every = request.split, _for_boxes(documents)
    if split is not None:
        documents = [one for one in documents if is_in_split(_label(one), split)]
    if len(documents := _for_boxes(documents)) > 1:
        listed = examples([one.name for one in documents], 20)
        raise SourceError(
            f"{request.files.location} has the annotations {listed}. "
            "Pass one's split as split=, or its path as annotations=."
        )
    is_for_all = len(every) == 1 and not split_part(_label(every[0]))
    if is_for_all and not (split and documents):
        return read(every[0], request, by_folders=True)
    if split is not None and not documents:
        names = (split_part(_label(one)) or _label(one) for one in every)
        splits = sorted({name.removeprefix("instances_") for name in names})
        raise places.no_such_split(request.files, split, splits)
    return read(documents[0], request)


def check_split(document: Document, split: str | None) -> None:
    label = "/".join(document.name.removesuffix(".json").split("/")[-2:])
    if split is not None and split_part(label) and not is_in_split(label, split):
        raise SourceError(
            f"{document.location} is named for another split than {split!r}. Pass that split's "
            "file as annotations=, or leave out split=."
        )


def read(document: Document, request: Request, by_folders: bool = False) -> Arrays:
    """Read one file. With `by_folders`, it is for all splits, and one split's images are kept."""
    objects = _Objects(request.masks)
    content = parse_json(document.text(request.encoding), document.location, objects.take)
    try:
        objects.keep(content.get("annotations") or [])
        _add_images(content["images"], objects, document, request, by_folders)
        names = _relabelled(content.get("categories") or [], objects, document, request)
        return objects.collector.finish("COCO", names)
    except _FAULTS as error:
        raise LabelError(
            f"{document.location} is not laid out as COCO ({type(error).__name__}: {error}). "
            "It needs images with an id and a file_name, annotations and categories."
        ) from None


class _Taken(int):
    """What is left of an annotation in the parsed file: its position among the objects."""

    __slots__ = ()


class _Objects:
    """Takes each annotation as it is parsed: as objects, they take five times their text."""

    def __init__(self, with_shapes: bool) -> None:
        self.collector = Collector(with_shapes, ("iscrowd", "area"))
        self.owners: dict[object, int] = {}
        self.categories: dict[int | str, int] = {}
        self.faults: dict[int, str] = {}
        self._faults_by_object: dict[int, str] = {}

    def take(self, one: Parsed) -> Parsed:
        if "image_id" not in one:
            return one
        if "file_name" in one and not {"bbox", "segments_info"} & one.keys():  # an image
            return one
        at, owner = _Taken(len(self.collector.owners)), self.owner_of(one["image_id"])
        try:
            if "segments_info" in one or ("caption" in one and "bbox" not in one):
                raise ValueError("it is of a panoptic or captions file; pass the instances file")
            x, y, width, height = map(float, one["bbox"])
            self.collector.add_object(
                owner,
                self.categories.setdefault(_plain(one["category_id"]), len(self.categories)),
                (x, y, width, height),
                one.get("segmentation"),
                iscrowd=int(one.get("iscrowd") or 0),
                area=abs(float(one.get("area") or width * height)),
            )
        except _FAULTS as error:
            fault = (
                f"has no {error}" if isinstance(error, KeyError) else f"is not understood ({error})"
            )
            self._faults_by_object[at] = f"annotation {str(one.get('id'))[:40]} {fault}"
            self.collector.add_object(owner, -1, (0, 0, 0, 0), iscrowd=0, area=0)
        return at

    def keep(self, annotations: list[Parsed]) -> None:
        """Forget what was taken from other lists, such as TACO's ``scene_annotations``."""
        if not all(isinstance(one, _Taken) for one in annotations):
            raise ValueError("an annotation has no image_id")
        owners = np.frombuffer(self.collector.owners, np.int64)
        labels = np.frombuffer(self.collector.labels, np.int64)
        is_other = np.ones(len(owners), bool)
        is_other[np.array(annotations, np.int64)] = False
        owners[is_other] = labels[is_other] = -1
        for at, fault in self._faults_by_object.items():
            self.faults.setdefault(owners.item(at), fault)
        corners = np.frombuffer(self.collector.boxes, np.float32).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]  # in float32, as torchvision does

    def owner_of(self, image_id: object) -> int:
        return self.owners.setdefault(_plain(image_id), len(self.owners))


def _plain(id_: object) -> int | str:
    """Some files write one id as 7 here and as "7" there."""
    if isinstance(id_, str):
        return int(id_) if re.fullmatch(r"0|[1-9][0-9]{0,17}", id_) else id_
    if isinstance(id_, int) or (isinstance(id_, float) and id_.is_integer()):
        return int(id_)
    return str(id_)[:40]


def _add_images(
    images: list[Parsed], objects: _Objects, document: Document, request: Request, by_folders: bool
) -> None:
    collector, where = objects.collector, document.location
    images = sorted(images, key=lambda one: (isinstance(id_ := _plain(one["id"]), str), id_))
    if len(ids := {_plain(image["id"]) for image in images}) < len(images):
        raise LabelError(
            f"{where} gives two images one id, so their boxes would be mixed. Renumber them."
        )
    annotated = set(np.unique(collector.owners).tolist())
    for id_, owner in objects.owners.items():
        if id_ not in ids and owner in annotated:
            collector.faults.append(f"{where} annotates the image {id_!r}, but does not list it")
    split = None if by_folders else split_part(_label(document)) or request.split
    file_names = [str(image["file_name"]).replace("\\", "/") for image in images]
    members = _members(file_names, document, request, split)
    wanted = members[members >= 0]
    if by_folders:
        wanted = request._replace(images=wanted).images_of_the_split()
    is_wanted = np.isin(members, wanted)
    for image, member, is_kept in zip(images, members.tolist(), is_wanted, strict=True):
        owner, name = objects.owner_of(image["id"]), image["file_name"]
        fault = objects.faults.get(owner)
        if member == AMBIGUOUS:
            fault = "could be several files"
        elif member < 0:
            fault = f"is not in {request.files.location}"
        elif not is_kept:
            continue
        if fault:
            collector.faults.append(f"{where}: {name!r}: {fault}")
        else:
            size = int(float(image.get("width") or 0)), int(float(image.get("height") or 0))
            collector.add_image(owner, member, name, _plain(image["id"]), size)


def _relabelled(
    categories: list[Parsed], objects: _Objects, document: Document, request: Request
) -> dict[int, str]:
    """Give the objects the labels that their classes have in all splits. Returns the names."""
    where = document.location
    names = _names_by_id(categories, where)
    used = set(np.unique(objects.collector.labels).tolist())
    if unknown := [i for i, at in objects.categories.items() if at in used and i not in names]:
        if names:
            raise LabelError(
                f"{where} uses the categories {examples(unknown)}, but lacks them. Add them."
            )
        names = {id_: str(id_) for id_ in unknown}
    splits = {where: _classes(categories, where) or names}
    for other in _other_splits(document, request):
        splits[other.location] = classes_in(other, request.encoding)
    shared = numbering([splits[one] for one in sorted(splits, key=_training_first)])
    label_of = {name: label for label, name in shared.items()}
    labels = [
        id_ if isinstance(id_, int) and shared.get(id_) == name else label_of.get(name, -1)
        for id_, name in ((id_, names.get(id_, "")) for id_ in objects.categories)
    ]
    objects.collector.relabel([*labels, -1])
    return shared


def _names_by_id(categories: list[Parsed], where: str) -> Categories:
    names: Categories = {}
    for category in categories:
        id_, name = _plain(category["id"]), one_spelling(str(category["name"]))
        if names.setdefault(id_, name) != name:
            raise LabelError(
                f"{where} gives both {names[id_]!r} and {name!r} the id {id_!r}. Renumber them."
            )
    return names


def _classes(categories: list[Parsed], where: str) -> Categories:
    """The names by id, without a parent that Roboflow adds under the name of its own child."""
    children = [one for one in categories if one.get("supercategory") == one["name"]]
    names = {one["name"] for one in children}
    return _names_by_id(children + [one for one in categories if one["name"] not in names], where)


def classes_in(document: Document, encoding: str | None) -> Categories:
    """Parses only the categories, since the rest of another split's file may be huge."""
    text = document.text(encoding)
    for key in re.finditer(r'"categories"\s*:\s*(?=\[\s*\{)', text):
        with contextlib.suppress(*_FAULTS, RecursionError):
            return _classes(json.JSONDecoder().raw_decode(text, key.end())[0], document.location)
    return {}


def _other_splits(document: Document, request: Request) -> list[Document]:
    """The files of the other splits of the same dataset, in the source or beside it."""

    def pattern(one: Document) -> str:
        return re.sub(
            "[a-z]+", lambda word: "*" if split_in(word[0]) else word[0], one.name.lower()
        )

    beside = [one for one in request.other_splits if one.name.lower().endswith(".json")]
    inside = files_among(request.documents(".json"))
    own, outer_folder = pattern(document), pattern(document).partition("*")[0].rpartition("/")[0]
    if "*" not in own or not any(one.location == document.location for one in inside):
        return _for_boxes(files_among(beside))
    inside = [one for one in inside if one.location != document.location]
    alike = [one for one in inside if pattern(one) == own]
    near = [
        one
        for one in inside
        if one.name.lower().startswith(outer_folder) and not _OTHER_TASKS.search(one.name)
        if not may_share_a_split(f"{_label(one)}/", f"{_label(document)}/")
    ]
    return alike or near or _for_boxes(files_among(beside))


def _training_first(location: str) -> tuple[bool, str]:
    return split_along(location) != "train", os.path.abspath(location)


def numbering(splits: list[Categories]) -> dict[int, str]:
    """A class keeps its id in the first split that has it, unless an earlier class has that id."""
    if not all(isinstance(id_, int) for names in splits for id_ in names):
        every = [name for names in splits for name in names.values()]
        return dict(zip(numbered(every), every, strict=True))
    shared: dict[int, str] = {}
    for names in splits:
        known = set(shared.values())
        for id_, name in sorted(names.items()):
            if name not in known:
                shared[max(shared) + 1 if id_ in shared else int(id_)] = name
    return shared


def _members(
    file_names: list[str], document: Document, request: Request, split: str | None
) -> np.ndarray:
    """Each image's position, sought beside `document`, in its split, and then in no split."""
    names = request.files.names.take(request.images)
    folders = [posixpath.dirname(name) for name in names]
    home, split = request.folder_of(document), split_in(split or "")

    def is_of_another_split(folder: str) -> bool:
        own_part = folder.removeprefix(posixpath.commonpath([folder, home]))
        return bool(split and split_part(own_part) and not is_in_split(own_part, split))

    def find(wanted: list[str], pool: set[str]) -> np.ndarray:
        members = request.images[[folder in pool for folder in folders]]
        if not len(members):
            return np.full(len(wanted), -1)
        at = Matcher(request.files.names.take(members), None).find(Names.of(wanted))
        return np.where(at < 0, at, members[np.maximum(at, 0)])

    every = set(folders)
    allowed = {one for one in every if not is_of_another_split(one)}
    in_split = {one for one in allowed if split_along(one) == split}
    found = np.full(len(file_names), -1)
    for pool in ({document.folder} & allowed, in_split, allowed):
        # Once some are found, one of the same name further off is another picture.
        if (found < 0).all():
            found = find(file_names, pool)
    if lost := [row for row in np.flatnonzero(found < 0) if "/" in file_names[row]]:
        # A name with a folder of its own may lead out of that pool.
        paths = [file_names[row].removeprefix("./") for row in lost]
        bare = [posixpath.basename(urllib.parse.unquote(path)) for path in paths]
        counts, taken = collections.Counter(bare), set(found.tolist())
        by_path, by_name = find(paths, every).tolist(), find(bare, allowed).tolist()
        for row, path, name, exact, only in zip(lost, paths, bare, by_path, by_name, strict=True):
            if exact >= 0 and f"/{request.files.names[exact]}".endswith(f"/{path}"):
                found[row] = exact
            elif only >= 0 and _FOREIGN_PATH.match(path) and counts[name] == 1:
                is_free = only not in taken
                if is_free and may_share_a_split(path, request.files.names[only]):
                    found[row] = only
    if (
        allowed != every
        and (found == -1).all()
        and len(theirs := [m for m in find(file_names, every) if m >= 0])
    ):
        name = request.files.names[theirs[0]]
        raise SourceError(
            f"{document.location} is for the split {split!r}, but its images are found only in "
            f"another, as {name!r} is. If it means those, pass their folder as the source and "
            "this file as annotations=."
        )
    return found
