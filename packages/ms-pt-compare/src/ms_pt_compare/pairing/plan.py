"""The plan of a layerwise run: for each of the target's calls, the reference tensors to expect."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics.layouts import transpose_blocks
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.call_groups import CallPair
from ms_pt_compare.pairing.call_matching import pair_calls
from ms_pt_compare.pairing.constraints import PairingConstraints
from ms_pt_compare.pairing.container_matching import has_same_name, pair_containers
from ms_pt_compare.pairing.weight_mapping import WeightMap, map_weights
from ms_pt_compare.schema.trace import ROOT_KEY, Call, CallKey, TensorSpec, Trace, Weight

_ATTENTION_INPUT_COUNT = 3  # query, key and value. Masks have too many conventions to compare.


@dataclass(frozen=True)
class ExpectedTensor:
    """One of the reference's tensors; for fused layers, several concatenated, or a slice of one."""

    nodes: tuple[int, ...]
    axis: int = 0
    rows: tuple[int, int] | None = None
    row_blocks: tuple[int, int] | None = None

    @property
    def node(self) -> int:
        return self.nodes[-1]

    @property
    def is_single_node(self) -> bool:
        return len(self.nodes) == 1 and self.rows is None

    def combine_arrays(self, arrays: list[Array]) -> Array:
        array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, self.axis)
        array = transpose_blocks(array, self.axis, self.row_blocks)
        return np.take(array, range(*self.rows), self.axis) if self.rows else array


@dataclass(frozen=True)
class CallExpectation:
    reference: Call
    inputs: tuple[ExpectedTensor, ...]
    outputs: tuple[ExpectedTensor, ...]
    pair: CallPair | None = field(default=None, compare=False)
    """None for a container."""
    is_advisory: bool = False
    """A correct target may differ here, so it only helps to localize a later divergence."""

    @property
    def is_one_to_one(self) -> bool:
        return bool(self.pair and self.pair.is_one_to_one)


@dataclass(frozen=True)
class Plan:
    target: Trace
    reference: Trace
    constraints: PairingConstraints
    pairs: list[CallPair]
    expectations: dict[CallKey, CallExpectation]
    weight_map: WeightMap
    reference_paths: dict[str, str]
    """The reference path of each paired layer of the target."""

    @cached_property
    def target_paths(self) -> dict[str, str]:
        return {reference: target for target, reference in reversed(self.reference_paths.items())}

    @cached_property
    def paired_reference_calls(self) -> set[Call]:
        return {call for pair in self.pairs for call in pair.reference.calls}

    @cached_property
    def used_sources(self) -> set[str]:
        """The reference's weights whose counterparts belong to a layer that ran, or to a custom one."""
        target = self.target
        active_paths = {call.path for call in target.calls}
        active_paths |= {path for path, layer in target.layers.items() if layer.is_custom}
        return {
            source
            for name, mapping in self.weight_map.by_name.items()
            if target.weights[name].owner in active_paths
            for source in mapping.sources
        }

    @cached_property
    def _container_paths(self) -> tuple[set[str], set[str]]:
        """For the target and the reference, the paths that contain a paired weight or weighted layer."""
        pairs = [pair for pair in self.pairs if pair.target.signature]
        return (
            _list_prefixes([*self.weight_map.by_name, *(pair.target.name for pair in pairs)]),
            _list_prefixes([*self.weight_map.sources, *(pair.reference.name for pair in pairs)]),
        )

    def find_unpaired_block(self, trace: Trace, path: str) -> str:
        """The largest block around a layer in which nothing is paired, so that it gets a single finding."""
        target_paths, reference_paths = self._container_paths
        container_paths, block_path = target_paths if trace is self.target else reference_paths, path
        while (parent_path := trace.layers[path].parent_path) and parent_path not in container_paths:
            path = parent_path
            owners = {
                weight.owner for weight in trace.weights.values() if weight.owner.startswith(f"{path}.")
            }
            block_path = path if len(owners) > 1 else block_path
        return block_path

    def get_source_weight(self, name: str) -> Weight:
        """The first of the reference's weights that fill the target's weight `name`."""
        return self.reference.weights[self.weight_map.by_name[name].sources[0]]

    def is_equivalent(self, other: Plan) -> bool:
        return self.expectations == other.expectations and self.weight_map.by_name == other.weight_map.by_name


