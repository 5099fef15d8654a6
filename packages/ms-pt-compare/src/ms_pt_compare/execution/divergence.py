"""Divergences, and the state machine that decides which of them are faults.

A divergence is a location where the target first differs from the reference. A large one starts PENDING:
the target keeps its own tensor for a few layers, because it may only be computing in another order.

    PENDING -> PERSISTENT   the difference outlasts `_MAX_PENDING_LAYER_COUNT` weighted layers, reaches the
                            output or an exception, or decays instead of vanishing
    PENDING -> AMBIGUOUS    the same, but together with an earlier divergence, which may be the only cause
    PENDING -> TRANSIENT    the run ends without either

Any other divergence starts PERSISTENT. The next run substitutes the reference's tensor at each persistent
divergence at once, to check the layers that it hid.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from ms_pt_compare.execution.evidence import DivergenceEvidence
from ms_pt_compare.execution.taint import TaintMap
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import SHAPE_MISMATCH, TensorComparison
from ms_pt_compare.pairing.plan import CallExpectation, ExpectedTensor
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.schema.trace import Call, TensorLocation

_MAX_PENDING_LAYER_COUNT = 6  # the weighted layers of an attention block


class DivergenceState(Enum):
    PENDING = auto()
    PERSISTENT = auto()
    AMBIGUOUS = auto()
    TRANSIENT = auto()


@dataclass(eq=False)
class Divergence:
    call: Call
    location: TensorLocation
    expectation: CallExpectation
    comparison: TensorComparison = SHAPE_MISMATCH
    evidence: DivergenceEvidence | None = None
    failure: TargetError | None = None
    """Set instead of `evidence` if the call raised."""
    state: DivergenceState = DivergenceState.PERSISTENT
    was_pending: bool = False
    pending_layer_count: int = 0

    @property
    def is_fault(self) -> bool:
        return self.state in (DivergenceState.PERSISTENT, DivergenceState.AMBIGUOUS)

    @property
    def is_in_builtin_layer(self) -> bool:
        """As opposed to the user's code between layers."""
        return self.location.direction == "output" and not self.call.is_custom

    @property
    def may_be_transient(self) -> bool:
        """Later code can compensate for a bias, a shape or another function, but not for other settings."""
        is_comparable = self.is_in_builtin_layer and self.comparison.error
        differences = compare_settings(self.call, self.expectation.reference) if is_comparable else []
        can_compensate = all(item.name in ("bias", "kind") or item.is_training_only for item in differences)
        return self.comparison.is_large_error and can_compensate


class DivergenceTracker:
    """The only code that changes a divergence's state. It sees comparisons, and no tensors."""

    def __init__(self, node_parents: list[tuple[int, ...]], input_count: int):
        self.divergences: list[Divergence] = []
        self.causes_by_location: dict[TensorLocation, list[Divergence]] = {}
        self.taint: TaintMap[Divergence] = TaintMap(node_parents)
        for node in range(input_count):
            self.taint.mark_verified(node)

    def add_divergence(self, divergence: Divergence, *, allow_pending: bool = False) -> None:
        if allow_pending and divergence.may_be_transient:
            divergence.state, divergence.was_pending = DivergenceState.PENDING, True
        self.divergences.append(divergence)
        self.causes_by_location[divergence.location] = [divergence]
        if divergence.evidence:
            self.taint.mark_tainted(divergence.evidence.unverified_nodes, [divergence])

    def record_match(
        self, expected: ExpectedTensor, causes: Iterable[Divergence], comparison: TensorComparison
    ) -> None:
        """A tensor downstream of `causes` matches. That clears them only if their error was undone."""
        for cause in select_pending(causes):
            # A tensor that only shares a tainted ancestor with the divergence says nothing about it.
            if cause.evidence and not self.taint.depends_on(expected.node, cause.evidence.expected.nodes):
                continue
            shrink_limit = cause.comparison.error_ratio / tolerances.VANISHING_FACTOR
            has_decayed = comparison.exceeds_drift_limit and comparison.error_ratio > shrink_limit
            if has_decayed or not comparison.is_informative:
                cause.state = DivergenceState.PERSISTENT

    def record_mismatch(
        self, call: Call, location: TensorLocation, expected: ExpectedTensor, causes: list[Divergence]
    ) -> None:
        self.causes_by_location[location] = causes
        self.taint.mark_tainted(expected.nodes, causes)
        pending = select_pending(causes)
        if location.direction == "output" and call.weights:
            for cause in pending:
                cause.pending_layer_count += 1
        if call.is_root or any(cause.pending_layer_count > _MAX_PENDING_LAYER_COUNT for cause in pending):
            self.resolve_pending(pending)

    def resolve_pending(self, causes: Iterable[Divergence]) -> None:
        """At least one of `causes` is a fault. The later ones are retried once the first is substituted."""
        for index, cause in enumerate(sorted(select_pending(causes), key=self.divergences.index)):
            cause.state = DivergenceState.AMBIGUOUS if index else DivergenceState.PERSISTENT

    def mark_verified(self, expected: ExpectedTensor) -> None:
        for node in expected.nodes:
            # One slice of a fused layer's output does not clear a divergence in another.
            if expected.rows is None or not select_pending(self.taint.find_causes(node)):
                self.taint.mark_verified(node)

    def finish_run(self) -> None:
        for divergence in select_pending(self.divergences):
            divergence.state = DivergenceState.TRANSIENT


def select_pending(divergences: Iterable[Divergence]) -> list[Divergence]:
    return [divergence for divergence in divergences if divergence.state is DivergenceState.PENDING]
