"""Test weights under which every layer affects the output.

Default initial values hide defects: a new normalization layer is the identity, a new bias is zero, and a
branch scaled by 1e-6 contributes nothing.
"""

import math
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierkit.models.noise import fill_with_noise, generate_noise

_SCALE_SPREAD = 0.4  # keeps a scale positive, and far enough from 1 to show when it is omitted
_MIN_GAIN = 0.3
_SLOPE = 0.25  # PReLU's default
_OFFSET_STD = 0.2
_UNKNOWN_STD = 0.5


class WeightRole(Enum):
    MATRIX = auto()
    EMBEDDING = auto()
    SCALE = auto()
    """A normalization layer's weight, or a running variance."""
    OFFSET = auto()
    """A bias, or a running mean."""
    SLOPE = auto()
    UNKNOWN = auto()
    """Inferred from the shape and from the values that the array holds."""


def fill_test_weight(values: NDArray[Any], role: WeightRole, seed: int) -> None:
    """Fill a contiguous float32 array, so that its layer keeps a signal of magnitude 1 at about that."""
    is_gain = role is WeightRole.UNKNOWN and bool((values > 0).all())
    if is_gain:  # or a temperature, or an exponent: it keeps its sign, and its magnitude unless that is tiny
        values[...] = _generate_scales(values.shape, seed) * np.maximum(values, _MIN_GAIN)
    elif role in (WeightRole.SCALE, WeightRole.SLOPE):
        values[...] = (_SLOPE if role is WeightRole.SLOPE else 1) * _generate_scales(values.shape, seed)
    elif role is WeightRole.MATRIX or (role is WeightRole.UNKNOWN and values.squeeze().ndim > 1):
        has_rows = values.ndim > 1 and len(values) > 1
        fan_in = math.prod(values.shape[1:]) if has_rows else values.size
        fill_with_noise(values, seed, max(fan_in, 1) ** -0.5)
    else:
        standard_deviations = {WeightRole.EMBEDDING: 1.0, WeightRole.OFFSET: _OFFSET_STD}
        fill_with_noise(values, seed, standard_deviations.get(role, _UNKNOWN_STD))


def _generate_scales(shape: tuple[int, ...], seed: int) -> NDArray[Any]:
    return 1 + _SCALE_SPREAD * np.tanh(generate_noise(shape, seed))
