"""The boxes and outlines of all images in flat arrays: collecting them, and drawing masks."""

import itertools
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit.sources.saved import Arrays
from streamkit.util.optional import require_package
from streamkit.util.text import examples

# An outline has parts, each of which is some bytes of one of these kinds.
_POLYGON, _RUNS, _PACKED_RUNS = range(3)
# pycocotools walks along every edge, however long.
_FURTHEST = 1e6

# Raise this whenever the same files would give other arrays.
VERSION = 6
_EXTRAS = {"iscrowd": "B", "area": "f", "difficult": "B"}
# A box that ends before this, a centre plus a whole side, may be in fractions of the image.
_LARGEST_FRACTION = 1.5

Box = Sequence[float]


@dataclass(frozen=True)
class AnnotationInfo:
    """What annotation files say, apart from the arrays.

    Attributes:
        names: Each label's name. None where the files give only numbers.
        text_ids: The images' ids, unless they are integers.
        is_relative: Whether coordinates are fractions of the image's size.
        faults: Why some images or annotations are left out.
    """

    format: str
    names: Mapping[str, str] | None
    text_ids: list[str] | None
    is_relative: bool
    faults: list[str]
    warnings: list[str]

    @classmethod
    def of(cls, arrays: Arrays) -> "AnnotationInfo":
        return cls(**json.loads(arrays["facts"].tobytes()))


