"""Elementwise comparison of the values of two runs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierkit.models.arrays import measure_difference

Part = Literal["outputs", "state", "gradients"]
PYTHON_DTYPE = "python"  # the type of a value that is not a tensor
# Graph mode holds Python's floats in 32 bits, so float64 has almost the tolerance of float32.
TOLERANCES = {"float64": 1e-6, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}
MACHINE_EPSILONS = {"float64": 2.0**-23, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
NOISE_MARGIN = 8
_SAMPLE_SIZE = 4096


class ValueKey(NamedTuple):
    part: Part
    call: int
    name: str


@dataclass(frozen=True)
class Value:
    array: NDArray[Any]
    dtype: str


Values = Mapping[ValueKey, Value]


@dataclass(frozen=True)
class Difference:
    """A value that differs. `size` is infinite where no rounding can be the cause."""

    key: ValueKey
    size: float
    tolerance: float
    text: str


def find_differences(actual: Values, reference: Values, precision: str = "float32") -> list[Difference]:
    """The values that differ by more than the tolerance of their type, or of the net's `precision`."""
    differences = []
    for key in dict.fromkeys([*reference, *actual]):
        if mismatch := describe_structure_mismatch(actual.get(key), reference.get(key)):
            differences.append(Difference(key, math.inf, 0, mismatch))
            continue
        actual_values, expected = actual[key].array, reference[key].array
        size, tolerance = measure_distance(actual_values, expected), get_tolerance(reference[key], precision)
        if size > tolerance:
            differences.append(Difference(key, size, tolerance, describe_values(actual_values, expected)))
    return differences


def measure_distance(actual: NDArray[Any], reference: NDArray[Any]) -> float:
    """The largest error, each over its element's magnitude plus that of a typical element.

    Against the largest element instead, one mask of -1e9 would hide every other error.
    """
    if actual.shape != reference.shape:
        return math.inf
    if np.array_equal(actual, reference):
        return 0.0
    if actual.dtype.kind not in "biufc" or reference.dtype.kind not in "biufc":
        return math.inf
    min_distance = (
        0.0 if "f" in (actual.dtype.kind, reference.dtype.kind) else 2.0**-64
    )  # floats round integers
    common_dtype = np.result_type(actual, reference, np.float32)
    actual, reference = (
        actual.astype(common_dtype, copy=False).ravel(),
        reference.astype(common_dtype, copy=False).ravel(),
    )
    finite = np.isfinite(actual) & np.isfinite(reference)
    if not finite.all():
        if not np.array_equal(actual[~finite], reference[~finite], equal_nan=True):
            return math.inf
        actual, reference = actual[finite], reference[finite]
    magnitudes = np.abs(reference)
    typical = _estimate_typical_magnitude(magnitudes) or _estimate_typical_magnitude(np.abs(actual)) or 1.0
    with np.errstate(over="ignore"):
        return float((np.abs(actual - reference) / (magnitudes + typical)).max(initial=min_distance))


def measure_noise(
    differences: Iterable[Difference], perturb_array: Values, reference: Values
) -> dict[ValueKey, float]:
    """How far a rounding-sized perturbation moved each of the values that differ."""
    keys = (
        difference.key
        for difference in differences
        if difference.key in perturb_array and difference.key in reference
    )
    return {key: measure_distance(perturb_array[key].array, reference[key].array) for key in keys}


def filter_above_noise(
    differences: Iterable[Difference], noise: Mapping[ValueKey, float]
) -> list[Difference]:
    return [
        difference
        for difference in differences
        if difference.size == math.inf
        or difference.size > difference.tolerance + NOISE_MARGIN * noise.get(difference.key, 0)
    ]


def measure_nan_fraction(values: Values, part: Part) -> float:
    """The fraction of a part's elements that are NaN, and so cannot show a difference."""
    arrays = [value.array for key, value in values.items() if key.part == part]
    # A sum finds NaN without a temporary array.
    with np.errstate(all="ignore"):
        arrays_with_nan = [array for array in arrays if array.dtype.kind == "f" and np.isnan(array.sum())]
    return sum(int(np.isnan(array).sum()) for array in arrays_with_nan) / (
        sum(array.size for array in arrays) or 1
    )


def get_tolerance(value: Value, precision: str) -> float:
    if value.array.dtype.kind not in "fc":
        return 0.0
    return max(TOLERANCES.get(value.dtype, TOLERANCES["float32"]), TOLERANCES[precision])


def _estimate_typical_magnitude(magnitudes: NDArray[Any]) -> float:
    """Twice the lower quartile of what is not zero: about the median, but unaffected by a mask."""
    sample = magnitudes[:: magnitudes.size // _SAMPLE_SIZE | 1]
    sample = sample[sample > 0] if sample.any() else magnitudes[magnitudes > 0]
    return 2 * float(np.quantile(sample, 0.25)) if sample.size else 0.0


def describe_structure_mismatch(actual: Value | None, reference: Value | None) -> str | None:
    if actual is None or reference is None:
        return f"it is missing in {'graph' if actual is None else 'PyNative'} mode"
    if actual.array.shape != reference.array.shape:
        return f"its shape is {actual.array.shape} in graph mode and {reference.array.shape} in PyNative mode"
    if actual.dtype != reference.dtype and PYTHON_DTYPE not in (actual.dtype, reference.dtype):
        return f"its type is {actual.dtype} in graph mode and {reference.dtype} in PyNative mode"
    return None


def describe_values(actual: NDArray[Any], reference: NDArray[Any]) -> str:
    if actual.size == 1:
        return f"it is {actual.ravel()[0]!s} in graph mode and {reference.ravel()[0]!s} in PyNative mode"
    if not actual.any():
        return "it is all zeros in graph mode"
    if np.iscomplexobj(actual):
        actual, reference = (np.stack([array.real, array.imag]) for array in (actual, reference))
    return str(measure_difference(actual, reference))
