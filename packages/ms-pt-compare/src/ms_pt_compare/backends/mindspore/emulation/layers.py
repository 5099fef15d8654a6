"""Activations and normalization, and the `mint.nn` cells that call a kernel without going through a
function."""

import math
from collections.abc import Callable
from typing import Any

from mindspore import mint, ops

from ms_pt_compare.backends.mindspore.emulation import creation, indexing, losses, windows
from ms_pt_compare.backends.mindspore.emulation.indexing import select_where
from ms_pt_compare.backends.mindspore.emulation.table import OPERATORS, register_operator, repeat_setting


def _register_activation(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`function` takes `inplace` last, and ignores it."""

    def add_to_table(function: Callable[..., Any]) -> Callable[..., Any]:
        def apply_activation(input: Any, *args: Any, **kwargs: Any) -> Any:
            is_in_place = kwargs.get("inplace") or (args and args[-1] is True)
            return (
                input.copy_(function(input * 1, *args, **kwargs))
                if is_in_place
                else function(input, *args, **kwargs)
            )

        return register_operator(name)(apply_activation)

    return add_to_table


@register_operator("F.gelu")
def apply_gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":  # through a sigmoid, because tanh is inexact on CPU
        return input * ops.sigmoid(2 * math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input))
    return input * 0.5 * (1 + ops.erf(input / math.sqrt(2)))


@_register_activation("F.leaky_relu")
def apply_leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return ops.relu(input) - ops.relu(-input) * negative_slope


@_register_activation("F.elu")
def apply_elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return ops.relu(input) + ops.expm1(-ops.relu(-input)) * alpha


@_register_activation("F.hardtanh")
def apply_hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return mint.clamp(input, min_val, max_val)


@_register_activation("F.threshold")
def apply_threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Any:
    return select_where(input > threshold, input, float(value))


@register_operator("F.softplus")
def apply_softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = input * beta
    return select_where(
        scaled > threshold, input, (ops.relu(scaled) + ops.log1p(ops.exp(-ops.abs(scaled)))) / beta
    )


_register_activation("F.relu6")(lambda input, inplace=False: mint.clamp(input, 0, 6))
_register_activation("F.relu")(lambda input, inplace=False: ops.relu(input))
_register_activation("F.silu")(lambda input, inplace=False: input * ops.sigmoid(input))
register_operator("F.logsigmoid")(lambda input: -apply_softplus(-input))
register_operator("F.mish")(lambda input: input * (2 * ops.sigmoid(2 * apply_softplus(input)) - 1))


def _apply_affine(values: Any, weight: Any, bias: Any, shape: tuple[int, ...]) -> Any:
    values = values if weight is None else values * weight.reshape(shape)
    return values if bias is None else values + bias.reshape(shape)


@register_operator("F.layer_norm")
def normalize_layer(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    shape = repeat_setting(normalized_shape, 1)
    if input.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape is {shape}, and the input has shape {input.shape}")
    axes = tuple(range(-len(shape), 0))
    deviations = input - mint.mean(input, axes, True)
    return _apply_affine(
        deviations / ops.sqrt(mint.mean(deviations * deviations, axes, True) + eps), weight, bias, shape
    )


@register_operator("F.batch_norm")
def normalize_batch(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    shape, axes = (1, -1, *(1,) * (input.ndim - 2)), (0, *range(2, input.ndim))
    mean, variance = running_mean, running_var
    if training:
        mean, count = mint.mean(input, axes), input.size // input.shape[1]
        variance = mint.mean((input - mean.reshape(shape)) ** 2, axes)
        for running, value in ((running_mean, mean), (running_var, variance * count / max(count - 1, 1))):
            if running is not None:
                ops.assign(running, ops.stop_gradient(running + (value - running) * momentum))
    return _apply_affine(
        (input - mean.reshape(shape)) / ops.sqrt(variance.reshape(shape) + eps), weight, bias, shape
    )


def _construct_batch_norm(cell: Any, input: Any) -> Any:
    momentum = cell.momentum
    if cell.training and cell.track_running_stats and momentum is None:
        raise RuntimeError("Unsupported op [BatchNormExt] on CPU with a cumulative average")
    is_training = cell.training or cell.running_mean is None
    return normalize_batch(
        input, cell.running_mean, cell.running_var, cell.weight, cell.bias, is_training, momentum, cell.eps
    )


def _construct_convolution(cell: Any, input: Any) -> Any:
    padding, rank = cell.padding, cell.weight.ndim - 2
    if cell.padding_mode != "zeros":
        sizes = [size for size in reversed(repeat_setting(padding, rank)[-rank:]) for _ in range(2)]
        input, padding = indexing.pad_tensor(input, sizes, cell.padding_mode), 0
    stride, dilation = (repeat_setting(value, rank)[-rank:] for value in (cell.stride, cell.dilation))
    return OPERATORS[f"mint.nn.functional.conv{rank}d"](
        input, cell.weight, cell.bias, stride, padding, dilation, cell.groups
    )


def _construct_transposed_convolution(cell: Any, input: Any, output_size: Any = None) -> Any:
    if output_size is not None:
        raise RuntimeError("Unsupported op [ConvTranspose2D] on CPU with an output_size")
    settings = cell.stride, cell.padding, cell.output_padding, cell.groups, cell.dilation
    return windows.convolve_transposed(input, cell.weight, cell.bias, *settings)


def _register_cell(class_name: str, function: Callable[..., Any], *attributes: str) -> None:
    """The cell calls `function` with its inputs, and then with these attributes."""
    register_operator(f"mint.nn.{class_name}.construct")(
        lambda cell, *args, **kwargs: function(
            *args, *kwargs.values(), *(getattr(cell, name) for name in attributes)
        )
    )


for _rank in (1, 2, 3):
    register_operator(f"mint.nn.Conv{_rank}d.construct")(_construct_convolution)
    register_operator(f"mint.nn.BatchNorm{_rank}d.construct")(_construct_batch_norm)
register_operator("mint.nn.ConvTranspose2d.construct")(_construct_transposed_convolution)
register_operator("mint.nn.GELU.construct")(
    lambda cell, input: apply_gelu(input, getattr(cell, "approximate", "none"))
)
_WINDOW = ("kernel_size", "stride", "padding")
_register_cell("LayerNorm", normalize_layer, "normalized_shape", "weight", "bias", "eps")
_register_cell(
    "Embedding", indexing.look_up_rows, "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq"
)
_register_cell("Dropout", creation.drop_elements, "p", "training")
_register_cell("Dropout2d", creation.drop_channels, "p", "training")
_register_cell(
    "AvgPool2d", windows.pool_average, *_WINDOW, "ceil_mode", "count_include_pad", "divisor_override"
)
_register_cell("MaxPool2d", windows.pool_maximum, *_WINDOW, "dilation", "ceil_mode", "return_indices")
_register_cell("Unfold", windows.unfold_image, "kernel_size", "dilation", "padding", "stride")
_register_cell("LogSoftmax", losses.compute_log_softmax, "dim")
_register_cell("ReLU6", lambda input: mint.clamp(input, 0, 6))
_register_cell("LogSigmoid", lambda input: -apply_softplus(-input))
_register_cell(
    "CrossEntropyLoss", losses.compute_cross_entropy, "weight", "ignore_index", "reduction", "label_smoothing"
)
_register_cell("NLLLoss", losses.compute_nll_loss, "weight", "ignore_index", "reduction")
_register_cell("MSELoss", losses.compute_mse_loss, "reduction")
_register_cell("L1Loss", losses.compute_l1_loss, "reduction")
