"""The decision whether two tensors match, in the same layout or in another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.layouts import Layout, find_candidate_layouts
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.schema.findings import ErrorMetrics
from tierkit.models.arrays import Difference, count_mismatches, measure_difference

MIN_MASK_MAGNITUDE = 50  # a tensor with larger values may be logits under an additive mask
MASK_THRESHOLD = -5e3  # -1e4, -1e9 and -inf all give a softmax weight of zero
# A tensor is two groups if no element lies between these fractions of the largest magnitude.
_SMALL_GROUP_LIMIT, _LARGE_GROUP_LIMIT = 0.25, 0.7
# Elements between these fractions of the largest magnitude are invisible in the L2 error. A few are always
# the rounding of large terms, so they count only if they are many, and most of them differ.
_TINY_RANGE = (1e-9, 1e-4)
_MIN_TINY_FRACTION, _MIN_DIFFERING_FRACTION, _TINY_RELATIVE_ERROR = 0.1, 0.5, 0.05


@dataclass(frozen=True)
class TensorComparison:
    is_match: bool
    error: ErrorMetrics | None = None
    """None if the shapes differ."""
    error_ratio: float = math.inf
    """The error over its tolerance."""
    tolerance: float = 0.0
    layout: Layout | None = None
    is_informative: bool = False
    """False where a match proves little: wrong code often gives the right zeros, or the right argmax."""
    reference_has_nan: bool = False
    ignores_padding: bool = False
    """The positions that the attention mask excludes differ, and were left out."""

    @property
    def exceeds_drift_limit(self) -> bool:
        return self.error_ratio > tolerances.DRIFT_RATIO

    @property
    def is_large_error(self) -> bool:
        return self.error_ratio > tolerances.LARGE_ERROR_RATIO

    def scale_tolerance(self, multiplier: float) -> TensorComparison:
        """`error_ratio` stays relative to the base tolerance, to which the thresholds on it refer."""
        return replace(self, is_match=self.error_ratio <= multiplier, tolerance=self.tolerance * multiplier)


SHAPE_MISMATCH = TensorComparison(is_match=False)


def to_error_metrics(difference: Difference) -> ErrorMetrics:
    return ErrorMetrics(difference.max_abs, difference.relative, difference.relative_l2, difference.cosine)


def compute_deciding_error(error: Difference | ErrorMetrics) -> float:
    """The value that is compared with a tolerance."""
    return max(error.relative_l2, error.relative / tolerances.MAX_ERROR_MULTIPLIER)


def describe_mismatch(actual: Array, expected: Array, tolerance: float, error: ErrorMetrics | None) -> str:
    """The deciding error and its tolerance, the count of differing elements, and the worst index."""
    if error is None:
        return f"shape {actual.shape} against PyTorch's {expected.shape}"
    if not tolerance:
        text = "must be equal"
    elif error.relative_l2 > tolerance:
        text = f"relative L2 error {error.relative_l2:.2g} (tolerance {tolerance:.2g})"
    else:
        limit = tolerance * tolerances.MAX_ERROR_MULTIPLIER
        text = f"largest relative error {error.relative:.2g} (tolerance {limit:.2g})"
    return f"{text}; {count_mismatches(actual, expected, tolerance)}"


@dataclass(frozen=True)
class TensorComparator:
    rtol: float | None = None
    atol: float = 0.0
    min_tolerance: float = 0.0
    """For results that pass through a device's reduced-precision operators."""

    def adjust_tolerance(self, default: float) -> float:
        """An `rtol` above the default for a float32 layer tightens nothing."""
        default = max(default, self.min_tolerance)
        if self.rtol is None:
            return default
        return (
            max(self.rtol, default)
            if self.rtol >= tolerances.LAYER["float32"]
            else default * self.rtol / tolerances.LAYER["float32"]
        )

    def compare_tensors(
        self,
        actual: Array,
        expected: Array,
        dtype: str,
        *,
        multiplier: float = 1,
        allow_layouts: bool = False,
    ) -> TensorComparison:
        """`allow_layouts` also accepts a reshape or transposition, and another value for masked logits."""
        tolerance = (
            self.adjust_tolerance(tolerances.LAYER[dtype]) * multiplier if dtype in tolerances.LAYER else 0.0
        )
        comparison = SHAPE_MISMATCH
        if actual.shape == expected.shape:
            comparison = self._compare_elements(actual, expected, tolerance)
        if not allow_layouts:
            return comparison
        if comparison.is_large_error and comparison.error and tolerance and expected.min() < MASK_THRESHOLD:
            clamped = np.maximum(actual, MASK_THRESHOLD), np.maximum(expected, MASK_THRESHOLD)
            comparison = self._compare_elements(*clamped, tolerance)
        if comparison.is_large_error and actual.size == expected.size:
            for layout in find_candidate_layouts(actual, expected):
                rearranged = self._compare_elements(actual, layout.rearrange_array(expected), tolerance)
                if not rearranged.is_large_error:
                    return replace(rearranged, layout=layout)
        return comparison

    def _compare_elements(self, actual: Array, expected: Array, tolerance: float) -> TensorComparison:
        if np.iscomplexobj(actual) or np.iscomplexobj(expected):
            actual, expected = (np.stack([array.real, array.imag]) for array in (actual, expected))
        difference = measure_difference(actual, expected)
        ratio = self._compute_error_ratio(difference, tolerance)
        may_hide_errors = (
            tolerance and ratio <= tolerances.LARGE_ERROR_RATIO and difference.scale > MIN_MASK_MAGNITUDE
        )
        if may_hide_errors and (is_small := _select_small_elements(actual, expected, difference.scale)).any():
            small_difference = measure_difference(actual[is_small], expected[is_small])
            if (small_ratio := self._compute_error_ratio(small_difference, tolerance)) > ratio:
                difference, ratio = small_difference, small_ratio
        return TensorComparison(
            is_match=ratio <= 1,
            error=to_error_metrics(difference),
            error_ratio=ratio,
            tolerance=tolerance,
            is_informative=bool(tolerance and difference.scale),
            reference_has_nan=bool(difference.non_finite and np.isnan(expected).any()),
        )

    def _compute_error_ratio(self, difference: Difference, tolerance: float) -> float:
        if difference.max_abs <= self.atol:
            return 0.0
        return compute_deciding_error(difference) / tolerance if tolerance else math.inf


def _select_small_elements(actual: Array, expected: Array, scale: float) -> Array:
    """The elements whose error would not show beside a mask, or beside a group of far larger elements."""
    magnitudes = np.abs(expected)
    is_small = magnitudes < scale * _SMALL_GROUP_LIMIT
    if (is_small | (magnitudes > scale * _LARGE_GROUP_LIMIT)).all():
        return is_small
    is_tiny = (magnitudes > scale * _TINY_RANGE[0]) & (magnitudes < scale * _TINY_RANGE[1])
    differs = np.abs(actual[is_tiny] - expected[is_tiny]) > magnitudes[is_tiny] * _TINY_RELATIVE_ERROR
    is_significant = is_tiny.mean() > _MIN_TINY_FRACTION and differs.mean() > _MIN_DIFFERING_FRACTION
    return is_tiny if is_significant else np.zeros_like(is_tiny)
