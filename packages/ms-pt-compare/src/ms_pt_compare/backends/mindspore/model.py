"""`TargetModel` for MindSpore: the layers, the weights and the state of a cell."""

import linecache
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_pt_compare.backends.common.introspection import (
    DefinitionSources,
    describe_initial_value,
    describe_layer,
    find_assignment,
)
from ms_pt_compare.backends.common.line_coverage import LineCoverage
from ms_pt_compare.backends.mindspore.layer_settings import (
    find_operators,
    find_weights,
    get_kind_and_rank,
    is_mint_layer,
)
from ms_pt_compare.layers.families.dropout import is_stochastic_class
from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.protocols.backend import ExecutionMode
from ms_pt_compare.protocols.observer import ModelOverrides
from ms_pt_compare.schema.options import BuiltModel
from ms_pt_compare.schema.trace import (
    CUSTOM,
    RUNNING_STATISTICS,
    Layer,
    Weight,
    get_attribute_name,
    join_path,
)
from tierkit.mindspore_support.cells import list_cells
from tierkit.mindspore_support.tensors import view_tensor, wrap_array, write_tensor
from tierkit.models.source_locations import SourceLocation, get_user_code
from tierkit.state import StateSnapshot

_FLOAT32_KINDS = ("batchnorm", "instancenorm")  # their kernels take float32 weights with any input


