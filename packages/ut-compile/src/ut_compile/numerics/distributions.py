"""Comparison of random runs by their distributions."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ut_compile.numerics.values import (
    Difference,
    Value,
    ValueKey,
    Values,
    describe_structure_mismatch,
    describe_values,
    get_tolerance,
    measure_distance,
)

_STANDARD_ERRORS = 8  # no false alarm among millions of elements


def compare_distributions(
    actual: Iterable[Values], reference: Iterable[Values], precision: str
) -> list[Difference]:
    """Compare random runs by each element's mean. An element that is not random must match as usual."""
    actual_values, expected = _compute_moments(actual), _compute_moments(reference)
    differences = []
    for key in (key for key in expected if key in actual_values):
        if mismatch := describe_structure_mismatch(actual_values[key].first, expected[key].first):
            differences.append(Difference(key, math.inf, 0, mismatch))
            continue
        mean, other = expected[key].mean, actual_values[key].mean
        error = _STANDARD_ERRORS * np.sqrt(
            actual_values[key].variance_of_mean + expected[key].variance_of_mean
        )
        # Move each mean towards the reference's by as much as sampling error explains.
        unexplained = np.where(np.abs(other - mean) <= error, mean, other)
        size, tolerance = measure_distance(unexplained, mean), get_tolerance(expected[key].first, precision)
        if size > tolerance:
            differences.append(
                Difference(
                    key, size, tolerance, f"in the mean of random draws, {describe_values(other, mean)}"
                )
            )
    return differences


class _Moments:
    """Welford's running mean and variance."""

    def __init__(self, first: Value):
        self.first = first
        self.count = 0
        self.mean = np.zeros(first.array.shape)
        self._squares = np.zeros(first.array.shape)

    def add_sample(self, array: NDArray[Any]) -> None:
        self.count += 1
        with np.errstate(invalid="ignore"):
            step = array - self.mean
            self.mean += step / self.count
            self._squares += step * (array - self.mean)

    @property
    def variance_of_mean(self) -> NDArray[Any]:
        return self._squares / (self.count * max(self.count - 1, 1))


def _compute_moments(runs: Iterable[Values]) -> dict[ValueKey, _Moments]:
    """The moments of the real values that have the same shape in every run."""
    moments: dict[ValueKey, _Moments] = {}
    count = 0
    for values in runs:
        count += 1
        for key, value in _list_real_values(values):
            if key not in moments:
                moments[key] = _Moments(value)
            if value.array.shape == moments[key].mean.shape:
                moments[key].add_sample(value.array)
    return {key: found for key, found in moments.items() if found.count == count}


def _list_real_values(values: Values) -> Iterator[tuple[ValueKey, Value]]:
    return ((key, value) for key, value in values.items() if value.array.dtype.kind in "biuf")
