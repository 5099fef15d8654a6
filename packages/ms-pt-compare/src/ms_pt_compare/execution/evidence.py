"""What is kept about a divergence, so that it can be diagnosed after its tensors are released."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics.comparison import TensorComparison, describe_mismatch
from ms_pt_compare.numerics.error_region import describe_error_region
from ms_pt_compare.numerics.sampling import Array, are_samples_equal, take_sample
from ms_pt_compare.pairing.plan import ExpectedTensor
from ms_pt_compare.schema.trace import Call, Direction, Shape

_MAX_SORTED_SIZE = 1 << 21  # sorting more takes longer than the layer
_MAX_LOOKBACK_COUNT = 16  # samples before the last verified tensor that may belong to another branch


@dataclass(frozen=True, eq=False)
class TensorSample:
    """A tensor of the target at a call that is not compared."""

    call: Call
    direction: Direction
    values: Array
    shape: Shape
    expected_node: int | None = None


@dataclass(frozen=True)
class DivergenceEvidence:
    expected: ExpectedTensor
    unverified_nodes: list[int]
    """The reference's nodes from the expected one back to those that the target had right."""
    shape: Shape
    sample: Array
    reference_sample: Array
    description: str
    region: str
    """Where in the tensor the differences lie, if they have a pattern."""
    non_finite_name: str
    """"NaN" or "infinity", if the target's tensor has more of it than the reference's."""
    is_permutation: bool
    is_reference_random: bool
    root_cause: TensorSample | None = None
    """An earlier tensor of the target that equals none of the reference's."""


def collect_evidence(
    actual: Array,
    array: Array,
    expected: ExpectedTensor,
    comparison: TensorComparison,
    unverified_nodes: list[int],
    graph: ReferenceGraph,
) -> DivergenceEvidence:
    """`array` holds the reference's values for `expected`."""
    arranged = comparison.layout.rearrange_array(array) if comparison.layout else array
    tests = (("NaN", np.isnan), ("infinity", np.isinf))
    can_sort = comparison.is_large_error and actual.size == array.size <= _MAX_SORTED_SIZE
    return DivergenceEvidence(
        expected,
        unverified_nodes,
        actual.shape,
        take_sample(actual),
        take_sample(arranged),
        describe_mismatch(actual, arranged, comparison.tolerance, comparison.error),
        describe_error_region(actual, arranged) if comparison.is_large_error else "",
        non_finite_name=next((name for name, test in tests if test(actual).sum() > test(array).sum()), ""),
        is_permutation=can_sort
        and bool(are_samples_equal(*(take_sample(np.sort(side, axis=None)) for side in (actual, array)))),
        is_reference_random=expected.is_single_node
        and not graph.matches_node(expected.node, take_sample(array), array.shape),
    )


class SampleLog:
    """Samples of the tensors that a run does not compare, in which to find where a divergence began."""

    def __init__(self, graph: ReferenceGraph):
        self._graph = graph
        self._samples: list[TensorSample] = []
        self._recent_start = 0

    def add_sample(self, sample: TensorSample) -> None:
        self._samples.append(sample)

    def mark_verified(self) -> None:
        """A tensor has matched the reference, so the samples so far are on other branches."""
        self._recent_start = len(self._samples)

    def pop_root_cause(self) -> TensorSample | None:
        """The first divergent sample since the last verified tensor, or else the last of an earlier branch.
        It is removed, so that it explains only one divergence."""
        recent = self._samples[self._recent_start :]
        earlier = self._samples[max(self._recent_start - _MAX_LOOKBACK_COUNT, 0) : self._recent_start]
        divergent = set(filter(self._is_divergent, (*earlier, *recent)))
        candidates: list[TensorSample] = []
        for sample in recent:
            if sample in divergent:
                candidates.append(sample)
            elif sample.direction == "output":  # a correct result means that the call only took other steps
                candidates = [other for other in candidates if other.call.index <= sample.call.index]
        correct_indices = {
            s.call.index for s in (*earlier, *recent) if s.direction == "output" and s not in divergent
        }
        candidates += [
            sample
            for sample in reversed(earlier)
            if sample in divergent and sample.direction == "output" and not sample.call.is_custom
            if sample.call.weights or get_family(sample.call.kind) == "activation"
            if sample.call.parent_index not in correct_indices
        ]
        if candidates:
            self._samples.remove(candidates[0])
        return next(iter(candidates), None)

    def _is_divergent(self, sample: TensorSample) -> bool:
        nodes, expected_node = (
            self._graph.find_matching_nodes(sample.values, sample.shape),
            sample.expected_node,
        )
        if nodes and expected_node is not None and expected_node not in nodes:
            return self._graph.trace.nodes[expected_node].shape == sample.shape
        return not nodes
