"""What a notebook shows for a dataset or a fold: cards, printed text and a grid of samples."""

import base64
import functools
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from streamkit.decode.pixels import restored
from streamkit.decode.roles import Role, role_by_type
from streamkit.errors import SampleError
from streamkit.records.labels.catalog import UNLABELLED, Catalog
from streamkit.util import markup
from streamkit.util.nesting import Path, leaves

_TILE, _CAPTION, _GAP, _MOST_COLUMNS = 144, 34, 6, 6
_TINTS = np.array(
    [(0, 158, 115), (255, 60, 60), (0, 114, 255), (255, 200, 0), (204, 0, 204), (0, 220, 220)],
    np.uint8,
)


class _Printed(str):
    def _ipython_display_(self) -> None:
        """A notebook must not show it a second time."""


def printed(text: str) -> str:
    print(text)
    return _Printed(text)


def dataset_card(title: str, source: str, catalog: Catalog, size: str, cached_share: float) -> str:
    facts = [("source", source), ("samples", f"{len(catalog.keys):,}")]
    if catalog.classes:
        facts.append(("classes", f"{len(catalog.classes):,}"))
    facts += [("decoded", size), ("cached now", f"{cached_share:.0%}")]
    counts = zip(catalog.classes, _class_counts(catalog), strict=False)
    bars = markup.bars([(name, count, f"{count:,}") for name, count in counts])
    return markup.card(title, facts, bars)


def fold_card(index: int, train: Catalog, val: Catalog) -> str:
    counts = zip(val.classes, _class_counts(train), _class_counts(val), strict=False)
    bars = [(name, a + b, f"{a:,} train, {b:,} val") for name, a, b in counts]
    sizes = [("train", f"{len(train.keys):,} samples"), ("val", f"{len(val.keys):,} samples")]
    return markup.card(f"Fold {index}", sizes, markup.bars(bars))


class _Caption(NamedTuple):
    x: int
    y: int
    text: str
    size: int
    colour: str


