"""COCO: one JSON file for all the images of a split."""

import posixpath
import re

import numpy as np

from streamkit.boxes import places
from streamkit.boxes.places import Document, Request
from streamkit.boxes.table import Collector, numbered
from streamkit.errors import LabelError, SourceError
from streamkit.sources.index.saved import Arrays
from streamkit.tables.ids import AMBIGUOUS, Matcher
from streamkit.tables.targets import one_spelling
from streamkit.util.names import Names
from streamkit.util.split_names import split_in
from streamkit.util.structured import Parsed, parse_json
from streamkit.util.text import examples

_OTHER_TASKS = re.compile(
    r"(^|/)(captions|person_keypoints|panoptic|stuff|labels|image_info)_[^/]*$"
)
# A larger JSON file among images is taken for COCO unread, and more files than this for none.
_SURELY, _MOST_FILES = 16 << 20, 200
_FAULTS = TypeError, ValueError, KeyError, OverflowError, AttributeError


def files_in(request: Request) -> list[Document]:
    documents = request.documents(".json")
    if len(documents) > _MOST_FILES:
        documents = [
            one for one in documents if re.search("coco|instances|annot", places.stem_of(one.name))
        ]
    return [one for one in documents[:_MOST_FILES] if _looks_right(one)]


def _looks_right(document: Document) -> bool:
    if document.size > _SURELY or re.search(r"\.coco\.json$|instances_[^/]*$", document.name):
        return True
    data = document.read().replace(b"\0", b"")
    return b'"images"' in data and (b'"file_name"' in data or b'"annotations"' in data)


def chosen_among(documents: list[Document], request: Request) -> Document:
    def label(document: Document) -> str:
        return document.name.removesuffix(".json")

    def for_boxes(some: list[Document]) -> list[Document]:
        return [one for one in some if not _OTHER_TASKS.search(one.name)] or some

    names = (places.split_of(label(one)) or label(one) for one in for_boxes(documents))
    splits = sorted({name.removeprefix("instances_") for name in names})
    if request.split is not None:
        documents = [one for one in documents if places.is_in_split(label(one), request.split)]
        if not documents:
            raise places.no_such_split(request.files, request.split, splits)
    if len(documents := for_boxes(documents)) > 1:
        listed = examples([one.name for one in documents], 20)
        raise SourceError(
            f"{request.files.location} has the annotations {listed}. "
            "Pass one's split as split=, or its path as annotations=."
        )
    return documents[0]


def check_split(document: Document, split: str | None) -> None:
    label = "/".join(document.name.removesuffix(".json").split("/")[-2:])
    if split is not None and places.split_of(label) and not places.is_in_split(label, split):
        raise SourceError(
            f"{document.location} is named for another split than {split!r}. Pass that split's "
            "file as annotations=, or leave out split=."
        )


def read(document: Document, request: Request) -> Arrays:
    objects = _Objects(request.masks)
    content = parse_json(document.read(), document.location, objects.take)
    try:
        return _finished(content, objects, document, request)
    except _FAULTS as error:
        raise LabelError(
            f"{document.location} is not laid out as COCO ({type(error).__name__}: {error}). "
            "It needs images with an id and a file_name, annotations and categories."
        ) from None


class _Objects:
    """Takes each annotation as it is parsed: as objects, they take five times their text."""

    def __init__(self, with_shapes: bool) -> None:
        self.collector = Collector(with_shapes, ("iscrowd", "area"))
        self.owners: dict[object, int] = {}
        self.categories: dict[int | str, int] = {}
        self.faults: dict[int, str] = {}

    def take(self, one: Parsed) -> Parsed:
        if "image_id" not in one:
            return one
        if "file_name" in one and not {"bbox", "segments_info"} & one.keys():  # an image
            return one
        if "segments_info" in one or "caption" in one:
            raise ValueError("it is a panoptic or captions file; pass the instances file")
        owner = self.owner_of(one["image_id"])
        try:
            x, y, width, height = map(float, one["bbox"])
            self.collector.add_object(
                owner,
                self.categories.setdefault(_plain(one["category_id"]), len(self.categories)),
                (x, y, width, height),
                one.get("segmentation"),
                iscrowd=int(one.get("iscrowd") or 0),
                area=float(one.get("area") or width * height),
            )
        except _FAULTS as error:
            fault = (
                f"has no {error}" if isinstance(error, KeyError) else f"is not understood ({error})"
            )
            self.faults.setdefault(owner, f"annotation {str(one.get('id'))[:40]} {fault}")
        return None

    def owner_of(self, image_id: object) -> int:
        return self.owners.setdefault(_plain(image_id), len(self.owners))


