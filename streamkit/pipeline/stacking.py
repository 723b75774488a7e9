"""Putting a batch's 8-bit images together."""

from collections.abc import Callable

import numpy as np

from streamkit.decode.pixels import Pixels

# Gives 8-bit memory of a shape, which stays valid until it is next called.
RoomFor = Callable[[tuple[int, ...]], np.ndarray]


class EarlyStack:
    """Takes each image as soon as it is made, while the processor's cache still has it.

    Its memory is then used again for the next, where 64 images would fault in fresh pages.
    """

    def __init__(self, room_for: RoomFor, count: int) -> None:
        self._room_for = room_for
        self._count = count
        self._planes: np.ndarray | None = None
        self._filled = 0

    def add(self, image: Pixels) -> Pixels:
        """The same image, where it now lies."""
        if self._planes is None:
            self._planes = self._room_for((self._count, *image.planes.shape))
        if image.planes.shape != self._planes.shape[1:]:
            return image
        image.write_planes(planes := self._planes[self._filled])
        self._filled += 1
        return Pixels(planes.transpose(1, 2, 0), image.form, image.reduction)

    def holding(self, count: int) -> np.ndarray | None:
        """The stack, if it took this many images."""
        return self._planes[:count] if self._planes is not None and count == self._filled else None
