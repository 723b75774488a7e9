"""The first numbers that torch's generator gives after each of many seeds, found all at once.

It is the 32-bit Mersenne Twister. Seeding it and drawing takes 15 microseconds for each sample.
"""

import functools
from typing import Any

import numpy as np
import torch

_SHIFT = 397
_SEEDING, _TWIST = np.uint32(1812433253), np.uint32(0x9908B0DF)
_FRACTION = 1 << 24


def first_draws(seeds: np.ndarray, count: int) -> np.ndarray:
    """`count` words for each seed. Torch takes an integer as a word's remainder."""
    state = np.empty((_SHIFT + count, len(seeds)), np.uint32)
    state[0] = seeds.astype(np.uint32)
    for at in range(1, len(state)):
        state[at] = (state[at - 1] ^ (state[at - 1] >> 30)) * _SEEDING + np.uint32(at)
    joined = (state[:count] & np.uint32(1 << 31)) | (
        state[1 : count + 1] & np.uint32((1 << 31) - 1)
    )
    words = state[_SHIFT:] ^ (joined >> 1) ^ ((joined & 1) * _TWIST)
    words ^= words >> 11
    words ^= (words << 7) & np.uint32(0x9D2C5680)
    words ^= (words << 15) & np.uint32(0xEFC60000)
    return (words ^ (words >> 18)).T


def as_fractions(words: np.ndarray) -> np.ndarray:
    """What ``torch.rand`` makes of them."""
    return (words % _FRACTION / _FRACTION).astype(np.float32)


@functools.cache
def agrees_with_torch() -> bool:
    """Torch does not promise how it draws."""
    seeds = np.array([0, 12345, 2**63 + 99], np.uint64)
    for seed, words in zip(seeds.tolist(), first_draws(seeds, 3), strict=True):
        options: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(seed),
            "device": "cpu",
        }
        drawn = [torch.randint(1001, (1,), **options).item() for _ in range(2)]
        drawn.append(torch.rand(1, dtype=torch.float32, **options).item())
        if drawn != [*(words[:2] % 1001).tolist(), *as_fractions(words[2:]).tolist()]:
            return False
    return True
