"""Conversion between MindSpore's tensors and NumPy's arrays."""

from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from tierkit.mindspore_support.private_api import synchronize_operators


def get_dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).lower()


def view_tensor(tensor: Any) -> NDArray[Any]:
    """The values, with bfloat16 widened. On CPU they share the memory that the next step overwrites."""
    return np.asarray((tensor.astype(ms.float32) if tensor.dtype == ms.bfloat16 else tensor).asnumpy())


def wrap_array(array: NDArray[Any], dtype: Any = None) -> Any:
    """A tensor that shares the array's memory where it can."""
    can_share_memory = array.size and array.ndim and array.flags.writeable and array.flags.c_contiguous
    tensor = ms.Tensor.from_numpy(array) if can_share_memory else ms.Tensor(array)
    return tensor if dtype is None or tensor.dtype == dtype else tensor.astype(dtype)


def write_tensor(tensor: Any, array: NDArray[Any]) -> None:
    """Copy the values into a tensor. After `set_data`, an optimizer that has run would update the old
    memory."""
    if not isinstance(tensor, ms.Parameter):
        tensor.assign_value(wrap_array(np.array(array, order="C"), tensor.dtype))
    elif tensor.dtype == ms.bfloat16:
        tensor.copy_(wrap_array(array, tensor.dtype))  # CPU has no Assign kernel for it
    else:
        try:
            ms.ops.assign(tensor, wrap_array(array, tensor.dtype))
        except RuntimeError:  # `set_data` has made it a view, which no optimizer can update either
            tensor.assign_value(wrap_array(np.array(array, order="C"), tensor.dtype))
    synchronize_operators()  # the caller may change the array next
