"""Pascal VOC: an XML file for each image."""

import collections
import posixpath
import re
from xml.etree.ElementTree import Element

import numpy as np

from streamkit.boxes import places
from streamkit.boxes.places import Document, Request
from streamkit.boxes.table import Collector, numbered
from streamkit.errors import LabelError, SourceError
from streamkit.sources.index.saved import Arrays
from streamkit.tables.targets import one_spelling
from streamkit.util import progress
from streamkit.util.split_names import is_split
from streamkit.util.structured import parse_xml
from streamkit.util.text import examples

_CORNERS = "xmin", "ymin", "xmax", "ymax"
_MASKS = re.compile(r"(^|/)segmentation(class|object)\w*/", re.IGNORECASE)


def has_files(request: Request) -> bool:
    some = (one for one in request.documents(".xml")[:20] if one.size < 1 << 20)
    return any(re.search(rb"<annotation[\s>]", one.read().replace(b"\0", b"")) for one in some)


def read(documents: list[Document], request: Request) -> Arrays:
    """All the files are read, so that each split numbers the classes alike."""
    if request.masks:
        raise SourceError(
            f"{request.files.location} is Pascal VOC, whose XML has no masks. Leave out masks=, or "
            "read the mask images with sk.StreamDataset."
        )
    are_photos = [not _MASKS.search(name) for name in request.files.names.take(request.images)]
    request = request._replace(images=request.images[are_photos])
    notes = _Notes(documents)
    collector = notes.collector
    chosen = set(_images_of_the_split(request, collector.warnings).tolist())
    names = list(request.files.names.take(request.images))
    owners, bare = notes.owners_of(names), []
    for member, name, owner in zip(request.images.tolist(), names, owners, strict=True):
        if member not in chosen:
            continue
        if owner is None:
            bare.append(name)
            collector.add_image(len(documents), member, name, member)
        elif owner in notes.faults:
            collector.faults.append(notes.faults[owner])
        else:
            collector.add_image(owner, member, name, member, notes.sizes[owner])
    if bare:
        collector.warnings.append(
            f"{len(bare):,} images have no XML file, and so no objects: {examples(bare, 3)}."
        )
    places.check_pairs(owners, documents, request, collector.warnings)
    labels = numbered(list(notes.classes))
    collector.relabel(labels)
    return collector.finish("Pascal VOC", dict(zip(labels, notes.classes, strict=True)))


class _Notes:
    def __init__(self, documents: list[Document]) -> None:
        self.collector = Collector(with_shapes=False, extras=("difficult",))
        self.classes: dict[str, int] = {}
        self.sizes: dict[int, tuple[int, int]] = {}
        self.faults: dict[int, str] = {}
        self._documents = documents
        self._file_names = [""] * len(documents)
        with progress.bar("Reading annotations", len(documents), "files") as bar:
            for owner, document in enumerate(documents):
                try:
                    self._add(owner, parse_xml(document.read(), document.location))
                except LabelError as error:
                    self.faults[owner] = str(error).rpartition(". ")[0]
                except (TypeError, ValueError, OverflowError) as error:
                    self.faults[owner] = f"{document.location}: {error}"
                bar.update()

    def owners_of(self, images: list[str]) -> list[int | None]:
        """By the XML file's own name, and failing that by the name that it states."""
        owners = places.pair_up(images, [one.name for one in self._documents])
        lacking = [at for at, owner in enumerate(owners) if owner is None]
        spare = sorted(set(range(len(self._documents))) - set(owners))
        stated = [posixpath.join(self._documents[at].folder, self._file_names[at]) for at in spare]
        for at, found in zip(
            lacking, places.pair_up([images[at] for at in lacking], stated), strict=True
        ):
            owners[at] = None if found is None else spare[found]
        return owners

    def _add(self, owner: int, root: Element) -> None:
        if root.tag != "annotation":
            raise ValueError(f"it holds <{root.tag[:40]}>, where Pascal VOC has <annotation>")
        self._file_names[owner] = re.split(r"[/\\]", _text(root, "filename"))[-1]
        width, height = (int(_number(root, f"size/{side}", 0)) for side in ("width", "height"))
        is_a_size = 0 < width < 2**31 and 0 < height < 2**31
        self.sizes[owner] = (width, height) if is_a_size else (0, 0)
        for one in root.findall("object"):
            if not (name := one_spelling(_text(one, "name"))):
                raise ValueError("an object has no name")
            box = [_number(one, f"bndbox/{corner}") for corner in _CORNERS]
            is_difficult = _text(one, "difficult").lower() in ("1", "1.0", "true", "yes")
            label = self.classes.setdefault(name, len(self.classes))
            self.collector.add_object(owner, label, box, difficult=is_difficult)


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: Element, path: str, default: float | None = None) -> float:
    text = _text(element, path)
    try:
        return float(text) if text or default is None else default
    except ValueError:
        raise ValueError(f"{path} is {text[:40]!r}, where a number is needed") from None


def _images_of_the_split(request: Request, warnings: list[str]) -> np.ndarray:
    """By the lists in ``ImageSets/Main``, where those with a second column are of one class."""
    lists = collections.defaultdict(list)
    for document in request.documents(".txt"):
        if posixpath.basename(document.folder) in ("Main", "ImageSets"):
            lines = list(filter(None, document.lines()))
            if not (lines and all(re.search(r"\s-?[01]$", line) for line in lines)):
                lists[places.stem_of(document.name)].append((document, lines))
    split = request.split
    found = [name for name in lists if name == split] or [
        name for name in lists if split and is_split(name, split)
    ]
    if len(found) != 1:
        return request.images_of_the_split(others=lists)
    names, wanted = request.files.names.take(request.images), np.zeros(len(request.images), bool)
    for document, lines in lists[found[0]]:
        root = document.name.rpartition("ImageSets/")[0] if request.notes is request.files else ""
        ids = {posixpath.basename(line) for line in lines}
        wanted |= [
            name.startswith(root)
            and not ids.isdisjoint((places.stem_of(name), posixpath.basename(name)))
            for name in names
        ]
        present = names.take(wanted)
        absent = ids.difference(map(places.stem_of, present), map(posixpath.basename, present))
        if absent:
            some = examples(sorted(absent), 3)
            warnings.append(f"{document.name} lists {len(absent):,} missing images: {some}.")
    return np.asarray(request.images[wanted])
