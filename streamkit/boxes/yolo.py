"""YOLO: a text file for each image, and a ``data.yaml`` or Darknet's ``obj.data`` for them all."""

import collections
import posixpath
import re
from collections.abc import Iterator

import numpy as np

from streamkit.boxes import places
from streamkit.boxes.places import Document, Request
from streamkit.boxes.table import Box, Collector
from streamkit.errors import LabelError, SourceError
from streamkit.sources.index.saved import Arrays
from streamkit.tables.catalog import MOST_CLASSES
from streamkit.tables.ids import Matcher
from streamkit.tables.targets import one_spelling
from streamkit.util import progress
from streamkit.util.names import Names
from streamkit.util.split_names import SPLITS, split_in
from streamkit.util.structured import Parsed, parse_yaml
from streamkit.util.text import examples

# How far a box may reach beyond 0 and 1, as in Ultralytics. A turned box's corners go further.
_SLACK, _SLACK_OF_POINTS = 0.01, 0.5
_NOT_LABELS = re.compile(
    r"(^|/)(readme|licen[sc]e|requirements|notes|classes|labels|labelmap)\b[^/]*$", re.I
)
_NAME_LISTS = (".names", "classes.txt", "_darknet.labels", "labels.txt")
_ROW = re.compile(r"\s*[\d.]+(?:[ \t]+[-\d.e]+){4}")
_CLASSES_SETTING = re.compile(r"\W*(names|nc)\W*[:=]")


def label_files(request: Request) -> list[Document]:
    stems = set(map(places.stem_of, request.files.names.take(request.images)))
    return [
        one
        for one in request.documents(".txt")
        if (stem := places.stem_of(one.name)) in stems
        or not (_NOT_LABELS.search(one.name) or split_in(stem) or "ImageSets/" in one.name)
    ]


def has_labels(request: Request) -> bool:
    """Whether some text file starts like a row of boxes."""
    some = (one for one in label_files(request)[:100] if one.size < 1 << 20)
    return any(_ROW.match(places.text_of(one.read())) for one in some)


def settings_in(request: Request) -> Document | None:
    found = [
        one
        for one in request.documents(".yaml", ".yml", ".data")
        if any(map(_CLASSES_SETTING.match, one.lines()))
    ]
    usual = [one for one in found if places.stem_of(one.name) == "data"]
    if len(found) > 1 and len(usual) != 1:
        names = examples([one.name for one in found])
        raise SourceError(f"{request.files.location} has {names}. Pass one as annotations=.")
    return next(iter(usual or found), None)


def read(document: Document | None, request: Request) -> Arrays:
    settings = _settings(document) if document else {}
    documents, collector = label_files(request), Collector(request.masks)
    names = _class_names(settings, document, request, collector.warnings)
    every = request.files.names.take(request.images)
    owners = places.pair_up(list(every), [one.name for one in documents])
    places.check_pairs(owners, documents, request, collector.warnings)
    owner_of = dict(zip(request.images.tolist(), owners, strict=True))
    members = _images_of_the_split(settings, document, request, collector).tolist()
    if all(owner_of[member] is None for member in members):
        collector.warnings.append("no image of this split has a text file, so none has objects.")
    with progress.bar("Reading annotations", len(members), "files") as bar:
        for row, member in enumerate(members):
            try:
                if (owner := owner_of[member]) is not None:
                    for label, box, outline in _objects(
                        documents[owner], names, "kpt_shape" in settings
                    ):
                        collector.add_object(row, label, box, outline)
                collector.add_image(row, member, request.files.names[member], member)
            except LabelError as error:
                collector.faults.append(str(error))
            bar.update()
    return collector.finish("YOLO", names, is_relative=True)


def _objects(
    document: Document, names: dict[int, str] | None, is_pose: bool
) -> Iterator[tuple[int, Box, list[float]]]:
    seen: set[tuple[float, ...]] = {()}
    for number, line in enumerate(document.lines(), 1):
        try:
            row = tuple(map(float, line.split()))
            if row not in seen:
                seen.add(row)
                yield _label(row[0], names), *_box_and_outline(row[1:5] if is_pose else row[1:])
        except ValueError as error:
            raise LabelError(
                f"Line {number} of {document.location}, {line[:60]!r}: {error}"
            ) from None


def _label(number: float, names: dict[int, str] | None) -> int:
    if not (number.is_integer() and 0 <= number < MOST_CLASSES):
        raise ValueError("it does not start with a class number")
    if names is not None and number not in names:
        raise ValueError(f"class {number:g} is not among the {len(names)} that are named")
    return int(number)


def _box_and_outline(numbers: tuple[float, ...]) -> tuple[Box, list[float]]:
    is_box = len(numbers) in (4, 5)  # a fifth is a confidence, or a track's id
    if not is_box and (len(numbers) < 6 or len(numbers) % 2):
        raise ValueError("it is neither a box nor a polygon; a pose needs kpt_shape in data.yaml")
    numbers, slack = (numbers[:4], _SLACK) if is_box else (numbers, _SLACK_OF_POINTS)
    if not all(-slack <= number <= 1 + slack for number in numbers):
        raise ValueError("its numbers must be fractions of the image's size, from 0 to 1")
    if is_box:
        x, y, width, height = numbers
        return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), []
    xs, ys = numbers[::2], numbers[1::2]
    return (min(xs), min(ys), max(xs), max(ys)), list(numbers)


