"""`TensorOperations` for MindSpore."""

from collections.abc import Callable

import mindspore as ms
import numpy as np

from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.protocols.observer import Tensor
from tierkit.mindspore_support.tensors import view_tensor, wrap_array, write_tensor


class MindSporeTensors:
    read_tensor = staticmethod(view_tensor)
    write_tensor = staticmethod(write_tensor)

    def __init__(self) -> None:
        self._is_host_memory = ms.get_context("device_target") == "CPU"

    def create_tensor(self, array: Array, like: Tensor = None) -> Tensor:
        is_same_category = like is not None and like.is_floating_point() == (array.dtype.kind == "f")
        return wrap_array(np.array(array, order="C"), like.dtype if is_same_category else None)

    def replace_value_keep_gradient(self, tensor: Tensor, array: Array, in_place: bool) -> Tensor:
        if in_place and self._is_host_memory and not self.is_parameter(tensor):
            memory = tensor.asnumpy()
            if memory.flags.writeable and np.may_share_memory(memory, tensor.asnumpy()):
                np.copyto(memory, array, casting="unsafe")
                return tensor
        return tensor + ms.ops.stop_gradient(self.create_tensor(array, tensor) - tensor)

    def cast_float_tensor(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(getattr(ms, dtype)) if tensor.is_floating_point() else tensor

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, ms.Parameter)

    def is_floating_point(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point()

    def register_gradient_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> bool:
        try:
            tensor.register_hook(lambda gradient: hook(gradient))  # it accepts only a plain function
        except RuntimeError:
            return False
        return True
