"""Reading and setting the state of Python's, NumPy's and torch's random generators."""

import contextlib
import json
import random
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

# The modules ``random``, ``numpy.random`` and ``torch.cuda`` stand for their global generators.
Generator = (
    torch.Generator | random.Random | np.random.Generator | np.random.RandomState | ModuleType
)
# Each library has a form of its own.
GeneratorState = Any

KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
GLOBALS: Mapping[str, Generator] = {
    "torch": torch.default_generator,
    "python": random,
    "numpy": np.random,
}


def state_of(generator: Any) -> GeneratorState:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if generator is torch.cuda:  # asking would start CUDA, so its start counts as a draw
        states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [state.tolist() for state in states]
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def restore(generator: Any, state: GeneratorState) -> None:
    """Set a state that `state_of` gave, or that was read from `as_json`."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(np.asarray(state, np.uint8)))
    elif generator is torch.cuda:
        pass  # it is only watched: a model in another thread may have drawn from it meanwhile
    elif generator is random or isinstance(generator, random.Random):
        version, words, spare_normal = state
        generator.setstate((version, tuple(words), spare_normal))
    else:
        generator.set_state(state)


def as_json(state: GeneratorState) -> str:
    return json.dumps(state, default=np.ndarray.tolist, separators=(",", ":"))


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back as they were when the block ends."""
    states = States(GLOBALS.values())
    try:
        yield
    finally:
        states.restore()


class States:
    """The states of some generators at one moment, to tell whether any has drawn since."""

    def __init__(self, generators: Iterable[Generator]) -> None:
        distinct = {id(one): one for one in generators if not isinstance(one, random.SystemRandom)}
        self._generators = list(distinct.values())
        self.note()

    def note(self) -> None:
        """Take the present for that moment."""
        self._states = [state_of(one) for one in self._generators]

    def have_changed(self) -> bool:
        return not all(map(_are_the_same, map(state_of, self._generators), self._states))

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            restore(generator, state)


def _are_the_same(first: GeneratorState, second: GeneratorState) -> bool:
    if isinstance(first, dict):
        return all(map(_are_the_same, first.values(), second.values()))
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    return bool(first == second)