def grid(rows: list[int], load: Callable[[int], object], catalog: Catalog) -> Image.Image:
    """Each row's picture above its label and key. A bad sample gets a note in its place."""
    columns = max(1, min(_MOST_COLUMNS, math.ceil(math.sqrt(len(rows)))))
    width, height = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * width + _GAP, math.ceil(len(rows) / columns) * height + _GAP), "white"
    )
    draw, captions = ImageDraw.Draw(sheet), []
    for position, row in enumerate(rows):
        x, y = _GAP + position % columns * width, _GAP + position // columns * height
        draw.rectangle((x, y, x + _TILE - 1, y + _TILE - 1), "#eef0f3")
        try:
            sample = load(row)
            picture = _picture(sample)
            tile = ImageOps.contain(picture, (_TILE, _TILE))
            _draw_boxes(tile, sample, tile.width / picture.width)
            sheet.paste(tile, (x + (_TILE - tile.width) // 2, y + (_TILE - tile.height) // 2))
        except SampleError:
            captions.append(_Caption(x + _GAP, y + _GAP, "cannot be read", 13, "#c62828"))
        captions.append(_Caption(x, y + _TILE + 2, _label(catalog, row), 13, "#111111"))
        captions.append(_Caption(x, y + _TILE + 19, catalog.keys[row], 10, "#666666"))
    if not all(caption.text.isascii() for caption in captions):
        # Pillow's own font has few letters. A notebook prefers HTML, which has the browser's.
        vars(sheet)["_repr_html_"] = functools.partial(str, _with_text_on_top(sheet, captions))
    for caption in captions:
        _write(draw, *caption)
    return sheet


def _class_counts(catalog: Catalog) -> Sequence[int]:
    """Samples of each class, or with each tag. Empty if the targets are neither."""
    targets, classes = catalog.targets, len(catalog.classes)
    if targets.ndim == 1 and targets.dtype.kind == "i" and classes:
        return np.bincount(targets[targets >= 0], minlength=classes)[:classes].tolist()
    if targets.shape[1:] == (classes,) and ((targets == 0) | (targets == 1)).all():
        return np.count_nonzero(targets, axis=0).tolist()
    return []


def _with_text_on_top(sheet: Image.Image, captions: list[_Caption]) -> str:
    sheet.save(file := io.BytesIO(), "PNG")
    labels = "".join(
        f'<div style="position:absolute;left:{x}px;top:{y}px;width:{_TILE}px;color:{colour};'
        f"font:{size}px/1.2 system-ui,sans-serif;overflow:hidden;text-overflow:ellipsis;"
        f'white-space:nowrap">{markup.as_text(text)}</div>'
        for x, y, text, size, colour in captions
    )
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    picture = f'<img src="{source}" style="max-width:none;margin:0" alt="Samples">'
    return f'<div style="position:relative;overflow-x:auto">{picture}{labels}</div>'


def _picture(sample: object) -> Image.Image:
    """The first image or array in a sample, under its masks. A volume shows its middle slice."""
    arrays = list(_arrays(sample))
    masks = [array for array in arrays if role_by_type(array) is Role.MASK]
    shown = next((a for a in arrays if role_by_type(a) not in (Role.MASK, Role.BOXES)), None)
    if shown is None and not masks:
        return Image.new("RGB", (_TILE, _TILE), "#eef0f3")
    pixels = _pixels(torch.zeros(masks[0].shape) if shown is None else shown)
    for mask in masks:
        index = np.asarray(mask).squeeze()
        if index.ndim == 3:  # one for each object
            index = np.where(index.any(axis=0), index.argmax(axis=0) + 1, 0)
        if index.shape == pixels.shape[:2]:
            tint = _TINTS[index.astype(np.int64) % len(_TINTS)]
            pixels = np.where(index[..., None] > 0, pixels // 2 + tint // 2, pixels)
    return Image.fromarray(pixels)


def _draw_boxes(tile: Image.Image, sample: object, scale: float) -> None:
    """Each in the colour of its label, if the sample has labels."""
    values: dict[Path, Any] = dict(leaves(sample))
    for path, boxes in values.items():
        if role_by_type(boxes) is Role.BOXES and boxes.shape[-1] == 4:
            from torchvision.ops import box_convert

            corners = box_convert(boxes.data.float(), boxes.format.value.lower(), "xyxy") * scale
            labels = np.ravel(values.get((*path[:-1], "labels"), ()))
            has_labels = len(labels) == len(corners) and labels.dtype.kind == "i"
            for at, (left, top, right, bottom) in enumerate(corners.tolist()):
                colour = tuple(_TINTS[labels[at] % len(_TINTS) if has_labels else 0].tolist())
                box = left, top, max(left, right), max(top, bottom)
                ImageDraw.Draw(tile).rectangle(box, outline=colour, width=2)


def _arrays(value: object) -> Iterator[np.ndarray | torch.Tensor]:
    value = restored(value)
    if isinstance(value, Image.Image):
        yield np.asarray(value.convert("RGB"))
    elif isinstance(value, np.ndarray | torch.Tensor):
        is_numeric = isinstance(value, torch.Tensor) or value.dtype.kind in "biufc"
        if is_numeric and math.prod(value.shape) > 1:
            yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)


def _pixels(value: np.ndarray | torch.Tensor) -> np.ndarray:
    """Any array as 8-bit RGB: long thin ones as a waveform, and other types stretched to fit."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value if value.dtype is torch.uint8 else value.float()
    array = np.asarray(value).squeeze()
    if array.ndim == 1 or (array.ndim == 2 and len(array) <= 8 and array.shape[1] > 256):
        pieces = np.array_split(np.abs(np.atleast_2d(array)[0]), _TILE)
        peaks = np.array([piece.max(initial=0) for piece in pieces], float)
        array = np.abs(np.linspace(-1, 1, _TILE))[:, None] > peaks / (peaks.max() or 1)
    if array.ndim == 3 and len(array) == 3:
        array = array.transpose(1, 2, 0)
    while array.ndim > 2 and array.shape[2:] != (3,):
        axis = int(np.argmin(array.shape))
        array = array.take(array.shape[axis] // 2, axis)
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        array = ((array - array.min()) * (255 / (np.ptp(array) or 1))).astype(np.uint8)
    return array if array.ndim == 3 else np.stack([array] * 3, axis=-1)


def _label(catalog: Catalog, row: int) -> str:
    target, classes = catalog.targets[row], catalog.classes
    if target.shape == (len(classes),) and np.isin(target, (0, 1)).all():
        return ", ".join(classes[index] for index in np.flatnonzero(target))
    if target.ndim or target.dtype.kind == "f":
        return ", ".join(f"{value:.4g}" for value in np.ravel(target))
    if target == UNLABELLED:
        return ""
    return classes[target] if 0 <= target < len(classes) else str(target)


def _write(draw: ImageDraw.ImageDraw, x: int, y: int, text: str, size: int, colour: str) -> None:
    font = ImageFont.load_default(size)
    text = " ".join(text.encode(errors="replace").decode().split())[-60:]
    while draw.textlength(text, font) > _TILE:
        text = "..." + text[4:]
    draw.text((x, y), text, colour, font)