def _plain(id_: object) -> int | str:
    """Some files write one id as 7 here and as "7" there."""
    if isinstance(id_, str):
        return int(id_) if re.fullmatch(r"0|[1-9][0-9]{0,17}", id_) else id_
    if isinstance(id_, int | float) and int(id_) == id_:
        return int(id_)
    raise ValueError(f"{str(id_)[:40]} is no id")


def _finished(content: Parsed, objects: _Objects, document: Document, request: Request) -> Arrays:
    collector, where = objects.collector, document.location
    if any(one is not None for one in content.get("annotations") or ()):
        raise ValueError("an annotation has no image_id")
    images = sorted(
        content["images"], key=lambda one: (isinstance(id_ := _plain(one["id"]), str), id_)
    )
    if len(ids := {_plain(image["id"]) for image in images}) < len(images):
        raise LabelError(
            f"{where} gives two images one id, so their boxes would be mixed. Renumber them."
        )
    if strays := [id_ for id_ in objects.owners if id_ not in ids]:
        collector.warnings.append(
            f"annotations of unlisted images are left out: {examples(strays, 3)}."
        )
    file_names = [str(image["file_name"]) for image in images]
    members = _members(file_names, document, request, collector.warnings)
    for image, member in zip(images, members.tolist(), strict=True):
        owner, name = objects.owner_of(image["id"]), image["file_name"]
        fault = objects.faults.get(owner)
        if member == AMBIGUOUS:
            fault = "could be several files"
        elif member < 0:
            fault = f"is not in {request.files.location}"
        if fault:
            collector.faults.append(f"{where}: {name!r}: {fault}")
        else:
            size = int(float(image.get("width") or 0)), int(float(image.get("height") or 0))
            collector.add_image(owner, member, name, _plain(image["id"]), size)
    corners = np.frombuffer(collector.boxes, np.float32).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]  # in float32, as torchvision does
    return collector.finish("COCO", _relabelled(content, objects, where))


def _relabelled(content: Parsed, objects: _Objects, where: str) -> dict[int, str]:
    """Give the objects their categories' own ids. Returns the names by those."""
    names: dict[int | str, str] = {}
    for category in content.get("categories") or ():
        id_, name = _plain(category["id"]), one_spelling(str(category["name"]))
        if names.setdefault(id_, name) != name:
            raise LabelError(
                f"{where} gives both {names[id_]!r} and {name!r} the id {id_!r}. Renumber them."
            )
    if unknown := [id_ for id_ in objects.categories if id_ not in names]:
        if names:
            raise LabelError(
                f"{where} uses the categories {examples(unknown)}, but lacks them. Add them."
            )
        names = {id_: str(id_) for id_ in unknown}
    are_numbers = all(isinstance(id_, int) for id_ in names)
    labels = [int(id_) for id_ in names] if are_numbers else numbered(list(names.values()))
    label_of = dict(zip(names, labels, strict=True))
    objects.collector.relabel([label_of[id_] for id_ in objects.categories])
    return dict(zip(labels, names.values(), strict=True))


def _members(
    file_names: list[str], document: Document, request: Request, warnings: list[str]
) -> np.ndarray:
    """Looked for beside the file, and then in its split, or else among all the images."""
    names = request.files.names.take(request.images)
    folders = [posixpath.dirname(name) for name in names]
    label = document.name.removesuffix(".json")
    split = split_in(places.split_of(label) or request.split or "")
    splits = {one: split_in(places.split_of(one) or "") for one in set(folders)}
    pools = [
        {one for one in splits if one == document.folder},
        {one for one in splits if splits[one] == split},
        set(splits),
    ]
    found, wanted = np.full(len(file_names), -1), Names.of(file_names)
    for pool in pools:
        members = request.images[[folder in pool for folder in folders]]
        # Once some are found, one of the same name further off is another picture.
        if len(members) and (found < 0).all():
            at = Matcher(request.files.names.take(members), None).find(wanted)
            found = np.where(at < 0, at, members[np.maximum(at, 0)])
    # A name with a folder of its own may lead out of that pool.
    has_folder = np.array(["/" in name for name in file_names], bool)
    if len(lost := np.flatnonzero((found < 0) & has_folder)):
        for row, one in zip(lost, Matcher(names, None).find(wanted.take(lost)), strict=True):
            if one >= 0 and f"/{names[one]}".endswith(f"/{file_names[row].removeprefix('./')}"):
                found[row] = request.images[one]
    bare = found[(found >= 0) & ~has_folder]
    used = set(map(posixpath.dirname, request.files.names.take(bare)))
    if split and (others := sorted(one for one in used if splits[one] not in (None, split))):
        warnings.append(
            f"{document.name} is for the split {split!r}, but its images were found only in "
            f"{examples(others)}. Check that they are the ones it means."
        )
    return found
