"""In-place Tensor methods. Each computes its result out of place, and assigns it: on CPU `copy_` does
not write through a view."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint, ops

from ms_pt_compare.backends.mindspore.emulation import arithmetic, creation, indexing
from ms_pt_compare.backends.mindspore.emulation.indexing import list_positions, put_values
from ms_pt_compare.backends.mindspore.emulation.table import register_operator, to_tensor


def _register_in_place(name: str, compute_result: Callable[..., Any]) -> None:
    def update_tensor(input: Any, *args: Any, **kwargs: Any) -> Any:
        if (result := compute_result(input, *args, **kwargs)) is not input:
            input[...] = result.astype(input.dtype)
        return input

    register_operator(name if "." in name else f"Tensor.{name}")(update_tensor)


def _draw_normal(input: Any, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    return creation.draw_normal(mean, std, input.shape)


def _draw_bernoulli(input: Any, p: Any = 0.5, *, generator: Any = None) -> Any:
    return creation.draw_uniform(input.shape) < p


def _draw_exponential(input: Any, lambd: float = 1, *, generator: Any = None) -> Any:
    return to_tensor(creation.create_generator().exponential(1 / lambd, input.shape))


def _fill_masked(input: Any, mask: Any, value: Any) -> Any:
    return put_values(input, list_positions(input)[np.broadcast_to(mask.asnumpy(), input.shape)], value)


def _scatter_masked(input: Any, mask: Any, source: Any) -> Any:
    positions = list_positions(input)[np.broadcast_to(mask.asnumpy(), input.shape)]
    return put_values(input, positions, source.reshape(-1)[: positions.size])


def _put_at_indices(input: Any, dim: int, index: Any, value: Any = None, **source: Any) -> Any:
    return put_values(input, list_positions(input).take(index.asnumpy(), dim), *source.values() or [value])


def _put_at_coordinates(input: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    positions = list_positions(input)[tuple(index.asnumpy() for index in indices)]
    return put_values(input, np.asarray(positions), values, accumulate=accumulate)


def _fill_diagonal(input: Any, fill_value: Any, wrap: bool = False) -> Any:
    is_diagonal = np.zeros(input.shape, bool)
    np.fill_diagonal(is_diagonal, True, wrap)
    return _fill_masked(input, ms.Tensor(is_diagonal), fill_value)


_RESULTS: dict[str, Callable[..., Any]] = {
    "zero_": creation.create_zeros_like,
    "fill_": lambda input, value: creation.create_full_like(input, value),
    "uniform_": creation.draw_in_interval,
    "normal_": _draw_normal,
    "bernoulli_": _draw_bernoulli,
    "exponential_": _draw_exponential,
    "masked_fill_": _fill_masked,
    "masked_scatter_": _scatter_masked,
    "index_copy_": _put_at_indices,
    "index_fill_": _put_at_indices,
    "index_put_": _put_at_coordinates,
    "index_add_": indexing.add_at_indices,
    "fill_diagonal_": _fill_diagonal,
    "scatter_": indexing.scatter_values,
    "scatter_add_": indexing.add_scattered,
    # The operand is a copy, because the backward pass needs its value from before the update.
    "addmm_": lambda input, *args, **kwargs: arithmetic.add_product(input * 1, *args, **kwargs),
    "clamp_": lambda input, min=None, max=None: mint.clamp(input * 1, min, max),
    **{
        f"{name}_": lambda input, name=name: getattr(ops, name)(input * 1)
        for name in ("floor", "log", "erfinv", "sign", "sigmoid", "tanh")
    },
    "F.relu_": lambda input: ops.relu(input * 1),
}
for _name, _compute_result in _RESULTS.items():
    _register_in_place(_name, _compute_result)
