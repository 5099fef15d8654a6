"""The state of a model before a call, and which parts of it the call has changed."""

import numbers
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from tierkit.mindspore_support.private_api import get_cell_attribute_names
from tierkit.mindspore_support.tensors import get_dtype_name, view_tensor
from tierkit.state import StateSnapshot, is_user_class
from ut_compile.execution.arguments import to_value
from ut_compile.numerics.values import Value


class Snapshot(StateSnapshot):
    def __init__(self, net: nn.Cell, *others: Any):
        super().__init__(*others, net)
        self.cells = [item for item in self._visited.values() if issubclass(type(item), nn.Cell)]
        """Every cell, those in plain lists and dicts too."""
        self._attributes = [
            (path, cell, name, to_value(value))
            for path, cell in net.cells_and_names()
            if is_user_class(type(cell))
            for name, value in vars(cell).items()
            if _is_state(name, value)
        ]
        self._tensors_by_name = {
            **{
                name: tensor
                for name, tensor in net.named_buffers()
                if self.get_saved_array(tensor) is not None
            },
            **dict(net.parameters_and_names()),
        }

    def get_changed_state(self) -> dict[str, Value]:
        """The parameters, buffers and numeric attributes that have changed, by name."""
        changed = {
            name: to_value(tensor)
            for name, tensor in self._tensors_by_name.items()
            if not np.array_equal(view_tensor(tensor), self.get_saved_array(tensor))
        }
        for path, cell, name, before in self._attributes:
            now = to_value(getattr(cell, name, None))
            if not np.array_equal(now.array, before.array):
                changed[f"{path}.{name}".lstrip(".")] = now
        return changed

    def get_initial_value(self, name: str) -> Value:
        """The saved value of something that `get_changed_state` names."""
        if name in self._tensors_by_name:
            return Value(
                self.get_saved_array(self._tensors_by_name[name]), get_dtype_name(self._tensors_by_name[name])
            )
        return next(
            initial_value
            for path, _, own, initial_value in self._attributes
            if f"{path}.{own}".lstrip(".") == name
        )


def _is_state(name: str, value: Any) -> bool:
    is_numeric = isinstance(value, numbers.Real | ms.Tensor) and not isinstance(value, ms.Parameter)
    return is_numeric and not name.startswith("__") and name not in get_cell_attribute_names()
