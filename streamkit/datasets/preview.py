"""A labelled grid of samples."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from streamkit.datasets.labels import UNLABELLED, Catalog
from streamkit.errors import SampleError

_TILE, _CAPTION, _GAP, _MOST_COLUMNS = 144, 34, 6, 6


def grid(rows: list[int], picture: Callable[[int], Image.Image], catalog: Catalog) -> Image.Image:
    """Each row's picture above its label and key. A bad sample gets a note in its place."""
    columns = max(1, min(_MOST_COLUMNS, math.ceil(math.sqrt(len(rows)))))
    width, height = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * width + _GAP, math.ceil(len(rows) / columns) * height + _GAP), "white"
    )
    draw = ImageDraw.Draw(sheet)
    for position, row in enumerate(rows):
        x, y = _GAP + position % columns * width, _GAP + position // columns * height
        draw.rectangle((x, y, x + _TILE - 1, y + _TILE - 1), "#eef0f3")
        try:
            tile = ImageOps.contain(picture(row), (_TILE, _TILE))
            sheet.paste(tile, (x + (_TILE - tile.width) // 2, y + (_TILE - tile.height) // 2))
        except SampleError:
            _write(draw, x + _GAP, y + _GAP, "cannot be read", 13, "#c62828")
        _write(draw, x, y + _TILE + 2, _label(catalog, row), 13, "#111111")
        _write(draw, x, y + _TILE + 19, catalog.keys[row], 10, "#666666")
    return sheet


def _label(catalog: Catalog, row: int) -> str:
    target, classes = catalog.targets[row], catalog.classes
    if target.ndim:
        if len(classes) == len(target) and np.isin(target, (0, 1)).all():
            return ", ".join(classes[index] for index in np.flatnonzero(target))
        return ", ".join(f"{value:.4g}" for value in target)
    if target.dtype.kind == "f":
        return f"{target:.4g}"
    if target == UNLABELLED:
        return ""
    return classes[target] if 0 <= target < len(classes) else str(target)


def _write(draw: ImageDraw.ImageDraw, x: int, y: int, text: str, size: int, colour: str) -> None:
    font = ImageFont.load_default(size)
    text = " ".join(text.encode(errors="replace").decode().split())[-60:]
    while draw.textlength(text, font) > _TILE:
        text = "..." + text[4:]
    draw.text((x, y), text, colour, font)
