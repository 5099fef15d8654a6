"""One run of a MindSpore model in which every call of a layer goes through an observer."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import mindspore as ms
from mindspore import nn

from ms_pt_compare.backends.common.outputs import convert_to_tensors, select_outputs
from ms_pt_compare.backends.mindspore.execution import attribute_errors
from ms_pt_compare.backends.mindspore.layer_settings import read_settings
from ms_pt_compare.backends.mindspore.model import MindSporeModel
from ms_pt_compare.protocols.observer import CallOutputs, ModelOverrides, Observer, TargetError, Tensor
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.trace import IDENTITY, Call, Layer, TensorSpec
from tierkit.mindspore_support.private_api import synchronize_operators
from tierkit.mindspore_support.tensors import get_dtype_name
from tierkit.models.pytree import create_template, find_leaves, map_leaves, replace_leaves
from tierkit.models.source_locations import find_running_location


class ObserverError(BaseException):
    """Carries the observer's exception through the user's code, which must neither catch it nor be
    reported for it."""


class MindSporeTracer:
    def __init__(self, model: MindSporeModel, observer: Observer, overrides: ModelOverrides):
        self.calls: list[Call] = []
        self.is_comparing = getattr(observer, "is_comparing", True)
        self._layers_by_id = {id(model.cells[path]): layer for path, layer in model.layers.items()}
        self._observer, self._overrides, self._output_keys = observer, overrides, model.output_keys
        self._nodes: IdentityMap[int] = IdentityMap()
        self._node_counter = itertools.count(1)
        self._invocation_counts: Counter[str] = Counter()
        self._current_index = -1
        self._is_suspended = False  # inside a built-in layer, or in the observer

    @property
    def running_call(self) -> Call | None:
        """The custom layer whose own code is running."""
        return None if self._is_suspended or self._current_index < 0 else self.calls[self._current_index]

    def handle_call(self, call_cell: Callable[..., Any], cell: nn.Cell, args: Any, kwargs: Any) -> Any:
        layer = self._layers_by_id.get(id(cell))
        if self._is_suspended or not layer or (layer.kind == IDENTITY and layer.path):
            return call_cell(cell, *args, **kwargs)
        synchronize_operators()  # an error that is still pending belongs to the caller
        if layer.kind == "linear" and layer.path and getattr(cell, "activation_flag", False):
            with mock.patch.object(cell, "activation_flag", False):  # two layers, as in PyTorch
                output = self._observe_call(call_cell, cell, layer, (args, kwargs))
            return cell.activation(output)
        return self._observe_call(call_cell, cell, layer, (args, kwargs))

    def _observe_call(
        self, call_cell: Callable[..., Any], cell: nn.Cell, layer: Layer, arguments: Any
    ) -> Any:
        def execute_call(tensors: list[Tensor]) -> CallOutputs:
            args, kwargs = replace_leaves(arguments, ms.Tensor, tensors)
            callee = self._overrides.replaced_cells.get(layer.path, cell)
            self._current_index, self._is_suspended = call.index, not layer.is_custom or callee is not cell
            try:
                with attribute_errors(call):
                    value = call_cell(callee, *args, **kwargs)
            finally:
                self._current_index, self._is_suspended = call.parent_index, True
            value = (
                convert_to_tensors(select_outputs(value, self._output_keys), ms.Tensor, ms.Tensor)
                if call.is_root
                else value
            )
            return CallOutputs(*self._describe_tensors(value), value)

        self._is_suspended = True
        try:
            inputs, specs = self._describe_tensors(arguments)
            call = self._add_call(cell, layer, specs, arguments)
            outputs = self._observer.observe_call(call, inputs, execute_call)
        except TargetError:
            raise
        except Exception as error:
            raise ObserverError(error) from None
        finally:
            self._is_suspended = False
        call.outputs = outputs.specs
        if outputs.is_stub:
            return map_leaves(outputs.value, int, outputs.tensors.__getitem__)
        for spec, tensor in zip(outputs.specs, outputs.tensors, strict=True):
            self._nodes[tensor] = spec.node
        return replace_leaves(outputs.value, ms.Tensor, outputs.tensors)

    def _add_call(self, cell: nn.Cell, layer: Layer, inputs: list[TensorSpec], arguments: Any) -> Call:
        call = Call(
            len(self.calls),
            self._current_index,
            layer.path,
            self._invocation_counts[layer.path],
            layer.type_name,
            layer.kind,
            read_settings(cell, inputs[0].shape if inputs else ()),
            layer.weights,
            inputs,
            argument_template=create_template(arguments, ms.Tensor),
        )
        if not call.is_root:
            call.source, self.calls[self._current_index].has_children = find_running_location(), True
        self._invocation_counts[layer.path] += 1
        self.calls.append(call)
        return call

    def _describe_tensors(self, value: Any) -> tuple[list[Tensor], list[TensorSpec]]:
        leaves, specs = find_leaves(value, ms.Tensor), []
        for path, tensor in leaves:
            node = self._nodes[tensor] = self._nodes.get(tensor) or next(self._node_counter)
            specs.append(TensorSpec(node, tuple(tensor.shape), get_dtype_name(tensor), path))
        return [tensor for _, tensor in leaves], specs
