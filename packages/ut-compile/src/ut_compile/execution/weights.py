"""Replacement of constant or small weights, which would hide a difference, with test weights."""

import math
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from tierkit.mindspore_support.tensors import view_tensor, write_tensor
from tierkit.models.weights import WeightRole, fill_test_weight
from ut_compile.execution.arguments import is_float

_MEANS = ("moving_mean", "running_mean")
_VARIANCES = ("moving_variance", "running_var")
_MIN_GAIN = 0.7


def apply_test_weights(cells: list[nn.Cell], seed: int) -> None:
    """Replace the trainable parameters and running statistics that would hide a difference."""
    generator = np.random.default_rng(seed)
    for cell in cells:
        if isinstance(cell, nn.Optimizer):
            continue
        for name, parameter in cell.parameters_and_names(expand=False):
            if is_float(parameter) and (parameter.requires_grad or name in _MEANS + _VARIANCES):
                test_weight = generate_test_weight(view_tensor(parameter), generator)
                if test_weight is not None:
                    write_tensor(parameter, test_weight)


def generate_test_weight(array: NDArray[Any], generator: np.random.Generator) -> NDArray[Any] | None:
    """Test values for a parameter, or None if its own are suitable."""
    if not array.size:
        return None
    is_matrix = array.ndim > 1 and array.shape[0] > 1 and array.size > array.shape[0]
    first = array.flat[0]
    if first != array.flat[-1] or not (array == first).all():
        if not is_matrix:
            return None
        gain = math.sqrt(np.einsum("i,i", *[array.ravel().astype(np.float32, copy=False)] * 2) / len(array))
        return array / gain if 0 < gain < _MIN_GAIN else None
    # The array is constant. A nonzero vector is a gain, which keeps its sign.
    role = WeightRole.MATRIX if is_matrix else WeightRole.OFFSET if first == 0 else WeightRole.UNKNOWN
    values = np.full(array.shape, abs(first), np.float32)
    fill_test_weight(values, role, int(generator.integers(2**31)))
    return -values if first < 0 else values
