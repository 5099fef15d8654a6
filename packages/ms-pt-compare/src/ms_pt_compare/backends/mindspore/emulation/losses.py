"""Loss functions."""

from typing import Any

import numpy as np
from mindspore import mint, ops

from ms_pt_compare.backends.mindspore.emulation.indexing import list_positions, select_where, take_positions
from ms_pt_compare.backends.mindspore.emulation.table import register_operator, to_tensor


def _reduce_losses(losses: Any, reduction: str) -> Any:
    return {
        "none": lambda: losses,
        "mean": losses.mean,
        "sum": losses.sum,
        "batchmean": lambda: losses.sum() / len(losses),
    }[reduction]()


@register_operator("F.log_softmax")
def compute_log_softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> Any:
    axis = int(input.ndim not in (0, 1, 3)) if dim is None else dim
    shifted = input.astype(dtype or input.dtype) - to_tensor(
        input.asnumpy().max(axis, keepdims=True), dtype or input.dtype
    )
    return shifted - ops.log(mint.sum(ops.exp(shifted), axis, True))


@register_operator("F.nll_loss")
def compute_nll_loss(
    input: Any, target: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    return _compute_class_loss(input, target, weight, ignore_index, reduction, 0.0)


@register_operator("F.cross_entropy")
def compute_cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    axis = min(input.ndim - 1, 1)
    logs = compute_log_softmax(input, axis)
    if not target.is_floating_point():
        return _compute_class_loss(logs, target, weight, ignore_index, reduction, label_smoothing)
    probabilities = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    return _reduce_losses(-(_weight_classes(logs, weight) * probabilities).sum(axis), reduction)


def _weight_classes(logs: Any, weight: Any) -> Any:
    return logs if weight is None else logs * weight.reshape(-1, *(1,) * (logs.ndim - 2))


def _compute_class_loss(
    logs: Any, target: Any, weight: Any, ignore_index: int, reduction: str, smoothing: float
) -> Any:
    axis, is_used = min(logs.ndim - 1, 1), target.asnumpy() != ignore_index
    labels, logs = np.where(is_used, target.asnumpy(), 0), _weight_classes(logs, weight)
    positions = np.take_along_axis(list_positions(logs), np.expand_dims(labels, axis), axis).squeeze(axis)
    losses = -take_positions(logs, positions)
    if smoothing:
        losses = losses * (1 - smoothing) - logs.mean(axis) * smoothing
    losses = select_where(to_tensor(is_used), losses, 0.0)
    if reduction != "mean":
        return _reduce_losses(losses, reduction)
    return losses.sum() / to_tensor(
        (is_used * (1 if weight is None else weight.asnumpy()[labels])).sum(), logs.dtype
    )


@register_operator("F.mse_loss")
def compute_mse_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _reduce_losses((input - target) ** 2, reduction)


@register_operator("F.l1_loss")
def compute_l1_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _reduce_losses(ops.abs(input - target), reduction)


@register_operator("F.kl_div")
def compute_kl_divergence(input: Any, target: Any, reduction: str = "mean", log_target: bool = False) -> Any:
    losses = ops.exp(target) * (target - input) if log_target else mint.xlogy(target, target) - target * input
    return _reduce_losses(losses, reduction)
