"""One traced run of a PyTorch model: its calls, and the data flow between its layers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ms_pt_compare.backends.common.outputs import convert_to_tensors, find_texts, select_outputs
from ms_pt_compare.backends.pytorch import layer_settings
from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.tensors import list_tensors
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.trace import IDENTITY, Call, Layer, Node, TensorSpec, Trace
from tierkit.models.inputs import ModelInputs
from tierkit.models.pytree import find_leaves
from tierkit.models.source_locations import find_running_location

NodeListener = Callable[[int, torch.Tensor], None]


class TorchTracer(TorchFunctionMode):
    """Numbers tensors in the order of their creation, so that two runs of one model agree on the nodes."""

    def __init__(
        self,
        model: TorchModel,
        on_node: NodeListener,
        before_leaf_call: Callable[[Call, Any], None] | None = None,
    ):
        super().__init__()
        self.trace = Trace(model.layers, model.weights, [])
        self.used_weights: set[str] = set()
        self.replays: dict[int, Callable[[torch.Tensor], Any]] = {}
        """For each call with one input tensor, a function that repeats it on another."""
        self._model, self._on_node, self._before_leaf_call = model, on_node, before_leaf_call
        self._weight_names_by_id = {id(tensor): name for name, tensor in model.tensors.items()}
        self._nodes_and_versions: IdentityMap[tuple[int, int]] = IdentityMap()
        self._invocation_counts: Counter[tuple[str, str]] = Counter()
        self._current_index = -1
        self._last_write_node = -1
        self._is_suspended = False  # inside a built-in layer, or in the tracer's own code

    def run_model(self, inputs: ModelInputs, tensors: list[torch.Tensor] | None = None) -> Any:
        def handle_call(call: Any, module: nn.Module, layer: Layer, args: Any, kwargs: Any) -> Any:
            if self._is_suspended or _is_in_transform() or (layer.kind == IDENTITY and layer.path):
                return call(*args, **kwargs)
            self._is_suspended = True
            try:
                return self._trace_module(module, layer, call, args, kwargs)
            finally:
                self._is_suspended = False

        tensors = self._model.create_inputs(inputs) if tensors is None else tensors
        for tensor in tensors:
            self._add_node(tensor, "input", ())
        with self._model.intercept_calls(handle_call), self:
            return inputs.call_model(self._model.net, tensors)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_suspended or _is_in_transform():
            return function(*args, **kwargs)
        operands = list_tensors((args, kwargs))
        parents = tuple(node for tensor in operands if (node := self._find_node(tensor)) is not None)
        if call := self._start_function_call(function, args, kwargs):
            return self._trace_leaf(call, function, args, kwargs, parents)
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if outputs := operands[:1] if name == "__setitem__" else list_tensors(result):
            weights = self._use_weights(operands)
            name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
            node_count = len(self.trace.nodes)
            for tensor in outputs:
                self._record_output(tensor, name.strip("_"), parents, weights)
            for new_node in self.trace.nodes[node_count:]:
                new_node.scalars = tuple(
                    item for item in (*args, *kwargs.values()) if type(item) in (int, float)
                )
        return result

    def _trace_module(self, module: nn.Module, layer: Layer, function: Any, args: Any, kwargs: Any) -> Any:
        inputs = self._describe_tensors((args, kwargs))
        settings = layer_settings.read_module_settings(module, inputs[0].shape if inputs else ())
        if self.trace.calls:
            self.trace.calls[self._current_index].has_children = True
        call = self._start_call(
            layer.path,
            layer.type_name,
            kind=layer.kind,
            settings=settings,
            weights=layer.weights,
            inputs=inputs,
        )
        if not layer.is_custom:
            return self._trace_leaf(call, function, args, kwargs, tuple(spec.node for spec in inputs))
        self._store_replay(call, function, args, kwargs)
        self._current_index, self._is_suspended = call.index, False
        try:
            result = function(*args, **kwargs)
        finally:
            self._current_index, self._is_suspended = call.parent_index, True
        if call.is_root:
            result = convert_to_tensors(
                select_outputs(result, self._model.output_keys), torch.Tensor, torch.tensor
            )
            call.text_outputs = find_texts(result)
        return self._finish_call(call, result)

    def _start_function_call(self, function: Any, args: Any, kwargs: Any) -> Call | None:
        """None unless a layer of the target could be paired with this call."""
        kind_and_rank = layer_settings.get_function_kind(function)
        if not kind_and_rank or not args or not isinstance(args[0], torch.Tensor):
            return None
        kind, rank = kind_and_rank
        arguments = layer_settings.bind_arguments(kind, args, kwargs)
        weights = {
            role: self._weight_names_by_id.get(id(value))
            for role, value in arguments.items()
            if isinstance(value, torch.Tensor)
        }
        if weights.get("weight") and weights.get("bias", "") is None:  # such as cat(q_bias, zeros, v_bias)
            del weights["bias"]
        if None in weights.values():  # a computed weight cannot be copied into a layer
            return None
        inputs = self._describe_tensors(args[0])
        settings = layer_settings.read_function_settings(kind, rank, arguments, inputs[0].shape)
        path = self.trace.calls[self._current_index].path
        return self._start_call(
            path,
            function.__name__,
            is_function=True,
            kind=kind,
            settings=settings,
            weights=weights,
            inputs=inputs,
        )

    def _trace_leaf(self, call: Call, function: Any, args: Any, kwargs: Any, parents: tuple[int, ...]) -> Any:
        if self._before_leaf_call:
            self._before_leaf_call(call, args)
        self.used_weights.update(call.weights.values())
        self._store_replay(call, function, args, kwargs)
        result = function(*args, **kwargs)
        self._current_index = call.index
        for tensor in list_tensors(result):
            self._record_output(tensor, call.kind, parents, tuple(call.weights.values()))
        self._current_index = call.parent_index
        return self._finish_call(call, result)

    def _start_call(self, path: str, type_name: str, *, is_function: bool = False, **fields: Any) -> Call:
        key = path, type_name if is_function else ""
        call = Call(
            len(self.trace.calls),
            self._current_index,
            path,
            self._invocation_counts[key],
            type_name,
            **fields,
        )
        call.source, call.is_function = find_running_location(), is_function
        self._invocation_counts[key] += 1
        self.trace.calls.append(call)
        return call

    def _finish_call(self, call: Call, result: Any) -> Any:
        call.outputs, call.output_structure = (
            self._describe_tensors(result),
            _build_structure(result, itertools.count()),
        )
        return result

    def _store_replay(self, call: Call, function: Any, args: Any, kwargs: Any) -> None:
        if len(call.inputs) == 1 and args and isinstance(args[0], torch.Tensor):
            other_args = args[1:]  # the closure must not keep the input alive
            self.replays[call.index] = lambda tensor: function(tensor, *other_args, **kwargs)

    def _use_weights(self, tensors: list[torch.Tensor]) -> tuple[str, ...]:
        names = tuple(name for tensor in tensors if (name := self._weight_names_by_id.get(id(tensor))))
        self.used_weights.update(names)
        return names

    def _describe_tensors(self, value: Any) -> list[TensorSpec]:
        specs = []
        for path, tensor in find_leaves(value, torch.Tensor):
            if (node := self._find_node(tensor)) is None:
                node = self._add_node(tensor, "constant", (), self._use_weights([tensor]))
            specs.append(
                TensorSpec(node, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), path)
            )
        return specs

    def _find_node(self, tensor: torch.Tensor) -> int | None:
        node, version = self._nodes_and_versions.get(tensor) or (None, None)
        if node is not None and version != _get_version(tensor):  # it was changed through a view
            return self._add_node(tensor, "in-place change", (node, max(self._last_write_node, node)))
        return node

    def _record_output(
        self, tensor: torch.Tensor, operation: str, parents: tuple[int, ...], weights: tuple[str, ...]
    ) -> None:
        entry = self._nodes_and_versions.get(tensor)
        if entry is None:
            self._add_node(tensor, operation, parents, weights)
        elif entry[1] != _get_version(tensor):
            self._last_write_node = self._add_node(tensor, operation, parents, weights)

    def _add_node(
        self, tensor: torch.Tensor, operation: str, parents: tuple[int, ...], weights: tuple[str, ...] = ()
    ) -> int:
        node, source = len(self.trace.nodes), find_running_location() if self.trace.calls else None
        self.trace.nodes.append(
            Node(operation, parents, tuple(tensor.shape), max(self._current_index, 0), source, weights)
        )
        self._nodes_and_versions[tensor] = node, _get_version(tensor)
        self._on_node(node, tensor)
        return node


def _is_in_transform() -> bool:
    """A tensor inside `torch.vmap` has no storage to read."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def _get_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _build_structure(value: Any, indices: Iterator[int]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_build_structure(item, indices) for item in value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _build_structure(item, indices) for key, item in value.items()}
    tensor_indices = [next(indices) for _ in list_tensors(value)]
    return tensor_indices[0] if isinstance(value, torch.Tensor) else None