class MindSporeModel:
    def __init__(
        self,
        built: BuiltModel,
        sources: DefinitionSources,
        build_net: Callable[[], nn.Cell] | None = None,
        output_keys: list[str] | None = None,
    ):
        self._build_net, self.output_keys = build_net, output_keys
        self.net, self.training_components = built.net, built.training_components
        self.name = type(self.net).__name__
        self.platform = f"{ms.__version__} on {ms.get_context('device_target')}"
        self.layers: dict[str, Layer] = {}
        self.cells: dict[str, nn.Cell] = {}
        """Includes the parts of built-in layers, which `layers` does not."""
        self.weights: dict[str, Weight] = {}
        self.tensors: dict[str, Any] = {}
        names_by_id: dict[int, str] = {}
        for path, parent_path, cell, is_unregistered in list_cells(self.net):
            self.cells[path], parent = cell, self.layers.get(parent_path or "")
            # nn.Dense's activation is a separate layer in PyTorch.
            if not path or (parent and (parent.is_custom or get_attribute_name(path) == "activation")):
                kind, parent_cell = get_kind_and_rank(cell)[0], self.cells[parent_path or ""]
                layer = self.layers[path] = describe_layer(
                    cell, type(cell).construct, kind, path, parent_path, parent_cell, sources
                )
                layer.is_unregistered, layer.operators = (
                    is_unregistered,
                    find_operators(cell) if layer.is_custom else {},
                )
                layer.is_mint = is_mint_layer(cell)
                self._add_weights(layer, names_by_id)
        self.random_paths: set[str] = set()
        """The layers that are known to be random in training."""
        self.line_coverage = LineCoverage(type(self.cells[path]).construct for path in self.layers)
        self.compiled_mode = self._find_compiled_mode()

    def _add_weights(self, layer: Layer, names_by_id: dict[int, str]) -> None:
        weights = find_weights(self.cells[layer.path], recursive=layer.kind not in (CUSTOM, "linear"))
        for role, (attribute, tensor) in weights.items():
            name = layer.weights[role] = names_by_id.setdefault(id(tensor), join_path(layer.path, attribute))
            is_trainable = isinstance(tensor, ms.Parameter) and bool(tensor.requires_grad)
            # A normalization layer without affine weights keeps frozen ones. In other built-in layers a
            # frozen weight was learned.
            may_be_constant = layer.is_custom or get_family(layer.kind) == "norm"
            is_constant = may_be_constant and not is_trainable and role not in RUNNING_STATISTICS
            self.weights.setdefault(
                name, Weight(name, tuple(tensor.shape), layer.path, role, is_trainable, is_constant)
            )
            self.tensors[name] = tensor
            if self._build_net and is_trainable:  # a model that is already built may have been trained
                self.weights[name].initial_value = describe_initial_value(view_tensor(tensor))

    def _find_compiled_mode(self) -> ExecutionMode | None:
        if ms.get_context("mode") == ms.GRAPH_MODE:
            return "graph"
        codes = (get_user_code(type(cell).construct) for cell in self.cells.values())
        files = {code.co_filename for code in codes if code}
        lines = (line.partition("#")[0] for file in files for line in linecache.getlines(file))
        return "pynative" if any("jit" in line for line in lines) else None

    def read_weight(self, name: str) -> Array:
        return view_tensor(self.tensors[name])

    def write_weight(self, name: str, array: Array) -> None:
        write_tensor(self.tensors[name], array.reshape(self.weights[name].shape))

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.tensors[name], ms.Parameter)

    def find_weight_source(self, name: str) -> SourceLocation | None:
        owner = self.weights[name].owner
        return (
            find_assignment(self.cells[owner], get_attribute_name(name))
            or self.layers[owner].definition_source
        )

    def find_plain_tensor(self, path: str, attribute: str) -> SourceLocation | None:
        cell = self.cells[path]
        is_plain = join_path(path, attribute) not in self.weights and isinstance(
            vars(cell).get(attribute), ms.Tensor
        )
        return find_assignment(cell, attribute) if is_plain else None

    def find_random_weights(self, names: list[str]) -> set[str]:
        if not (names and self._build_net):
            return set()
        first, second = (MindSporeModel(BuiltModel(self._build_net()), DefinitionSources()) for _ in range(2))
        return {
            name for name in names if not np.array_equal(first.read_weight(name), second.read_weight(name))
        }

    def list_unexecuted_lines(self) -> list[SourceLocation]:
        return self.line_coverage.list_unexecuted_lines()

    def set_training(self, is_training: bool) -> None:
        """Stochastic layers stay off, since no two frameworks draw the same masks."""
        for path, layer in self.layers.items():
            if not path or layer.is_unregistered:
                self.cells[path].set_train(is_training)
        for path, cell in self.cells.items() if is_training else ():
            if path in self.random_paths or is_stochastic_class(type(cell).__name__):
                cell.set_train(False)

    @contextmanager
    def reset_state(self) -> Iterator[None]:
        """Restore buffers and attributes on exit, so that every run starts from the same state."""
        learned_ids = {
            id(self.tensors[name])
            for name, weight in self.weights.items()
            if not weight.is_constant and weight.role not in RUNNING_STATISTICS
        }
        snapshot = StateSnapshot(self.net, is_excluded=lambda tensor: id(tensor) in learned_ids)
        try:
            yield
        finally:
            snapshot.restore_state(include_generators=False)

    @contextmanager
    def cast_weights(self, dtype: str, overrides: ModelOverrides) -> Iterator[None]:
        cells = [self.cells[path] for path in self.layers]
        cells += [cell for override in overrides.cells for _, cell in override.cells_and_names()]
        kinds = [get_kind_and_rank(cell)[0] for cell in cells]
        parameters = {
            id(parameter): parameter
            for cell, kind in zip(cells, kinds, strict=True)
            if kind not in _FLOAT32_KINDS
            for parameter in cell.get_parameters(expand=kind != CUSTOM)
            if parameter.dtype == ms.float32
        }
        with ExitStack() as stack:
            for parameter in parameters.values():
                # Cast a copy: an optimizer that has stepped refers to the original memory.
                stack.callback(parameter.assign_value, ms.Tensor(parameter))
                stack.callback(parameter.set_dtype, ms.float32)
                parameter.assign_value(wrap_array(view_tensor(parameter).copy()))
                parameter.set_dtype(getattr(ms, dtype))
            yield
