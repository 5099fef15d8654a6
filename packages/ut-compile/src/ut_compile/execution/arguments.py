"""The arguments of a call: copies, derived values, and conversion to arrays."""

import numbers
from collections.abc import Callable, Mapping
from copy import copy as shallow_copy
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from tierkit.mindspore_support.private_api import copy_mutability
from tierkit.mindspore_support.tensors import get_dtype_name, view_tensor
from tierkit.models.pytree import get_children, list_leaves, map_children, map_leaves
from ut_compile.numerics.values import MACHINE_EPSILONS, PYTHON_DTYPE, TOLERANCES, Value

Arguments = tuple[Any, ...]
"""The arguments of one call: the positional ones, then a `Keyword` for each other."""
OPAQUE_DTYPE = "object"
_PERTURBATION_ULPS = 4  # units in the last place


@dataclass(frozen=True)
class Keyword:
    name: str
    value: Any


def pack_arguments(args: Arguments, kwargs: Mapping[str, Any]) -> Arguments:
    return (*args, *(Keyword(name, value) for name, value in kwargs.items()))


def list_keywords(arguments: Arguments) -> tuple[str, ...]:
    return tuple(item.name for item in arguments if isinstance(item, Keyword))


def list_values(arguments: Arguments) -> list[Any]:
    return [item.value if isinstance(item, Keyword) else item for item in arguments]


def call_with_arguments(function: Callable[..., Any], arguments: Arguments) -> Any:
    args = [item for item in arguments if not isinstance(item, Keyword)]
    return function(*args, **{item.name: item.value for item in arguments if isinstance(item, Keyword)})


def convert_arrays(value: Any) -> Any:
    """An argument with a tensor for each NumPy array. A container of arrays becomes `ms.mutable`, as it
    would otherwise be a constant of the graph."""
    converted = map_leaves(value, np.ndarray, ms.Tensor)
    is_container = converted is not value and isinstance(value, dict | list | tuple)
    can_be_mutable = all(isinstance(leaf, np.ndarray | int | float) for leaf in list_leaves(value))
    return ms.mutable(converted) if is_container and can_be_mutable else converted


def is_float(value: Any) -> bool:
    return isinstance(value, ms.Tensor) and get_dtype_name(value) in TOLERANCES


def to_value(item: Any) -> Value:
    if isinstance(item, ms.Tensor):
        return Value(view_tensor(item).copy(), get_dtype_name(item))
    if isinstance(item, numbers.Number | str | np.ndarray | np.generic):
        return Value(np.array(item), PYTHON_DTYPE)
    if isinstance(item, ms.Type):
        return Value(np.array(str(item)), PYTHON_DTYPE)
    return Value(np.array(type(item).__name__), OPAQUE_DTYPE)


def copy_inputs(
    value: Any, transform_array: Callable[[NDArray[Any]], NDArray[Any]] = lambda array: array
) -> Any:
    """A copy of nested inputs with new tensors, since a net may write into the ones that it is given."""
    if isinstance(value, ms.Parameter):
        return value
    if isinstance(value, ms.Tensor):
        copy = ms.Tensor(
            np.array(transform_array(view_tensor(value))), value.dtype, const_arg=value.const_arg
        )
    elif get_children(value) is not None:
        # A shallow copy first, since a net may also change a container that holds no tensor.
        container = value if isinstance(value, tuple) else shallow_copy(value)
        copy = map_children(container, lambda item: copy_inputs(item, transform_array))
    else:
        return value
    return copy_mutability(copy, value)


def list_tensors(value: Any) -> list[ms.Tensor]:
    return list_leaves(value, ms.Tensor)


def derive_other_values(arguments: Arguments) -> Arguments:
    """Inputs of the same shapes that stay in range, yet tend to take the other side of a branch."""

    def transform_array(array: NDArray[Any]) -> NDArray[Any]:
        if array.dtype.kind == "f" and array.size and array.min() == array.max():  # ones show little
            return np.random.default_rng(0).uniform(0.25, 1, array.shape) * (array.max() or 1)
        if array.dtype.kind != "f" or np.array_equal(array, array.round()):  # indices, labels or masks
            return np.roll(array, 1, axis=-1) if array.ndim else array
        return array * (-0.75 if array.min() < 0 < array.max() else 0.75)

    return copy_inputs(arguments, transform_array)


def derive_other_batch(arguments: Arguments) -> Arguments | None:
    """The inputs with one more sample. The batch is the first axis of the first input that has axes."""
    batch = next((tensor.shape[0] for tensor in list_tensors(arguments) if tensor.ndim), 0)

    def transform_array(array: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([array, array[:1]]) if array.shape[:1] == (batch,) else array

    return copy_inputs(arguments, transform_array) if batch else None


def resize_axis(arguments: Arguments, positions: list[int], axis: int, size: int) -> Arguments:
    """The inputs with `size` elements on `axis` of those at `positions`, by repetition."""

    def transform_array(array: NDArray[Any]) -> NDArray[Any]:
        return array.take(range(size), axis, mode="wrap")

    return tuple(
        copy_inputs(value, transform_array) if position in positions else value
        for position, value in enumerate(arguments)
    )


def perturb_array(
    array: NDArray[Any], precision: str, generator: np.random.Generator, sign: int
) -> NDArray[Any]:
    """The array, moved by about as much as rounding moves it. Integral values are exact, and stay."""
    if array.dtype.kind != "f":
        return array
    step = (2 * generator.random(array.shape, np.float32) - 1) * (
        sign * _PERTURBATION_ULPS * MACHINE_EPSILONS[precision]
    )
    return np.where(array == array.round(), array, array + array * step).astype(array.dtype)
