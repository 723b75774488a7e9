"""An image and its objects for each sample."""

import os
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.decode import image
from streamkit.decode.decoders import DECODERS
from streamkit.decode.opening import blaming
from streamkit.decode.roles import Role
from streamkit.errors import LabelError, SampleError, SourceError
from streamkit.memory.budget.making import expect
from streamkit.records.boxes.finding import annotations_of, lacks_training_ids, possible_numberings
from streamkit.records.boxes.table import AnnotationInfo, are_outside, masks_of
from streamkit.records.columns.opening import Files
from streamkit.records.labels.catalog import (
    MOST_CLASSES,
    Catalog,
    Classes,
    class_list,
    integer_labels,
    number_classes,
    require_the_same_numbers,
)
from streamkit.records.labels.targets import one_spelling
from streamkit.records.layout import find_images
from streamkit.records.records import Records
from streamkit.records.stored import InFiles
from streamkit.sources.storage import digest
from streamkit.util.optional import require_package
from streamkit.util.text import examples

_EXTRAS = {"iscrowd": np.int64, "area": np.float32, "difficult": np.int64}
_BACKGROUND = ("background", "bg")
# Past this, images get no table of the classes that they hold.
_MOST_CELLS = 50_000_000


def as_lists(samples: list[Any]) -> object:
    """A list of images and a list of targets, as torchvision's detectors take them."""
    return tuple(map(list, zip(*samples, strict=True)))


def _in_label_order(names: dict[int, str]) -> list[str]:
    """The names as a list, in which a label that has none is called by its number."""
    if not names or min(names) < 0 or max(names) >= MOST_CLASSES:
        return []
    return [names.get(label, str(label)) for label in range(max(names) + 1)]


