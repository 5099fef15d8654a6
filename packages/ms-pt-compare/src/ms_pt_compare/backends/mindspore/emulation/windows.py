"""Convolution, pooling and unfolding, for one to three spatial axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import mint, ops

from ms_pt_compare.backends.mindspore.emulation.indexing import list_positions, pad_tensor, put_values
from ms_pt_compare.backends.mindspore.emulation.table import (
    register_operator,
    repeat_setting,
    take_indices,
    to_tensor,
)


def _to_pad_sizes(paddings: Any) -> list[int]:
    """From a (before, after) pair for each axis to the order of `pad`."""
    return [size for pair in reversed(list(paddings)) for size in pair]


def _extract_windows(input: Any, kernel: Any, stride: Any, dilation: Any) -> Any:
    """(N, C, *spatial) to (N, C, kernel elements, *output spatial), without padding."""
    rank = len(kernel)
    extents = [step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True)]
    grid = np.arange(math.prod(input.shape[2:])).reshape(input.shape[2:])
    windows = np.lib.stride_tricks.sliding_window_view(grid, tuple(extents))
    windows = windows[tuple(slice(None, None, step) for step in (*stride, *dilation))]
    indices = np.moveaxis(windows.reshape(*windows.shape[:rank], -1), -1, 0)
    return take_indices(input.reshape(*input.shape[:2], -1), indices.ravel(), 2).reshape(
        *input.shape[:2], *indices.shape
    )


def _allow_unbatched(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    def call_function(input: Any, *args: Any, **kwargs: Any) -> Any:
        if input.ndim == rank + 2:
            return function(input, *args, **kwargs)
        return function(input.unsqueeze(0), *args, **kwargs).squeeze(0)

    return call_function


def convolve_tensor(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    kernel, rank = weight.shape[2:], weight.ndim - 2
    stride, dilation = repeat_setting(stride, rank), repeat_setting(dilation, rank)
    if input.shape[1] != weight.shape[1] * groups:
        raise ValueError(
            f"the input has {input.shape[1]} channels, and the weight needs {weight.shape[1] * groups}"
        )
    if padding == "same":
        totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
        paddings = [(total // 2, total - total // 2) for total in totals]
    else:
        paddings = [(size, size) for size in repeat_setting(0 if padding == "valid" else padding, rank)]
    windows = _extract_windows(pad_tensor(input, _to_pad_sizes(paddings)), kernel, stride, dilation)
    sizes = windows.shape[3:]
    columns = windows.reshape(len(input), groups, -1, math.prod(sizes))
    output = mint.matmul(weight.reshape(1, groups, len(weight) // groups, -1), columns).reshape(
        len(input), -1, *sizes
    )
    return output if bias is None else output + bias.reshape(-1, *(1,) * rank)


def convolve_transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """A convolution, with the flipped kernel, of the input with zeros between its elements."""
    rank, kernel, paddings = weight.ndim - 2, weight.shape[2:], []
    settings = [repeat_setting(value, rank) for value in (stride, padding, output_padding, dilation)]
    for axis, (step, crop, extra, spacing) in enumerate(zip(*settings, strict=True), 2):
        length, extent = input.shape[axis], spacing * (kernel[axis - 2] - 1)
        indices = np.full((length - 1) * step + 1, length)
        indices[::step] = np.arange(length)
        input = take_indices(pad_tensor(input, [0, 0] * (input.ndim - 1 - axis) + [0, 1]), indices, axis)
        weight = take_indices(weight, np.arange(kernel[axis - 2])[::-1], axis)
        paddings.append((extent - crop, extent - crop + extra))
    weight = (
        weight.reshape(groups, -1, *weight.shape[1:])
        .swapaxes(1, 2)
        .reshape(-1, len(weight) // groups, *kernel)
    )
    return convolve_tensor(pad_tensor(input, _to_pad_sizes(paddings)), weight, bias, 1, 0, dilation, groups)


def _pool_windows(
    input: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    fills: tuple[float, float],
) -> Any:
    """`fills` are the values of the padding, and of what `ceil_mode` adds beyond it."""
    rank = input.ndim - 2
    kernel, stride, padding, dilation = (
        repeat_setting(value, rank) for value in (kernel_size, stride or kernel_size, padding, dilation)
    )
    extras = []
    for length, size, step, margin, spacing in zip(
        input.shape[2:], kernel, stride, padding, dilation, strict=True
    ):
        span = length + 2 * margin - spacing * (size - 1) - 1
        extra = -span % step if ceil_mode else 0
        extras.append((0, extra if span + extra < length + margin else 0))  # a window starts inside the input
    input = pad_tensor(input, _to_pad_sizes(zip(padding, padding, strict=True)), value=fills[0])
    return _extract_windows(
        pad_tensor(input, _to_pad_sizes(extras), value=fills[1]), kernel, stride, dilation
    )


def pool_average(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    ones = to_tensor(np.ones((1, 1, *input.shape[2:])), input.dtype)
    counts = _pool_windows(ones, kernel_size, stride, padding, 1, ceil_mode, (count_include_pad, 0)).sum(2)
    return _pool_windows(input, kernel_size, stride, padding, 1, ceil_mode, (0, 0)).sum(2) / (
        divisor_override or counts
    )


def pool_maximum(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices:
        raise RuntimeError("Unsupported op [MaxPoolWithIndices] on CPU")
    return ops.max(
        _pool_windows(input, kernel_size, stride, padding, dilation, ceil_mode, (-math.inf,) * 2), 2
    )[0]


def pool_adaptive_average(input: Any, output_size: Any) -> Any:
    for axis, size in enumerate(repeat_setting(output_size, input.ndim - 2), 2):
        length = input.shape[axis]
        positions, bins = np.arange(length)[:, None], np.arange(size or length)
        members = (positions >= bins * length // len(bins)) & (
            positions < -(-(bins + 1) * length // len(bins))
        )
        averaging = to_tensor(members / members.sum(0), input.dtype)
        input = mint.matmul(input.swapaxes(axis, -1), averaging).swapaxes(axis, -1)
    return input


@register_operator("F.unfold")
def unfold_image(input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    windows = _pool_windows(input, kernel_size, stride, padding, dilation, False, (0, 0))
    return windows.reshape(len(input), -1, math.prod(windows.shape[3:]))


@register_operator("F.fold")
def fold_image(
    input: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    channel_count = input.shape[1] // math.prod(repeat_setting(kernel_size, 2))
    output = to_tensor(np.zeros((len(input), channel_count, *repeat_setting(output_size, 2))), input.dtype)
    # Position 0 collects the padding.
    positions = unfold_image(
        to_tensor(list_positions(output) + 1), kernel_size, dilation, padding, stride
    ).asnumpy()
    sums = put_values(pad_tensor(output.reshape(-1), [1, 0]), positions, input, accumulate=True)
    return sums[1:].reshape(output.shape)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "conv": convolve_tensor,
    "conv_transpose": convolve_transposed,
    "avg_pool": pool_average,
    "max_pool": pool_maximum,
    "adaptive_avg_pool": pool_adaptive_average,
}
for _rank in (1, 2, 3):
    for _name, _function in _FUNCTIONS.items():
        register_operator(f"F.{_name}{_rank}d")(_allow_unbatched(_function, _rank))
# A subclass of mint.nn.Conv2d may call the primitive that its base class stores.
register_operator("ops.auto_generate.Conv2DExt.__call__")(lambda _primitive, *args: convolve_tensor(*args))
