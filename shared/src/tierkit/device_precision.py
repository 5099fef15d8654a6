"""Measurement of the present device's float32 layers against float64 on the host."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from tierkit.mindspore_setup import use_execution_mode
from tierkit.mindspore_support.private_api import discard_pending_errors
from tierkit.mindspore_support.tensors import view_tensor
from tierkit.models.arrays import measure_difference
from tierkit.models.precision import DevicePrecision
from tierkit.state import preserve_generators

_WIDTH, _STEP_COUNT = 16, 4
_FLOAT32_TARGETS = ("CPU",)  # where a larger error is a wrong kernel, which must widen no tolerance
_Array = NDArray[Any]
_Generate = Callable[..., _Array]


def measure_device_precision() -> DevicePrecision:
    """Measured once for each device in a process."""
    target = ms.get_context("device_target")
    return DevicePrecision() if target in _FLOAT32_TARGETS else _measure_device(target)


@functools.cache
def _measure_device(_device_target: str) -> DevicePrecision:
    generator, errors = np.random.default_rng(0), {}

    def generate_array(*shape: int) -> _Array:
        return generator.standard_normal(shape, np.float32)

    runs = {"matmul": _run_dense, "convolution": _run_convolution, "recurrent": _run_lstm}
    with preserve_generators(), use_execution_mode("pynative"):
        for family, run_layer in runs.items():
            with suppress(RuntimeError, TypeError):  # a check that needs the kernel reports its absence
                actual, expected = run_layer(generate_array)
                error = measure_difference(view_tensor(actual), expected).relative_l2
                errors[family] = error if math.isfinite(error) else 1.0
            discard_pending_errors()
    return DevicePrecision(errors)


def _run_dense(generate_array: _Generate) -> tuple[Any, _Array]:
    x, weight = generate_array(_WIDTH, _WIDTH), generate_array(_WIDTH, _WIDTH)
    layer = nn.Dense(_WIDTH, _WIDTH, ms.Tensor(weight), has_bias=False)
    return layer(ms.Tensor(x)), x.astype(np.float64) @ weight.T


def _run_convolution(generate_array: _Generate) -> tuple[Any, _Array]:
    x, weight = generate_array(1, _WIDTH, 6, 6), generate_array(_WIDTH, _WIDTH, 3, 3)
    layer = nn.Conv2d(_WIDTH, _WIDTH, 3, pad_mode="valid", weight_init=ms.Tensor(weight))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (2, 3))  # type: ignore[call-overload]
    return layer(ms.Tensor(x)), np.einsum("ncyxij,ocij->noyx", windows, weight)


def _run_lstm(generate_array: _Generate) -> tuple[Any, _Array]:
    x, layer = generate_array(_STEP_COUNT, 2, _WIDTH), nn.LSTM(_WIDTH, _WIDTH, has_bias=False)
    input_weight, hidden_weight = (generate_array(4 * _WIDTH, _WIDTH) / np.float32(4) for _ in range(2))
    layer.weight_ih_l0.set_data(ms.Tensor(input_weight))
    layer.weight_hh_l0.set_data(ms.Tensor(hidden_weight))
    hidden = cell = np.zeros((2, _WIDTH))
    for step in x.astype(np.float64):
        gates = step @ input_weight.T + hidden @ hidden_weight.T
        input_gate, forget_gate, _, output_gate = np.split(1 / (1 + np.exp(-gates)), 4, axis=1)
        cell = forget_gate * cell + input_gate * np.tanh(np.split(gates, 4, axis=1)[2])
        hidden = output_gate * np.tanh(cell)
    return layer(ms.Tensor(x))[0][-1], hidden
