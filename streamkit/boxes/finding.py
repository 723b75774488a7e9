"""Telling which annotations a source has, and reading them once."""

import contextlib
import os
from collections.abc import Callable

import numpy as np

from streamkit.boxes import coco, table, voc, yolo
from streamkit.boxes.places import Document, Request
from streamkit.errors import SourceError
from streamkit.sources import locate, nested
from streamkit.sources.fileset import FileSet
from streamkit.sources.index import saved
from streamkit.sources.storage import digest
from streamkit.util.text import examples

FORMATS = ("auto", "coco", "yolo", "voc")
_ONE_FILE = (".json", ".yaml", ".yml", ".data")


def annotations_of(
    files: FileSet,
    find_images: Callable[[FileSet], np.ndarray],
    annotations: str | os.PathLike[str],
    split: str | None,
    masks: bool,
) -> tuple[saved.Arrays, str]:
    """The arrays, and text that changes whenever they could."""
    given = os.fsdecode(annotations)
    kind, notes, document, version = given.lower(), files, None, ""
    if kind.endswith(_ONE_FILE):
        kind = "coco" if kind.endswith(".json") else "yolo"
        document, version = _document(files, given)
    elif kind not in FORMATS:
        kind, notes = "auto", _folder(files, given)

    def build() -> saved.Arrays:
        return _read(kind, document, Request(files, find_images(files), notes, split, masks))

    address = digest("boxes", os.path.abspath(files.location), given, split, masks)
    identity = digest(table.VERSION, address, files.identity, notes.identity, version)
    return saved.arrays_or_build(address, identity, build), identity


def formats_in(request: Request) -> list[str]:
    found = {
        "coco": coco.files_in(request),
        "voc": voc.has_files(request),
        "yolo": yolo.settings_in(request) or yolo.has_labels(request),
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
        return coco.read(document, request)
    if kind == "coco" and (documents := coco.files_in(request)):
        return coco.read(coco.chosen_among(documents, request), request)
    if kind == "voc":
        return voc.read(request.documents(".xml"), request)
    if kind == "yolo":
        return yolo.read(document or yolo.settings_in(request), request)
    raise SourceError(
        f"{where} has no {'COCO' if kind == 'coco' else 'COCO, YOLO or Pascal VOC'} annotations. "
        "Pass annotations= the path of a JSON or YAML file, or of a folder of XML or text files."
    )


def _document(files: FileSet, path: str) -> tuple[Document, str]:
    """In the source, or else from here, or else above the source. With its version."""
    inside = path.removeprefix(f"{files.location.rstrip('/')}/")
    if (at := files.find(inside)) >= 0:
        return Document.within(files, at), ""
    try:
        (storage, *others) = locate.open_loose(path)
    except SourceError:
        if (near := nested.nearby(files, path)) is None:
            raise
        (storage, *others) = locate.open_loose(near[1])
    if others:
        raise SourceError(f"{path} matches several files. Pass annotations= one of them.")
    return Document.elsewhere(storage), storage.identity()


def _folder(files: FileSet, path: str) -> FileSet:
    with contextlib.suppress(SourceError):
        return files.under(path)
    return locate.open_files(path)
