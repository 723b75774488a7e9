"""A padded ``RandomCrop`` and flips for a whole batch, with the draws that they make as written.

For images as small as CIFAR's, the Python around each step takes ten times what its pixels do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from streamkit.transforms.tail import ImageStack, flip


@dataclass(frozen=True)
class PaddedCrop:
    """A crop of `size` from images with `padding` of `fill` all round, and then `flips`.

    Each flip is whether it is vertical, and its probability.
    """

    size: tuple[int, int]
    padding: int
    fill: int
    flips: Sequence[tuple[bool, float]]

    def takes(self, height: int, width: int) -> bool:
        """Where there is one place only, the versions of torchvision differ in what they draw."""
        return min(self._places(height, width)) > 1

    def over(self, images: ImageStack, seeds: np.ndarray) -> "_Cropped":
        generator, (down, across) = torch.Generator(), self._places(*images.shape[2:])
        corners = np.empty((len(seeds), 2), np.int64)
        chances = np.empty((len(seeds), len(self.flips)), np.float32)
        # Drawn into one place and copied, since making a tensor takes longer than filling it.
        corner, chance = corners[0].copy(), chances[0].copy()
        to_corner, to_chance = torch.from_numpy(corner), torch.from_numpy(chance)
        for at, seed in enumerate(seeds.tolist()):
            generator.manual_seed(seed)
            if down == across:
                to_corner.random_(0, down, generator=generator)
            else:
                to_corner[0].random_(0, down, generator=generator)
                to_corner[1].random_(0, across, generator=generator)
            to_chance.uniform_(generator=generator)
            corners[at], chances[at] = corner, chance
        flips = np.zeros((len(seeds), 2), bool)
        for drawn, (is_vertical, probability) in zip(chances.T, self.flips, strict=True):
            flips[:, int(is_vertical)] ^= drawn < np.float32(probability)
        return _Cropped(self, images, corners, flips)

    def _places(self, height: int, width: int) -> tuple[int, int]:
        return height + 2 * self.padding - self.size[0] + 1, width + 2 * self.padding - self.size[
            1
        ] + 1


@dataclass
class _Cropped:
    """An `ImageStack`."""

    crop: PaddedCrop
    images: ImageStack
    corners: np.ndarray
    flips: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.images.shape[:2], *self.crop.size

    def __getitem__(self, rows: slice) -> np.ndarray:
        images, padding = self.images[rows], self.crop.padding
        count, channels, height, width = images.shape
        shape = count, channels, height + 2 * padding, width + 2 * padding
        padded = np.full(shape, self.crop.fill, np.uint8)
        padded[..., padding:-padding, padding:-padding] = images
        windows = sliding_window_view(padded, self.crop.size, axis=(2, 3))
        tops, lefts = self.corners[rows].T
        return flip(windows[np.arange(count), :, tops, lefts], self.flips[rows])
