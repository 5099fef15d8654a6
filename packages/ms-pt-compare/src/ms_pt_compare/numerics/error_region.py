"""Where in a tensor the differences lie, if they have a pattern."""

import numpy as np

from ms_pt_compare.numerics.sampling import Array

_MIN_ERROR_FRACTION = 1e-3  # of the largest error; smaller ones are rounding
_MIN_DIFFERING_FRACTION = 0.5  # within the region; scattered errors have no pattern
_MAX_ELEMENT_COUNT = 1 << 22


def describe_error_region(actual: Array, expected: Array) -> str:
    """Such as "only at index 4 of axis 1, its last"; empty without a pattern."""
    if actual.shape != expected.shape or not 1 < actual.size <= _MAX_ELEMENT_COUNT:
        return ""
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(
            np.abs(actual.astype(np.complex128) - expected), posinf=float(np.finfo(np.float32).max)
        )
    differs = errors > errors.max() * _MIN_ERROR_FRACTION
    ranges, region_size = [], 1
    for axis, size in enumerate(differs.shape):
        indices = np.flatnonzero(differs.any(tuple(other for other in range(differs.ndim) if other != axis)))
        is_range = 0 < len(indices) < size and len(indices) == indices[-1] - indices[0] + 1
        region_size *= len(indices) if is_range else size
        if is_range:
            text = f"index {indices[0]}" if len(indices) == 1 else f"indices {indices[0]} to {indices[-1]}"
            ranges.append(f"{text} of axis {axis}{', its last' if indices[0] == size - 1 else ''}")
    has_pattern = ranges and differs.sum() >= max(region_size * _MIN_DIFFERING_FRACTION, 2)
    return f"only at {' and '.join(ranges)}" if has_pattern else ""
