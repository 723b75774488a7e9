"""Telling which annotations a source has, and reading them once."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import numpy as np

from streamkit.errors import SourceError, StreamkitError
from streamkit.records.boxes import coco, places, table, voc, yolo
from streamkit.records.boxes.places import Document, NoSuchSplit, Request
from streamkit.records.columns.opening import Files
from streamkit.sources import locate, saved, surroundings
from streamkit.sources.fileset import FileSet
from streamkit.sources.merged import parts_of
from streamkit.sources.storage import digest
from streamkit.util.file_names import SPLITS, split_along
from streamkit.util.text import examples

_PART_OF_AN_EXPORT = re.compile(
    rf"images|labels|obj_\w*data|({'|'.join(SPLITS)})\d*", re.IGNORECASE
)
_IN_A_SPLITS_PATH = rb"""(?m)^\s*(-|(path|train|val|valid|test)\s*[:=]).*?(?<![\w.-])%b(?![\w.-])"""
_ENDINGS = yolo.SETTINGS + yolo.NAME_LISTS
_LARGEST = 1 << 20

FORMATS = ("auto", "coco", "yolo", "voc")
_ONE_FILE = (".json", ".yaml", ".yml", ".data")


def annotations_of(
    source: Files,
    find_images: Callable[[FileSet], np.ndarray],
    annotations: str | os.PathLike[str],
    masks: bool,
    encoding: str | None,
) -> tuple[saved.Arrays, str]:
    """The annotations as arrays, and text that changes whenever they could."""
    files, split, given = source.files, source.split or source.fetched_for, os.fsdecode(annotations)
    kind, notes, document, version = given.lower(), files, None, ""
    if kind.endswith(_ONE_FILE):
        kind = "coco" if kind.endswith(".json") else "yolo"
        document, version = _document(files, given)
    elif kind not in FORMATS:
        kind, notes = "auto", _folder(files, given)

    above = [] if kind in ("coco", "voc") else _settings_above(files)
    if not above and notes is not files:
        above = _settings_above(notes)
    is_alone = source.repository or kind == "yolo"
    others, their_versions = ([], []) if is_alone else _of_other_splits(document, notes)

    def build() -> saved.Arrays:
        request = Request(files, find_images(files), notes, split, masks, encoding, above, others)
        chosen = document
        if source.beside and given.lower() in FORMATS:
            request, chosen = _with_those_beside(request, source.beside)
        try:
            return _read(kind, chosen, request)
        except NoSuchSplit:
            if source.split is not None:
                raise
            # The files are already those of the split, and the annotations need not name it.
            return _read(kind, chosen, request._replace(split=None))

    address = digest("boxes", os.path.abspath(files.location), given, split, masks, encoding)
    versions = [one.identity for one in (files, notes, source.beside) if one]
    around = [one.read() for one in above], their_versions
    identity = digest(table.VERSION, address, versions, version, source.split, around)
    return saved.arrays_or_build(address, identity, build), identity


def possible_numberings(
    source: Files,
    find_images: Callable[[FileSet], np.ndarray],
    annotations: str | os.PathLike[str],
    encoding: str | None,
) -> Iterator[tuple[dict[int, str], str]]:
    """The names by label in each split beside this one that has an unlike name, and its place."""
    files, given = source.files, os.fsdecode(annotations)
    if given.lower().endswith(".json"):
        for path, *_ in surroundings.possibly_with([_document(files, given)[0].location]):
            with contextlib.suppress(StreamkitError):
                yield coco.numbering([coco.classes_in(_document(files, path)[0], encoding)]), path
        return
    kind = given if given.lower() in FORMATS else "auto"
    for paths in surroundings.possible_splits(files):
        with contextlib.suppress(StreamkitError):  # it has no annotations
            other = Files(surroundings.all_files_at(files, paths), None)
            arrays, _ = annotations_of(other, find_images, kind, False, encoding)
            stated = table.AnnotationInfo.of(arrays).names or {}
            yield {int(label): name for label, name in stated.items()}, other.files.location


def lacks_training_ids(source: Files, annotations: str | os.PathLike[str]) -> bool:
    """Whether a split's COCO file comes from a server without that of the training split."""
    files, given = source.files, os.fsdecode(annotations)
    if source.repository:
        fetched = (name for name in (source.beside or files).names if name.endswith(".json"))
        is_far = source.lacks_training and {None, "train"}.isdisjoint(map(split_along, fetched))
    elif given.lower() in FORMATS or files.find(given) >= 0:
        is_far = source.lacks_training
    elif given.lower().endswith(".json"):
        location = _document(files, given)[0].location
        files, is_far = locate.place_of(location), surroundings.is_cut_off_from_training(location)
    else:
        files = _folder(files, given)
        is_far = Files(files, source.split).lacks_training
    return is_far and not surroundings.training_paths(files)