def _settings(document: Document) -> Parsed:
    if document.name.lower().endswith(".data"):
        pairs = (line.partition("=") for line in document.lines())
        return {key.strip(): value.strip() for key, _, value in pairs}
    if not isinstance(settings := parse_yaml(document.read(), document.location), dict):
        raise LabelError(f"{document.location} is not a YOLO data.yaml. Give it names and splits.")
    return settings


def _class_names(
    settings: Parsed, document: Document | None, request: Request, warnings: list[str]
) -> dict[int, str] | None:
    names, where = settings.get("names"), document.location if document else ""
    if not isinstance(names, list | dict):
        as_text, names = names, _listed_names(request, warnings)
        if names is None and isinstance(as_text, str) and "," in as_text:
            raise LabelError(f"In {where}, names must be a list. Write names: [{as_text}]")
    if names is None:
        return None
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(re.fullmatch("[0-9]{1,5}", str(at)) and isinstance(name, str) for at, name in pairs):
        raise LabelError(
            f"In {where}, names must be a list, or give a name for each number. Correct it."
        )
    if (stated := str(settings.get("nc"))).isdecimal() and int(stated) != len(pairs):
        warnings.append(
            f"{where} has nc: {stated}, but {len(pairs)} classes are named. If one is left out, "
            "the later ones have the wrong names."
        )
    return {int(at): one_spelling(name) for at, name in pairs}


def _listed_names(request: Request, warnings: list[str]) -> list[str] | None:
    """From a file such as ``classes.txt``, with a class on each line."""
    lists = request.documents(*_NAME_LISTS)
    found = {"\n".join(one.lines()).rstrip() for one in lists}
    if len(found) > 1:
        where = examples([one.location for one in lists])
        raise LabelError(f"{where} name other classes. Keep one.")
    if not found:
        return None
    names = found.pop().splitlines()
    if "" in names:
        warnings.append(
            f"line {names.index('') + 1} of {lists[0].name} is blank, and counts as a class. "
            "If it is none, delete it: the later classes have the wrong names."
        )
    if spoilt := [name for name in names if "\N{REPLACEMENT CHARACTER}" in name]:
        warnings.append(f"{lists[0].name} gives {examples(spoilt, 3)}. Save it as UTF-8.")
    return names


def _images_of_the_split(
    settings: Parsed, document: Document | None, request: Request, collector: Collector
) -> np.ndarray:
    """By what the settings list. Paths in them are often wrong, and then the folders decide."""
    entries = {
        key: value
        for key, value in settings.items()
        if key in SPLITS and value not in ("", "null", "~")
    }
    entries = entries or _lists_of_splits(request)
    keys = list(entries)
    if request.split is not None:
        keys = [request.split] if request.split in keys else places.named_for(request.split, keys)
    if len(keys) > 1:
        raise places.several_splits(request.files, keys)
    paths = entries[keys[0]] if keys else []
    root = document.folder if document and request.notes is request.files else ""
    base = settings["path"] if isinstance(settings.get("path"), str) else ""
    found = {}
    for path in paths if isinstance(paths, list) else [paths]:
        if isinstance(path, str):
            within = _listed(posixpath.join(base, path), root, request, collector)
            if base and not len(within):
                within = _listed(path, root, request, collector)
            found[path] = within
    if any(map(len, found.values())):
        if empty := [path for path, images in found.items() if not len(images)]:
            collector.warnings.append(f"the split lists {examples(empty)}, which has no images.")
        return np.unique(np.concatenate(list(found.values())))
    return request.images_of_the_split(others=entries)


def _lists_of_splits(request: Request) -> dict[str, str]:
    """Such as ``train.txt``, by their stems. Those that share one go by their folders as well."""
    others = {one.name for one in request.documents(".txt") if "ImageSets/" not in one.name}
    others -= {one.name for one in label_files(request)}
    stems = {name: stem for name in sorted(others) if split_in(stem := places.stem_of(name))}
    counts = collections.Counter(stems.values())
    return {
        stem if counts[stem] == 1 else posixpath.splitext(name)[0]: name
        for name, stem in stems.items()
    }


def _listed(path: str, root: str, request: Request, collector: Collector) -> np.ndarray:
    """The images in a folder or a list, whose path may start with folders of another machine."""
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]
    last = max((at for at, part in enumerate(parts) if split_in(part)), default=len(parts) - 1)
    names = request.files.names.take(request.images)
    for start in range(last + 1):
        name = posixpath.join(root, *parts[start:])
        if (at := request.notes.find(name)) >= 0:
            listing = Document.within(request.notes, at)
            lines = Names.of([line for line in listing.lines() if line])
            found = Matcher(names, None).find(lines)
            collector.faults += [
                f"{listing.location}: {line!r} names no one image" for line in lines.take(found < 0)
            ]
            return np.asarray(request.images[found[found >= 0]])
        if any(inside := [one.startswith(f"{name}/") for one in names]):
            return np.asarray(request.images[inside])
    return request.images[:0]
