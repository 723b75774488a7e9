"""Drawn flowers, which stand in for photographs in the manual and the notebooks."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

SIZE = WIDTH, HEIGHT = 160, 120
_FINER = 3  # drawn larger and then reduced, for smooth edges


class Kind(NamedTuple):
    petals: int
    petal_width: float
    petal_colour: tuple[int, int, int]
    heart_radius: float
    heart_colour: tuple[int, int, int]


KINDS = {
    "daisy": Kind(12, 0.13, (245, 245, 240), 0.24, (240, 190, 30)),
    "poppy": Kind(5, 0.42, (215, 40, 35), 0.18, (35, 25, 35)),
    "sunflower": Kind(16, 0.15, (250, 195, 25), 0.45, (90, 55, 25)),
}
NAMES = list(KINDS)


class Scene(NamedTuple):
    """The mask is 255 on the flowers. Each object is a class number and a box."""

    image: Image.Image
    mask: Image.Image
    objects: list[tuple[int, int, int, int, int]]


def kind_of(number):
    return NAMES[number % len(NAMES)]


def scene(number, count=1):
    """`count` flowers side by side on a meadow. The first is of ``kind_of(number)``."""
    random = np.random.default_rng(number)
    large = WIDTH * _FINER, HEIGHT * _FINER
    greens = random.integers((30, 80, 30), (90, 150, 80), (6, 8, 3), np.uint8)
    image = Image.fromarray(greens).resize(large, Image.Resampling.BICUBIC)
    mask, objects = Image.new("L", large), []
    for place in range(count):
        radius = random.uniform(0.24, 0.4) * large[1] / count**0.7
        x = (place + random.uniform(0.4, 0.6)) * large[0] / count
        y = random.uniform(radius, large[1] - radius)
        name = kind_of(number + place)
        for outline, colour in _parts(KINDS[name], complex(x, y), radius, random.random()):
            ImageDraw.Draw(image).polygon(outline, colour)
            ImageDraw.Draw(mask).polygon(outline, 255)
        box = (round(side / _FINER) for side in (x - radius, y - radius, x + radius, y + radius))
        objects.append((NAMES.index(name), *box))
    return Scene(image.reduce(_FINER), mask.resize(SIZE, Image.Resampling.NEAREST), objects)


def _parts(kind, centre, radius, turn):
    """The outline and colour of each petal, and of the heart. Points are complex numbers."""
    circle = np.exp(2j * np.pi * np.arange(24) / 24)
    petal = 0.55 + 0.45 * circle.real + 1j * kind.petal_width * circle.imag
    turns = np.exp(2j * np.pi * (np.arange(kind.petals) + turn) / kind.petals)
    shapes = [(petal * one, kind.petal_colour) for one in turns]
    shapes.append((circle * kind.heart_radius, kind.heart_colour))
    for shape, colour in shapes:
        yield [(point.real, point.imag) for point in centre + radius * shape], colour