def _of_other_splits(document: Document | None, notes: FileSet) -> tuple[list[Document], list[str]]:
    """The annotation files of the splits that lie beside these, and their versions."""
    if document:
        own = locate.place_of(document.location)
        paths = [path for path in surroundings.other_splits(own) if path.lower().endswith(".json")]
        held = [surroundings.file_at(own, path) for path in paths]
        return [Document.within(*one) for one in held], [holder.identity for holder, _ in held]
    if not any(name.lower().endswith((".json", ".xml")) for name in notes.names):
        return [], []
    sources = [surroundings.files_at(notes, path) for path in surroundings.other_splits(notes)]
    documents = [one for source in sources for one in places.documents_in(source, ".json", ".xml")]
    return documents, [source.identity for source in sources]


def _with_those_beside(request: Request, beside: FileSet) -> tuple[Request, Document | None]:
    """An archive's annotations may lie outside it, or only the ``data.yaml`` that names them."""
    inside, outer = formats_in(request), request._replace(notes=beside)
    if not inside:
        return outer, None
    lacks_names = inside == ["yolo"] and not yolo.settings_in(request)
    return request, yolo.settings_in(outer) if lacks_names else None


def formats_in(request: Request) -> list[str]:
    found = {
        "coco": coco.files_among(request.documents(".json")),
        "voc": voc.has_files(request),
        "yolo": yolo.settings_among(request.documents(*yolo.SETTINGS)) or yolo.has_labels(request),
    }
    return [kind for kind, documents in found.items() if documents]


def _read(kind: str, document: Document | None, request: Request) -> saved.Arrays:
    where = request.notes.location
    if kind == "auto":
        if len(kinds := formats_in(request)) > 1:
            raise SourceError(
                f"{where} has annotations as {examples(kinds)}. Pass one as annotations=."
            )
        kind = next(iter(kinds), kind)
    if kind == "coco" and document:
        coco.check_split(document, request.split)
        return coco.read(document, request)
    if kind == "coco" and (documents := coco.files_among(request.documents(".json"))):
        return coco.read_one_of(documents, request)
    if kind == "voc":
        return voc.read(request.without_by_products())
    if kind == "yolo":
        return yolo.read(document or yolo.settings_in(request), request.without_by_products())
    raise SourceError(
        f"{where} has no {'COCO' if kind == 'coco' else 'COCO, YOLO or Pascal VOC'} annotations. "
        "Pass annotations= the path of a JSON or YAML file, or of a folder of XML or text files."
    )


def _document(files: FileSet, path: str) -> tuple[Document, str]:
    """The file at `path` and its version: in the source, or from here, or above the source."""
    inside = path.removeprefix(f"{files.location.rstrip('/')}/")
    if (at := files.find(inside)) >= 0:
        return Document.within(files, at), ""
    try:
        (storage, *others) = locate.open_loose(path)
    except SourceError:
        if (near := locate.nearby(files, path)) is None:
            raise
        (storage, *others) = locate.open_loose(near[1])
    if others:
        raise SourceError(f"{path} matches several files. Pass annotations= one of them.")
    return Document.elsewhere(storage), storage.identity()


def _folder(files: FileSet, path: str) -> FileSet:
    with contextlib.suppress(SourceError):
        return files.under(path.removeprefix(f"{files.location.rstrip('/')}/"))
    return locate.open_files(path)


def _settings_above(files: FileSet) -> list[Document]:
    """YOLO's settings and class lists in the nearest folder above that the source is a part of."""
    found = {one.location: one for part in parts_of(files) for one in _settings_above_part(part)}
    return list(found.values())


def _settings_above_part(files: FileSet) -> list[Document]:
    way_down: list[str] = []
    for child, above in surroundings.way_up(files):
        if way_down or not _PART_OF_AN_EXPORT.fullmatch(places.stem_of(child)):
            way_down.insert(0, child)
        names = [name for name in surroundings.entries(files, above) if name.endswith(_ENDINGS)]
        held = (surroundings.file_at(files, f"{above}/{name}") for name in names)
        documents = [Document.within(holder, at) for holder, at in held if at >= 0]
        small = [one for one in documents if one.size < _LARGEST]
        found = list(filter(yolo.is_settings, small))
        if way_down:  # they may be another dataset's, unless a split's path leads this way
            path = rb"[/\\]".join(re.escape(os.fsencode(part)) for part in way_down)
            found = [one for one in found if one.has(_IN_A_SPLITS_PATH % path)]
        else:
            found += [one for one in small if one.name.endswith(yolo.NAME_LISTS)]
        if found:
            return found
    return []
