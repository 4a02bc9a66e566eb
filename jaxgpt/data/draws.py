"""Random numbers with an address: any of them can be had without drawing the ones before it."""

import zlib

import numpy as np
from numpy.typing import NDArray

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function. Unlike NumPy's samplers, it cannot change with a release."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def random_bits(seed: int, purpose: str, index: NDArray) -> NDArray[np.uint64]:
    """64 random bits for each index."""
    origin = scramble(np.array([zlib.crc32(purpose.encode()) << 32 | seed], np.uint64))
    return scramble(origin + index.astype(np.uint64) * GOLDEN)


def random_uniform(seed: int, purpose: str, index: NDArray) -> NDArray[np.float32]:
    """A number in [0, 1) for each index."""
    return ((random_bits(seed, purpose, index) >> np.uint64(40)) / 2**24).astype(np.float32)
