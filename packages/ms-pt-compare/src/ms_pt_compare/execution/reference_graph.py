"""The reference's run as a graph of tensors, each with a sample of its values."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array, are_samples_equal, find_equal_samples, measure_magnitude
from ms_pt_compare.protocols.reference import Reference, RequestType
from ms_pt_compare.schema.trace import Shape, Trace
from tierkit.models.inputs import ModelInputs
from tierkit.system.serialization import deserialize_dataclass


@dataclass
class ReferenceGraph:
    trace: Trace
    samples: Array
    """One row for each node. The first nodes are the input tensors."""
    inputs: ModelInputs
    metadata: dict[str, Any]
    nan_inputs: ModelInputs | None = None
    """The inputs that were generated first, if they were replaced because the output had NaN."""
    scenario_index: int = 0
    """0 for the user's input."""
    rounding_allowances: Array | None = None
    """For each node, the relative error that the reference's own rounding explains, once it is measured."""

    @classmethod
    def fetch_graph(
        cls, reference: Reference, request_type: RequestType, scenario_index: int = 0
    ) -> ReferenceGraph:
        items = dict(reference.request_items(request_type, scenario_index=scenario_index))
        arrays, nan_arrays = (
            [value for key, value in items.items() if key.startswith(prefix)]
            for prefix in ("input/", "nan-input/")
        )
        template = items["about"].get("template")
        inputs = (
            ModelInputs.from_template_text(arrays, template)
            if template
            else ModelInputs.from_arguments(arrays)
        )
        trace = deserialize_dataclass(Trace, items["trace"])
        return cls(
            trace,
            items["samples"],
            inputs,
            items["about"],
            inputs.replace_arrays(nan_arrays) if nan_arrays else None,
            scenario_index,
        )

    @cached_property
    def attention_mask(self) -> Array | None:
        """True at the tokens that are not padding; None if the inputs have no padding."""
        index = self.metadata.get("attention_mask")
        mask = None if index is None else self.inputs.arrays[index]
        return mask == 1 if mask is not None and mask.ndim == 2 and set(mask.flat) == {0, 1} else None

    @cached_property
    def parents(self) -> list[tuple[int, ...]]:
        return [node.parents for node in self.trace.nodes]

    @cached_property
    def consumers(self) -> list[tuple[int, ...]]:
        consumers: list[list[int]] = [[] for _ in self.parents]
        for node, parents in enumerate(self.parents):
            for parent in parents:
                consumers[parent].append(node)
        return list(map(tuple, consumers))

    @cached_property
    def dtypes(self) -> dict[int, str]:
        return {spec.node: spec.dtype for call in self.trace.calls for spec in (*call.inputs, *call.outputs)}

    @cached_property
    def _nodes_by_size(self) -> dict[int, Array]:
        nodes_by_size = defaultdict(list)
        for index, node in enumerate(self.trace.nodes):
            nodes_by_size[math.prod(node.shape)].append(index)
        return {size: np.array(nodes) for size, nodes in nodes_by_size.items()}

    @property
    def weight_source(self) -> str:
        """An init mode, or a checkpoint's path."""
        return self.metadata["run"]["weights"]

    @property
    def has_unit_weights(self) -> bool:
        """Values then grow so large that rounding is unbounded."""
        return self.weight_source == "ones"

    def get_rounding_allowance(self, node: int) -> float:
        return 0.0 if self.rounding_allowances is None else float(self.rounding_allowances[node])

    def matches_node(self, node: int, sample: Array, shape: Shape) -> bool:
        has_equal_size = math.prod(shape) == math.prod(self.trace.nodes[node].shape)
        return has_equal_size and bool(are_samples_equal(self.samples[node], sample))

    def find_matching_nodes(self, sample: Array, shape: Shape, among: list[int] | None = None) -> list[int]:
        size, nodes = math.prod(shape), self.trace.nodes
        if among is None:
            return find_equal_samples(self.samples, self._nodes_by_size.get(size, []), sample)
        return find_equal_samples(
            self.samples, [node for node in among if math.prod(nodes[node].shape) == size], sample
        )

    def estimate_tolerance_multiplier(self, node: int, intermediate_nodes: list[int]) -> float:
        """How much more rounding than usual to allow for computing `node` through these nodes."""
        operations = (self.trace.nodes[index].operation for index in intermediate_nodes)
        operands = {parent for index in intermediate_nodes for parent in self.parents[index]}
        largest_operand = max((measure_magnitude(self.samples[operand]) for operand in operands), default=0)
        magnitude_loss = largest_operand / (measure_magnitude(self.samples[node]) or math.inf)
        cancellation = max(magnitude_loss / tolerances.ORDINARY_MAGNITUDE_LOSS, 1)
        max_cancellation = math.inf if self.has_unit_weights else tolerances.MAX_CANCELLATION_MULTIPLIER
        return max(map(tolerances.get_operation_multiplier, operations)) * min(cancellation, max_cancellation)
