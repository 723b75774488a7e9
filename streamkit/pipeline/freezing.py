"""Noticing random code on the cached side, whose first result would be repeated in every epoch."""

import contextlib
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import numpy as np
import torch
from PIL import Image

from streamkit.decode.pixels import restored
from streamkit.pipeline.tally import Tally
from streamkit.transforms.sample import Sample
from streamkit.util.nesting import leaves
from streamkit.util.objects import live_instances

# The most samples that are watched. A flip with a chance of one half escapes once in 16 million.
_CHECKS = 24
# The built-in functions that draw from Python's or torch's generators, or from the system.
_DRAWING_NAMES = ("rand", "seed", "uniform", "normal_", "bernoulli", "multinomial", "dropout")
_NUMPY_GENERATORS = (np.random.BitGenerator,)


class FreezeCheck:
    """Watches the first samples being made. One that draws a number is made again, and compared.

    `code` names what is watched, and `remedy` says where random steps belong.
    """

    def __init__(self, code: str, remedy: str, tally: Tally, samples: int) -> None:
        self._code = code
        self._remedy = remedy
        self._tally = tally
        self._repeats = -(-_CHECKS // max(1, samples))  # few samples get several tries each
        self._generators: list[object] = []
        self._searched_by = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_generators": [], "_searched_by": 0}

    def report(self, random_steps: Sequence[str]) -> None:
        """Warn of steps that are known to be random, without running them."""
        if random_steps:
            self._warn(f"has random steps ({', '.join(random_steps)})")

    def find_generators(self) -> None:
        """Call this before forking: a worker cannot search the objects that it inherits."""
        if self._tally.freeze_checks >= _CHECKS:
            self._generators = []
        elif self._searched_by != os.getpid():
            self._searched_by = os.getpid()
            self._generators = [*self._generators, *live_instances(_NUMPY_GENERATORS)]

    def watch(self, make: Callable[[], Sample]) -> Sample:
        self.find_generators()
        if self._tally.freeze_checks >= _CHECKS:
            return make()
        self._tally.freeze_checks += self._repeats
        before = self._numpy_states()
        with _drawing_calls() as calls:
            sample = make()
        if calls or before != self._numpy_states():
            first = _contents(sample)
            if any(_contents(make()) != first for _ in range(self._repeats)):
                self._warn("is random: it gave different results for one sample")
        return sample

    def _numpy_states(self) -> bytes:
        # NumPy's compiled methods are hidden from a profiler, so its generators are compared.
        return pickle.dumps([getattr(one, "state", None) for one in self._generators])

    def _warn(self, fault: str) -> None:
        self._tally.freeze_checks = _CHECKS
        warnings.warn(
            f"{self._code} {fault}. Its first result is cached, and repeated in every epoch. "
            f"Move the random steps to {self._remedy}.",
            stacklevel=2,
        )


@contextlib.contextmanager
def _drawing_calls() -> Iterator[list[str]]:
    """Collects the names of the drawing functions that this thread calls."""
    calls: list[str] = []

    def note(frame: FrameType, event: str, function: object) -> None:
        name = getattr(function, "__name__", "") if event == "c_call" else ""
        if name and any(part in name for part in _DRAWING_NAMES):
            calls.append(name)
            sys.setprofile(None)

    if sys.getprofile() is not None:  # a real profiler has the hook, so assume the worst
        yield ["unknown"]
        return
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def _contents(sample: Sample) -> list[object]:
    """What can be compared in a sample, as values that equal their copies."""
    found: list[object] = []
    for _, value in leaves(restored(sample.value)):
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().as_subclass(torch.Tensor).to_dense()
            value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
        if isinstance(value, Image.Image | np.ndarray | np.generic):
            array = np.asarray(value)
            found.append(None if array.dtype.hasobject else (array.shape, hash(array.tobytes())))
        elif isinstance(value, int | float | str | bytes | list | tuple):
            found.append(repr(value))
    return found
