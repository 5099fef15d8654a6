"""Tensor constructors and random operators."""

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_pt_compare.backends.mindspore.emulation.table import register_operator, to_number, to_shape, to_tensor


def create_generator() -> np.random.Generator:
    """Seeded from NumPy's global generator, which the comparison seeds and restores."""
    return np.random.default_rng(np.random.randint(2**31))


@register_operator("mint.arange")
def create_range(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    start, end = (0, start) if end is None else (start, end)
    return to_tensor(np.arange(*map(to_number, (start, end, step))), dtype)


@register_operator("mint.linspace")
def create_linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None) -> Any:
    return to_tensor(np.linspace(*map(to_number, (start, end, steps))), dtype)


@register_operator("mint.full")
def create_full(size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    if isinstance(fill_value, ms.Tensor):
        return ops.broadcast_to(
            fill_value.astype(dtype or fill_value.dtype).reshape(()), to_shape((size,))
        ).copy()
    return to_tensor(np.full(to_shape((size,)), fill_value), dtype)


@register_operator("mint.full_like")
def create_full_like(input: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return create_full(input.shape, fill_value, dtype=dtype or input.dtype)


@register_operator("Tensor.new_full")
def create_new_full(input: Any, size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return create_full(size, fill_value, dtype=dtype or input.dtype)


@register_operator("mint.zeros_like")
def create_zeros_like(input: Any, *, dtype: Any = None) -> Any:
    return create_full_like(input, 0, dtype=dtype)


@register_operator("mint.ones_like")
def create_ones_like(input: Any, *, dtype: Any = None) -> Any:
    return create_full_like(input, 1, dtype=dtype)


@register_operator("clone")
def copy_tensor(input: Any) -> Any:
    return input * 1 if input.is_floating_point() or input.is_complex() else ms.Tensor(input.asnumpy().copy())


@register_operator("mint.rand")
def draw_uniform(*size: Any, generator: Any = None, dtype: Any = None) -> Any:
    return to_tensor(create_generator().random(to_shape(size), np.float32), dtype)


@register_operator("mint.randn")
def draw_standard_normal(*size: Any, generator: Any = None, dtype: Any = None) -> Any:
    return to_tensor(create_generator().standard_normal(to_shape(size), np.float32), dtype)


@register_operator("mint.rand_like")
def draw_uniform_like(input: Any, *, dtype: Any = None) -> Any:
    return draw_uniform(input.shape, dtype=dtype or input.dtype)


@register_operator("Tensor.uniform")
def draw_in_interval(input: Any, from_: float = 0, to: float = 1, generator: Any = None) -> Any:
    return draw_uniform_like(input) * (to - from_) + from_


@register_operator("mint.randn_like")
def draw_standard_normal_like(input: Any, *, dtype: Any = None) -> Any:
    return draw_standard_normal(input.shape, dtype=dtype or input.dtype)


@register_operator("mint.normal")
def draw_normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, generator: Any = None) -> Any:
    shapes = [value.shape for value in (mean, std) if isinstance(value, ms.Tensor)]
    return draw_standard_normal(np.broadcast_shapes(*shapes) if size is None else size) * std + mean


@register_operator("mint.randint")
def draw_integers(*args: Any, generator: Any = None, dtype: Any = None, **kwargs: Any) -> Any:
    size = kwargs.pop("size", None)
    bounds, size = (args[:-1], args[-1]) if size is None else (args, size)
    bounds = (*bounds, *(kwargs[name] for name in ("low", "high") if name in kwargs))
    low, high = map(to_number, (0, *bounds)[-2:])
    return to_tensor(create_generator().integers(low, high, to_shape((size,))), dtype)


@register_operator("mint.randint_like")
def draw_integers_like(input: Any, *bounds: Any, dtype: Any = None, **kwargs: Any) -> Any:
    return draw_integers(*bounds, size=input.shape, dtype=dtype or input.dtype, **kwargs)


@register_operator("mint.randperm")
def draw_permutation(n: Any, *, generator: Any = None, dtype: Any = ms.int64) -> Any:
    return to_tensor(create_generator().permutation(to_number(n)), dtype)


@register_operator("bernoulli")
def draw_bernoulli(input: Any, *, generator: Any = None) -> Any:
    return (draw_uniform(input.shape) < input).astype(input.dtype)


@register_operator("multinomial")
def draw_multinomial(
    input: Any, num_samples: Any, replacement: bool = False, *, generator: Any = None
) -> Any:
    rows, random = input.asnumpy().astype(np.float64).reshape(-1, input.shape[-1]), create_generator()
    num_samples = to_number(num_samples)
    samples = [random.choice(len(row), num_samples, replacement, row / row.sum()) for row in rows]
    return to_tensor(np.reshape(samples, (*input.shape[:-1], num_samples)))


@register_operator("F.dropout")
def drop_elements(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return _apply_mask(input, input.shape, p) if training and p else input


@register_operator("F.dropout2d")
def drop_channels(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return _apply_mask(input, (*input.shape[:-2], 1, 1), p) if training and p else input


def _apply_mask(input: Any, shape: tuple[int, ...], rate: float) -> Any:
    return input * ((draw_uniform(shape) >= rate).astype(input.dtype) / ((1 - rate) or math.inf))