class Collector:
    """Takes objects in any order. Each has an `owner`: a number that its images have too."""

    def __init__(self, with_shapes: bool, extras: Sequence[str] = ()) -> None:
        self.owners, self.labels = array("q"), array("q")
        self.boxes = array("f")
        self.extras: dict[str, array[Any]] = {name: array(_EXTRAS[name]) for name in extras}
        self.shapes = _OutlineCollector() if with_shapes else None
        self.faults: list[str] = []
        self._images: list[tuple[int, int, int, int]] = []
        self._ids: list[int | str] = []
        self._names: list[str] = []

    def add_object(
        self, owner: int, label: int, box: Box, shape: object = None, **extras: float
    ) -> None:
        """Raises ValueError or TypeError, and adds nothing, if it is not made of numbers."""
        corners = array("f", box)
        if len(corners) != 4 or not all(map(math.isfinite, corners)):
            raise ValueError("a box must be four finite numbers")
        others = [array(_EXTRAS[name], [extras[name]]) for name in self.extras]
        if self.shapes is not None:
            self.shapes.add(shape)
        for column, value in zip(self.extras.values(), others, strict=True):
            column.extend(value)
        self.boxes.extend(corners)
        self.owners.append(owner)
        self.labels.append(label)

    def add_image(
        self,
        owner: int,
        member: int,
        name: str,
        image_id: int | str,
        size: tuple[int, int] = (0, 0),
    ) -> None:
        """In the order of the samples. `size` is the stated width and height, if there is one."""
        self._images.append((owner, member, *size))
        self._ids.append(image_id)
        self._names.append(name)

    def relabel(self, labels: Sequence[int]) -> None:
        """Replace each label so far, which is a position in `labels`, by what stands there."""
        collected = np.frombuffer(self.labels, np.int64)
        collected[:] = np.array(labels, np.int64)[collected]

    def finish(
        self, format: str, names: Mapping[int, str] | None, is_relative: bool = False
    ) -> Arrays:
        images = np.array(self._images, np.int64).reshape(-1, 4)
        # A box that was drawn from its far corner is the same box.
        boxes = np.sort(np.array(self.boxes).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        objects, rows = self._objects_of(images[:, 0])
        has_area = (boxes[objects, 2:] > boxes[objects, :2]).all(axis=1)
        warnings = []
        if not has_area.all():
            names_of_some = examples([self._names[row] for row in np.unique(rows[~has_area])], 3)
            warnings = [
                f"{(~has_area).sum():,} boxes have no area and are dropped, in {names_of_some}."
            ]
        objects, rows = objects[has_area], rows[has_area]
        is_sound = self._check(objects, rows, boxes[objects], images[:, 2:], is_relative)
        kept, rows = objects[is_sound[rows]], rows[is_sound[rows]]
        ids = list(itertools.compress(self._ids, is_sound))
        are_numbers = all(isinstance(one, int) and abs(one) < 2**63 for one in ids)
        arrays = {
            "members": images[is_sound, 1],
            "sizes": images[is_sound, 2:],
            "ids": np.array(ids if are_numbers else [], np.int64),
            "bounds": np.searchsorted(rows, np.flatnonzero([*is_sound, True])),
            "boxes": boxes[kept],
            "labels": np.array(self.labels)[kept],
            **{name: np.array(column)[kept] for name, column in self.extras.items()},
        }
        if self.shapes is not None:
            arrays |= self.shapes.arrays(kept)
        facts = AnnotationInfo(
            format,
            None if names is None else {str(label): name for label, name in names.items()},
            None if are_numbers else list(map(str, ids)),
            is_relative,
            self.faults,
            warnings,
        )
        return {**arrays, "facts": np.frombuffer(json.dumps(vars(facts)).encode(), np.uint8)}

    def _objects_of(self, image_owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The objects of one image after another, and the row of the image that each is in."""
        owners = np.array(self.owners)
        by_owner = np.argsort(owners, kind="stable")
        starts, stops = np.searchsorted(owners[by_owner], [image_owners, image_owners + 1])
        rows = np.repeat(np.arange(len(image_owners)), stops - starts)
        place_in_image = np.arange(len(rows)) - np.searchsorted(rows, rows)
        return by_owner[starts[rows] + place_in_image], rows

    def _check(
        self,
        objects: np.ndarray,
        rows: np.ndarray,
        boxes: np.ndarray,
        sizes: np.ndarray,
        is_relative: bool,
    ) -> np.ndarray:
        """Whether each image's objects make sense. Adds a fault for each image where not."""
        faulty = {}
        if not is_relative:
            is_fraction = (boxes.max(axis=1) <= _LARGEST_FRACTION) & (boxes % 1 > 0).any(axis=1)
            faulty["is in fractions of the image's size, where pixels are needed"] = is_fraction
            faulty["lies outside the image"] = are_outside(boxes, sizes[rows])
        if self.shapes is not None:
            faulty["has no outline for masks=True"] = self.shapes.are_empty(objects)
        is_sound = np.ones(len(sizes), bool)
        for fault, is_faulty in faulty.items():
            for row, box in zip(rows[is_faulty], boxes[is_faulty].tolist(), strict=True):
                if is_sound[row]:
                    corners = ", ".join(f"{number:g}" for number in box)
                    self.faults.append(f"{self._names[row]!r}: the box ({corners}) {fault}")
                is_sound[row] = False
        return is_sound


def are_outside(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether each box misses an image of this width and height, which are 0 if unknown."""
    is_beyond = (boxes[:, :2] >= sizes) & (sizes > 0)
    return np.asarray((is_beyond | (boxes[:, 2:] <= 0)).any(axis=1))


def numbered(names: Sequence[str]) -> list[int]:
    """Names that are all integers stay what they are. Others are numbered in sorted order."""
    are_integers = all(name.isascii() and name.isdecimal() and len(name) < 10 for name in names)
    if are_integers and len(set(map(int, names))) == len(set(names)):
        return list(map(int, names))
    rank = {name: label for label, name in enumerate(sorted(set(names)))}
    return [rank[name] for name in names]


class _OutlineCollector:
    def __init__(self) -> None:
        self._data = bytearray()
        self._part_ends, self._object_ends = array("q", [0]), array("q", [0])
        self._kinds = array("B")

    def add(self, outline: object) -> None:
        """A COCO ``segmentation``: None, polygons or run lengths."""
        for kind, data in _parts_of(outline):
            self._data += data
            self._part_ends.append(len(self._data))
            self._kinds.append(kind)
        self._object_ends.append(len(self._kinds))

    def are_empty(self, objects: np.ndarray) -> np.ndarray:
        return np.asarray(np.diff(self._object_ends)[objects] == 0)

    def arrays(self, objects: np.ndarray) -> Arrays:
        ends = np.array(self._object_ends)
        return {
            "outlines": np.stack([ends[objects], ends[objects + 1]], axis=1),
            "part_ends": np.array(self._part_ends),
            "part_kinds": np.array(self._kinds),
            "part_data": np.frombuffer(self._data, np.uint8),
        }


def _parts_of(outline: object) -> list[tuple[int, bytes]]:
    if isinstance(outline, dict):
        size, counts = array("I", outline["size"]), outline["counts"]
        if len(size) != 2:
            raise ValueError("a mask's size must be a height and a width")
        if isinstance(counts, str):
            return [(_PACKED_RUNS, size.tobytes() + counts.encode("ascii"))]
        return [(_RUNS, (size + array("I", counts)).tobytes())]
    if not isinstance(outline, list | None):
        raise TypeError("a segmentation must be polygons or run lengths")
    polygons = outline or []
    if polygons and not isinstance(polygons[0], list):
        polygons = [polygons]
    # Fewer than three points enclose nothing.
    return [(_POLYGON, array("d", points).tobytes()) for points in polygons if len(points) >= 6]


def masks_of(
    arrays: Arrays, objects: slice, size: tuple[int, int], scale: tuple[int, int]
) -> np.ndarray:
    """A mask for each object, of this height and width. `scale` multiplies x and y."""
    tools, ends = require_package("pycocotools.mask"), arrays["part_ends"]
    outlines = arrays["outlines"][objects].tolist()
    masks = np.zeros((len(outlines), *size), np.uint8)
    for mask, parts in zip(masks, outlines, strict=True):
        for part in range(*parts):
            data = arrays["part_data"][ends[part] : ends[part + 1]].tobytes()
            kind = arrays["part_kinds"][part]
            if kind == _POLYGON:
                points = np.frombuffer(data, np.float64, len(data) // 16 * 2).reshape(-1, 2) * scale
                if not (np.abs(points) < _FURTHEST).all():
                    raise ValueError("a polygon reaches far beyond the image")
                mask |= tools.decode(tools.frPyObjects([points.ravel().tolist()], *size)[0])
            else:
                mask |= _from_runs(data, kind == _PACKED_RUNS, size)
    return masks


def _from_runs(data: bytes, is_packed: bool, size: tuple[int, int]) -> np.ndarray:
    """Runs of zeros and ones in turn, down the columns. pycocotools would not check their sum."""
    if (stated := tuple(np.frombuffer(data, np.uint32, 2).tolist())) != size:
        raise ValueError(f"a mask has the height and width {stated}, and the image {size}")
    runs = _unpacked(data[8:]) if is_packed else np.frombuffer(data, np.uint32, offset=8).tolist()
    if min(runs, default=0) < 0 or sum(runs) != size[0] * size[1]:
        raise ValueError("a mask's run lengths do not add up to its size")
    return np.repeat(np.arange(len(runs), dtype=np.uint8) & 1, runs).reshape(size, order="F")


def _unpacked(text: bytes) -> list[int]:
    """Five bits to a letter, lowest first. From the fourth on, each adds to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for letter in text:
        bits = letter - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if shift > 64:
            raise ValueError("a mask's run lengths are damaged")
        if not bits & 32:
            value -= (bits & 16) << (shift - 4)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
