"""A padded ``RandomCrop`` and flips for a whole batch, with the draws that they make as written.

For images as small as CIFAR's, the Python around each step takes ten times what its pixels do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from streamkit.transforms.first_draws import agrees_with_torch, as_fractions, first_draws
from streamkit.transforms.tail import Flip, ImageStack, choose_flips, flip


@dataclass(frozen=True)
class PaddedCrop:
    """A crop of `size` from images with `padding` of `fill` all round, and then `flips`."""

    size: tuple[int, int]
    padding: int
    fill: int
    flips: Sequence[Flip]

    def takes(self, height: int, width: int) -> bool:
        """Where there is one place only, the versions of torchvision differ in what they draw."""
        draws_as_usual = agrees_with_torch() and torch.get_default_dtype() is torch.float32
        return draws_as_usual and min(self._places(height, width)) > 1

    def over(self, images: ImageStack, seeds: np.ndarray) -> "_Cropped":
        words = first_draws(seeds, 2 + len(self.flips))
        corners = words[:, :2].astype(np.int64) % self._places(*images.shape[2:])
        flips = choose_flips(self.flips, as_fractions(words[:, 2:]))
        return _Cropped(self, images, corners, flips)

    def _places(self, height: int, width: int) -> tuple[int, int]:
        """How many tops, and how many lefts, the crop can have."""
        tops = height + 2 * self.padding - self.size[0] + 1
        lefts = width + 2 * self.padding - self.size[1] + 1
        return tops, lefts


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