class DetectionRecords(Records[bytes]):
    """Each sample is an image and a dict of its objects. `drop` leaves out faulty annotations."""

    roles = {0: Role.IMAGE, "boxes": Role.BOXES, "labels": Role.PLAIN}
    collate = staticmethod(as_lists)

    def __init__(
        self,
        source: Files,
        annotations: str | os.PathLike[str],
        *,
        classes: Classes | None,
        masks: bool,
        exif: bool | None,
        drop: bool,
        encoding: str | None = None,
    ) -> None:
        if masks:
            require_package("pycocotools.mask")
        files = source.files
        self.name = files.location
        self._files, self._exif = files, exif
        self._arrays, self._version = annotations_of(
            source, find_images, annotations, masks, encoding
        )
        self._info = AnnotationInfo.of(self._arrays)
        self._report(drop)
        members = self._arrays["members"]
        self.stored = {"image": InFiles(files, members)}
        self.decoders = {"image": DECODERS["image"]}
        self._labels, names = self._numbered(class_list(classes))
        if classes is None and self._info.format != "YOLO":
            self._require_shared_numbers(names, source, annotations, encoding)
        keys = files.names.take(members)
        self.catalog = Catalog(keys, self._classes_held(len(names)), names)

    def read(self, row: int) -> bytes:
        return self._files.read_at(self._arrays["members"].item(row))

    def decode(self, row: int, raw: bytes, spare: object) -> object:
        from torchvision import tv_tensors

        arrays, picture = self._arrays, self._as_annotated(row, raw)
        objects = slice(*arrays["bounds"][row : row + 2])
        size, scale = picture.size[::-1], picture.size if self._info.is_relative else (1, 1)
        boxes = torch.from_numpy(arrays["boxes"][objects] * np.array(scale * 2, np.float32))
        if (
            not arrays["sizes"][row].all()
            and are_outside(boxes.numpy(), np.array(picture.size)).any()
        ):
            raise SampleError(
                f"{self.describe(row)} is {picture.width} by {picture.height} pixels, and a box "
                'lies outside it. Use the image that was annotated, or pass on_error="skip".'
            )
        ids = self._info.text_ids
        target = {
            "image_id": arrays["ids"].item(row) if ids is None else ids[row],
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
            "labels": torch.from_numpy(self._labels[objects].copy()),
        }
        for name in filter(arrays.__contains__, _EXTRAS):
            target[name] = torch.from_numpy(arrays[name][objects].astype(_EXTRAS[name]))
        if "outlines" in arrays:
            expect(len(boxes) * picture.width * picture.height, self.describe(row))
            with blaming(f"An annotation of {self.describe(row)}", "a mask"):
                masks = masks_of(arrays, objects, (picture.height, picture.width), scale)
            target["masks"] = tv_tensors.Mask(torch.from_numpy(masks))
        return picture, target

    def identity(self) -> str:
        return f"boxes {digest(image.VERSION, self._version, self._exif, self.catalog.classes)}"

    def explain(self) -> str:
        return f"decoding, with boxes from {self._info.format}"

    def describe(self, row: int) -> str:
        return self._files.describe(self._arrays["members"].item(row))

    def _report(self, drop: bool) -> None:
        faults, count = self._info.faults, len(self._arrays["members"])
        lacks_outlines = "outlines" in self._arrays and not len(self._arrays["part_kinds"])
        if lacks_outlines and any("no outline" in fault for fault in faults):
            raise LabelError(f"{self.name} has boxes but no outlines. Leave out masks=True.")
        if faults:
            share = f"{len(faults):,} images or annotations cannot be used, and {count:,} can"
            report = f"{share}. {'. '.join(faults[:3])}."
            if not (drop and count):
                way_out = ", or pass drop_unmatched=True to leave them out" if count else ""
                raise LabelError(f"{report} Correct that{way_out}.")
            warnings.warn(f"{report} They are left out.", stacklevel=4)
        if not count:
            raise SourceError(f"The annotations of {self.name} list no images. Check the split.")
        for warning in self._info.warnings:
            warnings.warn(f"{self.name}: {warning}", stacklevel=4)

    def _require_shared_numbers(
        self, own: list[str], source: Files, given: str | os.PathLike[str], encoding: str | None
    ) -> None:
        """Raise where another split may give one of these classes another number."""
        is_coco = self._info.format == "COCO"
        if lacks_training_ids(source, given) if is_coco else source.lacks_training:
            raise LabelError(
                f"{self.name} holds one split alone, whose classes, {examples(own)}, may have "
                "other numbers in the training split. Pass classes=train.classes."
            )
        others = (
            () if source.repository else possible_numberings(source, find_images, given, encoding)
        )
        for names, there in others:
            require_the_same_numbers(own, self.name, _in_label_order(names), there)

    def _numbered(self, given: list[str] | None) -> tuple[np.ndarray, list[str]]:
        """Each object's label, and the names in label order."""
        labels, names = self._arrays["labels"], self._info.names
        used, positions = np.unique(labels, return_inverse=True)
        if names is None:
            if not len(used):
                return labels, given or []
            if given is None or not {*map(str, used)} <= set(given):
                self._refuse_objects_as_background(given, used)
                return integer_labels(labels, given, self.name)
            names = {str(label): str(label) for label in used}
        if given is not None:
            found = [names[str(label)] for label in used]
            renumbered, _ = number_classes(found, list(map(one_spelling, given)), self.name)
            return renumbered[positions], given
        return labels, _in_label_order({int(label): name for label, name in names.items()})

    def _refuse_objects_as_background(self, given: list[str] | None, used: np.ndarray) -> None:
        """Without names, ``classes=`` only says what each number is called, and shifts none."""
        counts_from_zero = self._info.format == "YOLO" or 0 in used
        if given and given[0].strip("_").lower() in _BACKGROUND and counts_from_zero:
            raise LabelError(
                f"The classes in {self.name} have numbers but no names, so class 0 would become "
                f"{given[0]!r}. Give the folder that holds their data.yaml, or add a classes.txt "
                f"with a name on each line, or write classes=[{given[0]!r}, '0', '1', ...]."
            )

    def _classes_held(self, classes: int) -> np.ndarray:
        counts = np.diff(self._arrays["bounds"])
        if not 0 < len(counts) * classes <= _MOST_CELLS:
            return np.full(len(counts), -1)
        held = np.zeros((len(counts), classes), np.uint8)
        held[np.repeat(np.arange(len(counts)), counts), self._labels] = 1
        return held

    def _as_annotated(self, row: int, data: bytes) -> Image.Image:
        """Upright or as it is stored, whichever has the size that the annotation states."""
        name, stated = self.describe(row), tuple(self._arrays["sizes"][row].tolist())
        stored, turn = image.decode_as_stored(data, name)
        both = [stored] if turn is None else [stored.transpose(turn), stored]
        fitting = [one for one in both if not all(stated) or one.size == stated]
        if not fitting:
            raise SampleError(
                f"{name} is {stored.width} by {stored.height} pixels, but its annotation says "
                f"{stated[0]} by {stated[1]}, so its boxes would be misplaced. Use the image that "
                'was annotated, or pass on_error="skip".'
            )
        if len(fitting) > 1 and self._exif is None and not self._info.is_relative:
            raise LabelError(
                f"{name} has an EXIF rotation, and no stated size shows whether its boxes follow "
                "it. Pass exif=True if they were drawn on the upright picture, or exif=False if on "
                "the stored pixels, and check with show()."
            )
        return fitting[-1 if self._exif is False else 0]
