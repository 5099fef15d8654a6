"""Tensor samples: a tensor's values at fixed indices.

Every tensor of the reference's run leaves a sample, so a target's tensor can be looked up among them by
value without keeping the tensors.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ms_pt_compare.numerics import tolerances

Array = NDArray[Any]
SAMPLE_SIZE = 64  # part of the recording format
_INFINITY_SUBSTITUTE = 1e30


@functools.cache
def get_sample_indices(size: int, sample_size: int = SAMPLE_SIZE) -> Array:
    """Indices into the flattened tensor. Golden-ratio steps align with no axis."""
    golden_ratio = (math.sqrt(5) - 1) / 2
    return (np.arange(sample_size) * golden_ratio % 1 * size).astype(np.int64)


def take_sample(array: Array) -> Array:
    if not array.size:
        return np.zeros(SAMPLE_SIZE)
    values = array.flat[get_sample_indices(array.size)]
    return np.asarray(np.abs(values) if np.iscomplexobj(values) else values, np.float64)


def measure_distance(actual: Array, expected: Array) -> Any:
    """The relative distance of one sample, or of each of several. Non-finite values must coincide."""
    actual, expected = (
        np.nan_to_num(
            sample, nan=_INFINITY_SUBSTITUTE, posinf=_INFINITY_SUBSTITUTE, neginf=-_INFINITY_SUBSTITUTE
        )
        for sample in (actual, expected)
    )
    typical = (
        float(np.median(np.abs(expected[expected != 0]))) if expected.any() else 1 / _INFINITY_SUBSTITUTE
    )
    return np.sqrt(np.mean(((actual - expected) / np.maximum(np.abs(expected), typical)) ** 2, axis=-1))


def are_samples_equal(actual: Array, expected: Array) -> Any:
    return measure_distance(actual, expected) <= tolerances.SAMPLE_EQUALITY


def find_equal_samples(samples: Array, rows: Array | list[int], expected: Array) -> list[int]:
    """Those of `rows` whose sample equals `expected`. One column rules most of them out."""
    candidates, column = np.asarray(rows, np.int64), np.abs(expected).argmax()
    if expected[column] and np.isfinite(expected).all():
        limit = 2 * math.sqrt(SAMPLE_SIZE) * tolerances.SAMPLE_EQUALITY * abs(expected[column])
        candidates = candidates[np.abs(samples[candidates, column] - expected[column]) <= limit]
    return candidates[are_samples_equal(samples[candidates], expected)].tolist() if candidates.size else []


def measure_magnitude(values: Array) -> float:
    """The root mean square of the finite values."""
    finite = values[np.isfinite(values)]
    return math.sqrt(float(finite @ finite) / finite.size) if finite.size else 0.0
