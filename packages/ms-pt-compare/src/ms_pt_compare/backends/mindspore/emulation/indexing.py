"""Operators that select, repeat, order or scatter elements. Indices have no gradient, so NumPy computes
them."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint, ops

from ms_pt_compare.backends.mindspore.emulation.table import (
    CONDITIONS,
    register_operator,
    repeat_setting,
    take_indices,
    to_shape,
    to_tensor,
)


def list_positions(tensor: Any) -> Any:
    """Each element's index in the flattened tensor."""
    return np.arange(tensor.size).reshape(tensor.shape)


def take_positions(tensor: Any, positions: Any) -> Any:
    if not positions.size:
        return to_tensor(np.zeros(positions.shape), tensor.dtype)
    return take_indices(tensor.reshape(-1), positions.ravel(), 0).reshape(positions.shape)


def put_values(tensor: Any, positions: Any, values: Any, *, accumulate: bool = False) -> Any:
    """A copy of `tensor` with `values`, of the shape of `positions`, at those positions."""
    if not positions.size:
        return tensor
    values = values.astype(tensor.dtype) if isinstance(values, ms.Tensor) else to_tensor(values, tensor.dtype)
    values = (
        values.reshape(-1)
        if values.size == positions.size
        else values.broadcast_to(positions.shape).reshape(-1)
    )
    if accumulate:
        segments = ms.Tensor(positions.ravel().astype(np.int32))
        return tensor + ops.unsorted_segment_sum(values, segments, tensor.size).reshape(tensor.shape)
    sources = np.arange(tensor.size)
    sources[positions.ravel()] = tensor.size + np.arange(positions.size)
    return take_positions(ops.cat([tensor.reshape(-1), values]), sources.reshape(tensor.shape))


def _is_matrix_mask(item: Any) -> bool:
    return isinstance(item, ms.Tensor) and item.dtype == ms.bool_ and item.ndim > 1


@register_operator("Tensor.__getitem__")
def select_masked(input: Any, index: tuple[Any, ...]) -> Any:
    """On CPU, `x[mask, :]` counts a mask of several axes as one axis."""
    items = tuple(item.asnumpy() if isinstance(item, ms.Tensor) else item for item in index)
    return take_positions(input, list_positions(input)[items])


CONDITIONS["Tensor.__getitem__"] = lambda _, index: type(index) is tuple and any(map(_is_matrix_mask, index))


@register_operator("mint.stack")
def stack_tensors(tensors: Any, dim: int = 0) -> Any:
    return mint.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@register_operator("index_select")
def select_indices(input: Any, dim: int, index: Any) -> Any:
    return take_indices(input, index.asnumpy().reshape(-1), dim)


@register_operator("take")
def take_elements(input: Any, index: Any) -> Any:
    return take_positions(input, index.asnumpy() % input.size)


@register_operator("roll", "ops.roll")
def roll_elements(input: Any, shifts: Any, dims: Any = None) -> Any:
    return take_positions(input, np.roll(list_positions(input), shifts, dims))


@register_operator("Tensor.repeat")
def tile_tensor(input: Any, *sizes: Any, repeats: Any = None) -> Any:
    return mint.tile(input, to_shape(sizes or (repeats,)))


@register_operator("repeat_interleave")
def repeat_elements(input: Any, repeats: Any, dim: int | None = None, output_size: Any = None) -> Any:
    input, axis = (input.reshape(-1), 0) if dim is None else (input, dim)
    counts = repeats.asnumpy() if isinstance(repeats, ms.Tensor) else repeats
    return take_indices(input, np.repeat(np.arange(input.shape[axis]), counts), axis)


@register_operator("tril")
def keep_lower_triangle(input: Any, diagonal: int = 0) -> Any:
    return select_where(
        ms.Tensor(np.tri(input.shape[-2], input.shape[-1], diagonal, dtype=bool)),
        input,
        to_tensor(0, input.dtype),
    )


@register_operator("diag")
def convert_diagonal(input: Any, diagonal: int = 0) -> Any:
    if input.ndim == 2:
        return take_positions(input, np.diag(list_positions(input), diagonal))
    padded = ops.cat([to_tensor([0], input.dtype), input])
    return take_positions(padded, np.diag(list_positions(input) + 1, diagonal))


register_operator("mint.trace")(lambda input: convert_diagonal(input).sum())


@register_operator("mint.where", "ops.where")
def select_where(condition: Any, input: Any = None, other: Any = None) -> Any:
    if input is None:
        return tuple(map(to_tensor, np.nonzero(condition.asnumpy())))
    input, other = (
        value if isinstance(value, ms.Tensor) else to_tensor(value, _get_scalar_dtype(value, peer))
        for value, peer in ((input, other), (other, input))
    )
    dtype = (
        input.dtype
        if input.dtype == other.dtype
        else (to_tensor([0], input.dtype) + to_tensor([0], other.dtype)).dtype
    )
    input, other = input.astype(dtype), other.astype(dtype)
    positions = np.where(condition.asnumpy(), list_positions(input), list_positions(other) + input.size)
    return take_positions(ops.cat([input.reshape(-1), other.reshape(-1)]), positions)


