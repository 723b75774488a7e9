"""An image dataset's fast path: a batch that stays 8-bit until its tail."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streamkit.datasets.plan import as_planes, run
from streamkit.datasets.randomness import uniforms
from streamkit.datasets.spread import spread
from streamkit.datasets.tail import Form, PixelBatch, Pixels, Separate, Tail

if TYPE_CHECKING:
    from streamkit.datasets.image import ImageDataset

# By position: planes and their form, or any other image and None; and a transformed label.
Middles = dict[int, tuple[Any, Form | None, Any]]


def pixel_batch(
    data: "ImageDataset", rows: np.ndarray, seeds: np.ndarray | None, threads: int = 1
) -> PixelBatch | dict[int, Any]:
    """A batch for the tail if its images are alike, and otherwise samples by position."""
    heads = data._heads
    plan = heads.plan
    if not plan.middle and data.target_transform is None:
        cached = heads.in_place(data._members[rows])
        if cached and (tail := plan.batch_tail(plan.form, cached.shape[1])):
            data._tally.count(len(rows), 0)
            return _for_tail(data, cached, tail, rows, seeds, None)
    parts = spread(lambda part: _middles(data, rows, seeds, part), len(rows), threads)
    made = {position: item for part in parts for position, item in part.items()}
    kinds = {form and (image.shape, form) for image, form, _ in made.values()}
    if len(kinds) == 1 and (kind := kinds.pop()) and (tail := plan.batch_tail(kind[1], kind[0][0])):
        kept, pixels = list(made), Separate([image for image, _, _ in made.values()])
        labels = None if data.target_transform is None else [y for _, _, y in made.values()]
        return _for_tail(
            data, pixels, tail, rows[kept], seeds if seeds is None else seeds[kept], labels
        )
    samples = {}
    for position, (image, form, label) in made.items():
        row = int(rows[position])
        try:
            with data._drawing(plan, None if seeds is None else int(seeds[position]) ^ 0x5EED):
                image = run(plan.tail, image if form is None else plan.restore(image, form))
            samples[position] = image, data._target(row) if data.target_transform is None else label
        except Exception as error:
            data._fail(row, error)
    return samples


def _middles(
    data: "ImageDataset", rows: np.ndarray, seeds: np.ndarray | None, part: range
) -> Middles:
    heads = data._heads
    # A crop reads only its own part of the image, and keeps no view of it.
    if (
        heads.plan.crop
        and seeds is not None
        and (cached := heads.in_place(data._members[rows[part]]))
    ):
        made = _run_middles(data, rows, seeds, part, enumerate(cached.peek()))
        if cached.intact:
            data._tally.count(len(part), 0)
            return made
    return _run_middles(data, rows, seeds, part, data._planes(heads, rows[part].tolist()))


def _run_middles(
    data: "ImageDataset",
    rows: np.ndarray,
    seeds: np.ndarray | None,
    part: range,
    heads: Iterable[tuple[int, np.ndarray]],
) -> Middles:
    plan = data._heads.plan
    crop = None if seeds is None else plan.crop
    draws = crop.draws(seeds[part]) if crop and seeds is not None else []
    made: Middles = {}
    for offset, planes in heads:
        position, label = part[offset], None
        image: Any = planes
        form: Form | None = plan.form
        try:
            if crop:
                image, form = crop.apply(planes, draws[offset]), crop.form
            if (plan.middle and not crop) or data.target_transform is not None:
                seed = None if seeds is None else int(seeds[position])
                with data._drawing(plan, seed, plan.draws_in_middle):
                    if plan.middle and not crop:
                        image = run(plan.middle, plan.restore(planes))
                        image, form = as_planes(image) or (image, None)
                    label = data._label(rows[position])
            made[position] = image, form, label
        except Exception as error:
            data._fail(rows[position], error)
    return made


def _for_tail(
    data: "ImageDataset",
    pixels: Pixels,
    tail: Tail,
    rows: np.ndarray,
    seeds: np.ndarray | None,
    labels: list[Any] | None,
) -> PixelBatch:
    flips = None
    if count := len(tail.flips):
        draws = torch.rand(len(rows), count).numpy() if seeds is None else uniforms(seeds, count)
        flips = tail.choose_flips(draws)
    if seeds is not None and labels is None:
        return PixelBatch(pixels, tail, flips, data._batch_targets(rows), collated=True)
    return PixelBatch(pixels, tail, flips, labels or [data._target(row) for row in rows])
