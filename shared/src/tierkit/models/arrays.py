"""The distance of an array from its reference. The caller decides which distance is too large."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Elements measured at a time: the temporaries stay in the CPU's cache, whatever the arrays' size.
_CHUNK_SIZE = 1 << 16


@dataclass(frozen=True)
class Difference:
    """A NaN or infinity on one side makes `max_abs` infinite; the same one on both sides is only counted."""

    max_abs: float
    scale: float
    """The reference's largest finite magnitude."""
    relative_l2: float
    cosine: float
    non_finite: int
    """How many elements are NaN or infinite on either side."""

    @property
    def relative(self) -> float:
        """The largest error over the reference's largest magnitude."""
        return _compute_ratio(self.max_abs, self.scale)

    def __str__(self) -> str:
        return f"max abs {self.max_abs:.2g}, relative {self.relative:.2g}"


def measure_difference(actual: ArrayLike, reference: ArrayLike) -> Difference:
    """Measure two arrays of the same shape in one pass."""
    if np.shape(actual) != np.shape(reference):
        raise ValueError(f"shape {np.shape(actual)} differs from the reference's {np.shape(reference)}")
    flat_actual, flat_reference = np.ravel(actual), np.ravel(reference)
    if flat_actual.dtype == flat_reference.dtype == np.float32 and flat_actual.size > _CHUNK_SIZE:
        with np.errstate(all="ignore"):
            if result := _measure_in_float32(flat_actual, flat_reference):
                return result
    max_abs = scale = error_squares = actual_squares = reference_squares = product = 0.0
    non_finite = 0
    for start in range(0, flat_actual.size, _CHUNK_SIZE):
        a = flat_actual[start : start + _CHUNK_SIZE].astype(np.float64)
        r = flat_reference[start : start + _CHUNK_SIZE].astype(np.float64)
        finite = np.isfinite(a) & np.isfinite(r)
        if not finite.all():
            non_finite += int((~finite).sum())
            if not np.array_equal(a[~finite], r[~finite], equal_nan=True):
                max_abs = error_squares = math.inf
            a, r = np.where(finite, a, 0), np.where(finite, r, 0)
        error = a - r
        max_abs = max(max_abs, error.max(), -error.min())
        scale = max(scale, r.max(), -r.min())
        error_squares += float(error @ error)
        actual_squares += float(a @ a)
        reference_squares += float(r @ r)
        product += float(a @ r)
    norms = math.sqrt(actual_squares) * math.sqrt(reference_squares)
    cosine = product / norms if norms else float(error_squares == 0)
    relative_l2 = math.sqrt(_compute_ratio(error_squares, reference_squares))
    return Difference(float(max_abs), float(scale), relative_l2, float(cosine), non_finite)


def _measure_in_float32(actual: NDArray[Any], reference: NDArray[Any]) -> Difference | None:
    """Several times faster than in float64. None for values that float32 cannot square and sum well."""
    max_abs = scale = error_squares = actual_squares = reference_squares = 0.0
    buffer = np.empty(_CHUNK_SIZE, np.float32)
    for start in range(0, actual.size, _CHUNK_SIZE):
        a, r = actual[start : start + _CHUNK_SIZE], reference[start : start + _CHUNK_SIZE]
        error = np.subtract(a, r, out=buffer[: a.size])
        error_squares += float(error.dot(error))
        actual_squares += float(a.dot(a))
        reference_squares += float(r.dot(r))
        max_abs = max(max_abs, float(error.max()), -float(error.min()))
        scale = max(scale, float(r.max()), -float(r.min()))
    ordinary = 1e-12 < scale < 1e12 and (max_abs == 0 or max_abs > 1e-15) and math.isfinite(error_squares)
    if not (ordinary and 0.01 < actual_squares / reference_squares < 100):
        return None
    actual_norm, reference_norm = math.sqrt(actual_squares), math.sqrt(reference_squares)
    cosine = 1 - (error_squares - (actual_norm - reference_norm) ** 2) / (2 * actual_norm * reference_norm)
    return Difference(
        max_abs, scale, math.sqrt(error_squares / reference_squares), min(max(cosine, -1), 1), 0
    )


@dataclass(frozen=True)
class MismatchCount:
    mismatched_count: int
    element_count: int
    worst_index: tuple[int, ...]
    actual: Any
    expected: Any

    def __str__(self) -> str:
        return (
            f"{self.mismatched_count:,} of {self.element_count:,} elements differ, most at index "
            f"{self.worst_index}: {self.actual!s} against {self.expected!s}"
        )


def count_mismatches(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> MismatchCount:
    """Count the elements whose error exceeds `tolerance` times the root mean square of `expected`."""
    dtype = np.result_type(actual, expected, np.float32)
    with np.errstate(all="ignore"):
        errors = np.atleast_1d(np.abs(actual.astype(dtype, copy=False) - expected.astype(dtype, copy=False)))
        is_undefined = np.isnan(errors)
        if is_undefined.any():  # equal non-finite values match
            is_equal = np.atleast_1d((actual == expected) | (np.isnan(actual) & np.isnan(expected)))
            errors[is_undefined] = np.where(is_equal[is_undefined], 0, np.inf)
        finite = np.abs(expected[np.isfinite(expected)]).astype(np.float64)
        limit = tolerance * math.sqrt(finite @ finite / max(finite.size, 1))
    index = tuple(map(int, np.unravel_index(errors.argmax(), actual.shape)))
    return MismatchCount(int((errors > limit).sum()), actual.size, index, actual[index], expected[index])


def _compute_ratio(part: float, total: float) -> float:
    if total:
        return part / total
    return math.inf if part else 0.0
