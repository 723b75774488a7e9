"""Random-looking numbers that follow from a seed alone, on every machine and in every release."""

import numpy as np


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
