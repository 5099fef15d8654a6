"""The table of emulated operators, and helpers for their definitions."""

from collections.abc import Callable
from typing import Any, TypeVar

import mindspore as ms
import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])
OPERATORS: dict[str, Callable[..., Any]] = {}
"""By dotted name within `mindspore`. A method gets its object as the first argument."""
CONDITIONS: dict[str, Callable[..., bool]] = {}
"""For an operator that exists on CPU and gives wrong values: whether these arguments need the emulation."""


def register_operator(*names: str) -> Callable[[_Function], _Function]:
    """`F.x` stands for `mint.nn.functional.x`, and a bare `x` for both `mint.x` and `Tensor.x`."""

    def add_to_table(function: _Function) -> _Function:
        for name in names:
            full_names = [name] if "." in name else [f"mint.{name}", f"Tensor.{name}"]
            OPERATORS.update({item.replace("F.", "mint.nn.functional."): function for item in full_names})
        return function

    return add_to_table


def to_number(value: Any) -> Any:
    return value.item() if isinstance(value, ms.Tensor | np.generic) else value


def to_tensor(values: Any, dtype: Any = None) -> Any:
    """For a result that has no gradient. Floats default to float32."""
    array = np.asarray(values)
    tensor = ms.Tensor(
        np.array(array, np.float32 if array.dtype.kind == "f" and dtype != ms.float64 else None, order="C")
    )
    return tensor if dtype is None or dtype == tensor.dtype else tensor.astype(dtype)


def to_shape(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    """From `f(2, 3)` or `f((2, 3))`."""
    is_nested = len(sizes) == 1 and isinstance(sizes[0], tuple | list)
    return tuple(int(size) for size in (sizes[0] if is_nested else sizes))


def repeat_setting(value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * rank if len(values) == 1 else values


def list_axes(tensor: Any, dim: Any) -> tuple[int, ...]:
    return tuple(range(tensor.ndim)) if dim is None or dim == () else repeat_setting(dim, 1)


def take_indices(tensor: Any, indices: Any, axis: int) -> Any:
    """A gather with constant indices, for any dtype."""
    index_tensor = ms.Tensor(np.array(indices, np.int64, order="C"))
    return ms.ops.gather(tensor, index_tensor, axis % tensor.ndim)
