"""With ``fast=True``, a smaller copy of an image for the cache, ahead of a random resized crop."""

import math

from streamkit.decode.pixels import Pixels
from streamkit.decode.resize import reduced
from streamkit.transforms.randomness import Draws
from streamkit.transforms.sample import Sample
from streamkit.transforms.step import Step

# Less than this is not worth a resize.
_LEAST_FACTOR = 1.25
# The copy is resized again, so even the smallest crop keeps this much resolution in hand.
_HEADROOM = 1.5


class ShrinkForCrop(Step):
    """Shrinks an image as far as it can without any crop having to be enlarged.

    The image still states its full size, so the crop draws the same box.
    """

    known = True
    random = False
    cacheable = True
    takes = "either"

    def __init__(
        self, size: tuple[int, int], least_area: float, ratio: tuple[float, float]
    ) -> None:
        super().__init__((size, least_area, ratio))
        self.name = "a smaller copy"

    def __call__(self, sample: Sample, draws: Draws) -> None:
        pixels = Pixels.of(sample.value) if sample.lone else None
        if pixels is None or pixels.array.shape[2] != 3:
            return
        factor = self.spare_resolution(*pixels.size) / _HEADROOM
        already = pixels.reduction.factor if pixels.reduction else 1
        sample.value = reduced(pixels, factor) if factor / already >= _LEAST_FACTOR else pixels

    def spare_resolution(self, height: int, width: int) -> float:
        (high, wide), least_area, (narrowest, widest) = self.transform
        area = height * width * least_area
        lowest, slimmest = math.sqrt(area / widest), math.sqrt(area * narrowest)
        return min(min(lowest, height) / high, min(slimmest, width) / wide)