def _list_prefixes(names: list[str]) -> set[str]:
    return {name[:end] for name in names for end, character in enumerate(name) if character == "."}


def build_plan(target: Trace, reference: Trace, constraints: PairingConstraints) -> Plan:
    pairs = pair_calls(target, reference, constraints)
    expectations: dict[CallKey, CallExpectation] = {}
    for pair in pairs:
        for call in pair.target.calls:
            expectation, earlier = build_expectation(pair, call, target), expectations.get(call.key)
            # An attention layer's first projection gives its input, and the second its output.
            expectations[call.key] = replace(expectation, inputs=earlier.inputs) if earlier else expectation
    for call, other in pair_containers(target, reference, pairs):
        is_advisory = bool(call.outputs) and not has_same_name(call, other)  # one that raised needs a stub
        expectations[call.key] = CallExpectation(
            other, _select_inputs(call, other), _expect_tensors(other.outputs), is_advisory=is_advisory
        )
    root, root_outputs = expectations.get(ROOT_KEY), _expect_tensors(reference.root.outputs)
    if root and root.pair and (not target.root.is_custom or root.reference.is_root):
        expectations[ROOT_KEY] = CallExpectation(root.reference, (), root_outputs, root.pair)
    else:
        expectations[ROOT_KEY] = CallExpectation(reference.root, (), root_outputs)
    reference_paths = {
        key.path: expectation.reference.path
        for key, expectation in reversed(expectations.items())
        if not expectation.reference.is_function
    } | {"": ""}
    weight_map = map_weights(target, reference, pairs, reference_paths, constraints.weights)
    return Plan(target, reference, constraints, pairs, expectations, weight_map, reference_paths)


def build_expectation(pair: CallPair, call: Call, target: Trace) -> CallExpectation:
    reference, members = pair.reference.call, pair.target.calls
    if pair.is_one_to_one:
        is_advisory = reference.is_identity and not pair.target.signature
        return CallExpectation(
            reference, _select_inputs(call, reference), _expect_tensors(reference.outputs), pair, is_advisory
        )
    projection = pair.target.projection or pair.reference.projection
    is_cross_attention = (
        len(members) > 1 and len({spec.node for member in members for spec in member.inputs}) > 1
    )
    inputs = () if projection == "out" or is_cross_attention else _expect_tensors(reference.inputs[:1])
    if projection:
        return CallExpectation(
            reference, inputs, _expect_tensors(reference.outputs[:1]) if projection == "out" else (), pair
        )
    sides = members, pair.reference.calls
    # If one part sees fewer tokens, as a class token's query does, only later tensors can be compared.
    if reference.kind == "linear" and any(
        len({spec.shape[:-1] for member in side for spec in member.outputs}) > 1 for side in sides
    ):
        return CallExpectation(reference, (), (), pair)
    nodes = tuple(member.outputs[0].node for member in pair.reference.calls)
    rows = None
    if len(members) > 1:
        row_counts = [target.weights[member.weights["weight"]].shape[0] for member in members]
        index = members.index(call)
        rows = sum(row_counts[:index]), sum(row_counts[: index + 1])
    return CallExpectation(
        reference,
        inputs,
        (ExpectedTensor(nodes, 1 if reference.kind == "conv" else -1, rows, pair.row_blocks),),
        pair,
    )


def _expect_tensors(specs: list[TensorSpec]) -> tuple[ExpectedTensor, ...]:
    return tuple(ExpectedTensor((spec.node,)) for spec in specs)


def _select_inputs(target: Call, reference: Call) -> tuple[ExpectedTensor, ...]:
    """The first input, and the others of a leaf call as far as they correspond."""
    count = 1
    if len(target.inputs) == len(reference.inputs) and not (target.has_children or reference.has_children):
        count = _ATTENTION_INPUT_COUNT if get_family(target.kind) == "attention" else len(target.inputs)
    is_compatible = [
        one.is_float == other.is_float for one, other in zip(target.inputs, reference.inputs, strict=False)
    ]
    is_compatible = is_compatible or [not target.outputs]  # a predicted call has neither inputs nor outputs
    return _expect_tensors(reference.inputs[: min(count, [*is_compatible, False].index(False))])