def _get_scalar_dtype(value: Any, peer: Any) -> Any:
    can_adopt = isinstance(peer, ms.Tensor) and (peer.is_floating_point() or not isinstance(value, float))
    return peer.dtype if can_adopt else None


register_operator("Tensor.where")(lambda input, condition, y: select_where(condition, input, y))


@register_operator("nonzero")
def find_nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    return select_where(input) if as_tuple else to_tensor(np.argwhere(input.asnumpy()))


@register_operator("mint.argsort")
def compute_order(input: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    values = input.asnumpy().astype(np.float64)
    return to_tensor(np.argsort(-values if descending else values, dim, kind="stable"))


@register_operator("mint.sort")
def sort_elements(input: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return select_largest(input, input.shape[dim], dim, descending)


@register_operator("topk")
def select_largest(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    indices = compute_order(input, dim, largest).asnumpy().take(np.arange(k), dim)
    return take_positions(input, np.take_along_axis(list_positions(input), indices, dim)), to_tensor(indices)


@register_operator("unique")
def find_unique(
    input: Any,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    values, inverse, counts = np.unique(input.asnumpy(), return_inverse=True, return_counts=True, axis=dim)
    results = [to_tensor(values, input.dtype)]
    results += [to_tensor(inverse.reshape(input.shape if dim is None else -1))] if return_inverse else []
    results += [to_tensor(counts)] if return_counts else []
    return tuple(results) if len(results) > 1 else results[0]


@register_operator("mint.argmax")
def find_largest(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return to_tensor(input.asnumpy().argmax(dim, keepdims=keepdim))


@register_operator("mint.argmin")
def find_smallest(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return to_tensor(input.asnumpy().argmin(dim, keepdims=keepdim))


def _list_scatter_positions(input: Any, dim: int, index: Any) -> Any:
    coordinates = list(np.indices(index.shape))
    coordinates[dim] = index.asnumpy()
    return list_positions(input)[tuple(coordinates)]


@register_operator("scatter")
def scatter_values(
    input: Any, dim: int, index: Any, src: Any = None, *, value: Any = None, reduce: Any = None
) -> Any:
    values = value if src is None else src
    if isinstance(values, ms.Tensor):
        values = take_positions(values, list_positions(values)[tuple(map(slice, index.shape))])
    if reduce not in (None, "none", "add"):
        raise RuntimeError(f"Unsupported op [Scatter_{reduce}] on CPU")
    return put_values(input, _list_scatter_positions(input, dim, index), values, accumulate=reduce == "add")


@register_operator("scatter_add")
def add_scattered(input: Any, dim: int, index: Any, src: Any) -> Any:
    return scatter_values(input, dim, index, src, reduce="add")


@register_operator("index_add")
def add_at_indices(input: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    return put_values(
        input, list_positions(input).take(index.asnumpy(), dim), source * alpha, accumulate=True
    )


@register_operator("F.embedding", "ops.embedding")
def look_up_rows(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq:
        raise RuntimeError("Unsupported op [EmbeddingRenorm] on CPU")
    ids = input.asnumpy()
    if ids.size and not 0 <= ids.min() <= ids.max() < len(weight):
        raise IndexError(f"ids from {ids.min()} to {ids.max()} are out of range for {len(weight)} embeddings")
    rows = take_indices(weight, ids.ravel(), 0).reshape(*ids.shape, weight.shape[1])
    if padding_idx is None or not (is_padding := ids == padding_idx % len(weight)).any():
        return rows
    return select_where(ms.Tensor(is_padding[..., None]), ops.stop_gradient(rows), rows)


@register_operator("F.one_hot")
def encode_one_hot(tensor: Any, num_classes: int = -1) -> Any:
    ids = tensor.asnumpy()
    return to_tensor(
        ids[..., None] == np.arange(ids.max() + 1 if num_classes == -1 else num_classes), tensor.dtype
    )


@register_operator("F.pad")
def pad_tensor(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    sizes = [int(size) for size in repeat_setting(pad, 1)]
    for offset, (before, after) in enumerate(zip(sizes[::2], sizes[1::2], strict=True), 1):
        if not (before or after):
            continue
        axis, length = input.ndim - offset, input.shape[-offset]
        indices, widths = np.arange(max(-before, 0), length + min(after, 0)), (max(before, 0), max(after, 0))
        if mode == "constant":
            fill = np.full((*input.shape[:axis], 1, *input.shape[axis + 1 :]), value or 0)
            input, indices = (
                ops.cat([input, to_tensor(fill, input.dtype)], axis),
                np.pad(indices, widths, constant_values=length),
            )
        else:
            indices = np.pad(indices, widths, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))  # type: ignore[call-overload]
        input = take_indices(input, indices, axis)
    return input
