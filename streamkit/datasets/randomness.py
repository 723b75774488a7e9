"""Making a sample's augmentation depend on nothing but its seed."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# The calls through which torchvision's transforms draw numbers.
_DRAWS = {
    torch.rand,
    torch.randint,
    torch.randperm,
    torch.multinomial,
    torch._sample_dirichlet,
    torch.Tensor.uniform_,
    torch.Tensor.normal_,
}


class PrivateDraws(TorchFunctionMode):
    """Send this thread's torch draws to a generator of its own.

    Torchvision's random transforms can then run unchanged in several threads, beside a model that
    uses the global generator, and give what they would after ``torch.manual_seed(seed)``.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _DRAWS:
            return func(*args, **{**(kwargs or {}), "generator": self._generator})
        return func(*args, **(kwargs or {}))


def seed_globals(seed: int, *transforms: Any) -> None:
    """Seed the global generators, and those that albumentations and MONAI pipelines own."""
    seed &= 0xFFFFFFFF
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also seed CUDA
    for offset, transform in enumerate(transforms):
        own = (seed + offset) & 0xFFFFFFFF
        if hasattr(transform, "set_random_seed"):
            transform.set_random_seed(own)
        elif hasattr(transform, "set_random_state"):
            transform.set_random_state(seed=own)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Put the global generators back as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def mix(numbers: np.ndarray) -> np.ndarray:
    """Scramble 64-bit integers (the SplitMix64 finaliser)."""
    x = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniforms(seeds: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each seed."""
    bits = mix(seeds[:, None] + np.arange(count, dtype=np.uint64))
    return (bits >> np.uint64(11)) / 2.0**53
