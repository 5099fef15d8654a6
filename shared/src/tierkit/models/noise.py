"""Normally distributed values that are the same in every process and in every release of NumPy."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Primes, so that neither a tensor's rows nor the sequences of nearby seeds repeat each other.
_POOL_SIZE = 131071
_SEED_STRIDE = 7919
_CHUNK_STRIDE = 104729


@functools.cache
def _get_pool() -> NDArray[Any]:
    # Unlike a Generator's, the legacy stream is frozen.
    return np.tile(np.random.RandomState(0).standard_normal(_POOL_SIZE).astype(np.float32), 2)


def fill_with_noise(array: NDArray[Any], seed: int, scale: float = 1.0) -> NDArray[Any]:
    """Fill a contiguous array, at the speed of a copy."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _POOL_SIZE):
        chunk = flat[start : start + _POOL_SIZE]
        offset = (seed * _SEED_STRIDE + start // _POOL_SIZE * _CHUNK_STRIDE) % _POOL_SIZE
        np.multiply(_get_pool()[offset : offset + chunk.size], np.float32(scale), out=chunk, casting="unsafe")
    return array


def generate_noise(shape: tuple[int, ...], seed: int = 0, scale: float = 1.0) -> NDArray[Any]:
    return fill_with_noise(np.empty(shape, np.float32), seed, scale)
