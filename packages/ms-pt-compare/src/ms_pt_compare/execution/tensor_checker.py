"""The layerwise run's handling of one tensor: compare it, record a divergence, and substitute it."""

from dataclasses import replace

from ms_pt_compare.execution.divergence import Divergence, DivergenceTracker
from ms_pt_compare.execution.evidence import SampleLog, TensorSample, collect_evidence
from ms_pt_compare.execution.observers import RunContext
from ms_pt_compare.execution.run_config import RunConfig, RunResult
from ms_pt_compare.execution.substitution import TensorSubstitutor
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import TensorComparison
from ms_pt_compare.numerics.sampling import take_sample
from ms_pt_compare.pairing.plan import CallExpectation, ExpectedTensor
from ms_pt_compare.protocols.observer import CallOutputs, Tensor
from ms_pt_compare.schema.findings import ErrorMetrics
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.trace import Call, Direction, TensorLocation, TensorSpec

_NO_ERROR = ErrorMetrics(0, 0, 0, 1)


class TensorChecker:
    def __init__(self, context: RunContext, config: RunConfig, *, is_training: bool):
        self._context, self._config, self._is_training = context, config, is_training
        self.tracker = DivergenceTracker(context.graph.parents, len(context.graph.inputs.arrays))
        self.result = RunResult(
            divergences=self.tracker.divergences, causes_by_location=self.tracker.causes_by_location
        )
        self._substitutor = TensorSubstitutor(context.tensors, context.graph, keep_gradients=is_training)
        self._sample_log = SampleLog(context.graph)
        self._verified: IdentityMap[tuple[ExpectedTensor, TensorComparison]] = IdentityMap()
        self._layout_change: tuple[Call, Direction] | None = None
        """Where the target's tensors began to match in another layout."""

    def finish_run(self) -> None:
        self._substitutor.restore_tensors()
        self.tracker.finish_run()

    def check_tensor(
        self,
        call: Call,
        expectation: CallExpectation,
        location: TensorLocation,
        tensor: Tensor,
        expected: ExpectedTensor,
        causes: list[Divergence],
    ) -> Tensor:
        """Returns the tensor to continue with. `causes` are the divergences upstream of it."""
        if inserted_cell := self._config.overrides.inserted_cells.get(location):
            tensor = inserted_cell(tensor)
        comparison = None if call.is_root else self.get_verified_comparison(tensor, expected)
        comparison = comparison or self._compare_tensor(tensor, expected, allow_layouts=not call.is_root)
        if not (call.is_root or expectation.pair or comparison.error):  # the containers' boundaries differ
            self.record_sample(call, location.direction, [tensor], [])
            return tensor
        self.result.comparisons[location] = comparison
        if comparison.is_match:
            self._layout_change = (
                (self._layout_change or (call, location.direction)) if comparison.layout else None
            )
            self.tracker.record_match(expected, causes, comparison)
            # In training a ReLU's mask must be the reference's bit for bit, or the gradients differ.
            has_drifted = comparison.error_ratio > 0 if self._is_training else comparison.exceeds_drift_limit
            if has_drifted and not call.is_root:
                return self._substitute_tensor(tensor, location, expected, comparison)
            self._mark_verified(tensor, expected, comparison)
            return tensor
        if not causes:
            allow_pending = (
                self._config.allow_pending
                and not call.is_root
                and location not in self._config.persistent_locations
            )
            causes = [self._build_divergence(call, expectation, location, tensor, expected, comparison)]
            self.tracker.add_divergence(causes[0], allow_pending=allow_pending)
        self.tracker.record_mismatch(call, location, expected, causes)
        if not call.is_root and all(cause.is_fault for cause in causes):
            return self._substitute_tensor(tensor, location, expected, comparison)
        return tensor

    def check_exact_layout(
        self,
        call: Call,
        expectation: CallExpectation,
        location: TensorLocation,
        tensor: Tensor,
        expected: ExpectedTensor,
    ) -> None:
        comparison = self._compare_tensor(tensor, expected, allow_layouts=False)
        if not comparison.is_match:
            self.result.comparisons[location] = comparison
            self.tracker.add_divergence(
                self._build_divergence(call, expectation, location, tensor, expected, comparison)
            )

    def verify_outputs(
        self, call: Call, expectation: CallExpectation, outputs: CallOutputs, *, remember: bool = True
    ) -> bool:
        """Whether all outputs match. With `remember`, `check_tensor` need not compare them again."""
        for index, expected in self._context.pair_outputs(call, outputs, expectation):
            comparison = self._compare_tensor(
                outputs.tensors[index], expected, allow_layouts=not call.is_root
            )
            if not comparison.is_match:
                return False
            if remember:
                self._verified[outputs.tensors[index]] = expected, comparison
        return bool(outputs.tensors)

    def clear_taint(self, tensor: Tensor, node: int) -> None:
        """For an input that is not compared: a tensor that a faulty layer also used may well be right."""
        if self.tracker.taint.is_tainted(node):
            array = self._context.tensors.read_tensor(tensor)
            if self._context.graph.matches_node(node, take_sample(array), array.shape):
                self.tracker.taint.mark_verified(node)

    def get_verified_comparison(self, tensor: Tensor, expected: ExpectedTensor) -> TensorComparison | None:
        entry = self._verified.get(tensor)
        return entry[1] if entry and entry[0] == expected else None

    def create_reference_tensor(self, expected: ExpectedTensor) -> Tensor:
        self.result.has_substitutions = True
        tensor = self._context.tensors.create_tensor(self._context.cache.get_array(expected))
        self._mark_verified(
            tensor, expected, TensorComparison(is_match=True, error_ratio=0, is_informative=True)
        )
        return tensor

    def record_sample(
        self, call: Call, direction: Direction, tensors: list[Tensor], reference_specs: list[TensorSpec]
    ) -> None:
        """Sample the first of a call's tensors that are not compared."""
        if tensors and self._verified.get(tensors[0]) is None:
            array = self._context.tensors.read_tensor(tensors[0])
            expected_node = reference_specs[0].node if reference_specs else None
            self._sample_log.add_sample(
                TensorSample(call, direction, take_sample(array), array.shape, expected_node)
            )

    def _compare_tensor(
        self, tensor: Tensor, expected: ExpectedTensor, *, allow_layouts: bool
    ) -> TensorComparison:
        comparison, graph = self._context.compare_tensor(tensor, expected, allow_layouts), self._context.graph
        if comparison.is_match or not (comparison.error and comparison.tolerance):
            return comparison
        multiplier = graph.get_rounding_allowance(expected.node) / comparison.tolerance
        if not comparison.is_large_error or graph.has_unit_weights:
            unverified_nodes = self.tracker.taint.list_unverified_nodes(expected.node)
            operations = [graph.trace.nodes[node].operation for node in unverified_nodes]
            device_tolerance = tolerances.get_device_tolerance(self._context.device_precision, operations)
            estimate = graph.estimate_tolerance_multiplier(expected.node, unverified_nodes)
            multiplier = max(multiplier, estimate, device_tolerance / comparison.tolerance)
        return comparison.scale_tolerance(max(multiplier, 1))

    def _build_divergence(
        self,
        call: Call,
        expectation: CallExpectation,
        location: TensorLocation,
        tensor: Tensor,
        expected: ExpectedTensor,
        comparison: TensorComparison,
    ) -> Divergence:
        context, unverified_nodes = self._context, self.tracker.taint.list_unverified_nodes(expected.node)
        arrays = context.tensors.read_tensor(tensor), context.cache.get_array(expected)
        evidence = collect_evidence(*arrays, expected, comparison, unverified_nodes, context.graph)
        if evidence.is_permutation and self._layout_change and (self._verified.get(tensor) or call.is_root):
            evidence = replace(
                evidence, root_cause=TensorSample(*self._layout_change, evidence.sample, evidence.shape)
            )
        elif location.direction == "input" or call.has_children:
            evidence = replace(evidence, root_cause=self._sample_log.pop_root_cause())
        return Divergence(call, location, expectation, comparison, evidence)

    def _substitute_tensor(
        self, tensor: Tensor, location: TensorLocation, expected: ExpectedTensor, comparison: TensorComparison
    ) -> Tensor:
        self.result.has_substitutions = True
        array = self._context.cache.get_array(expected)
        array = comparison.layout.rearrange_array(array) if comparison.layout else array
        new_tensor, is_complete = self._substitutor.substitute_tensor(
            tensor, array, expected.node, location.direction, comparison.is_match
        )
        exact_match = replace(comparison, is_match=True, error_ratio=0, error=_NO_ERROR)
        self._mark_verified(new_tensor, expected, exact_match, clear_taint=is_complete or comparison.is_match)
        return new_tensor

    def _mark_verified(
        self,
        tensor: Tensor,
        expected: ExpectedTensor,
        comparison: TensorComparison,
        *,
        clear_taint: bool = True,
    ) -> None:
        self._verified[tensor] = expected, comparison
        self._sample_log.mark_verified()
        if clear_taint:
            self.tracker.mark_verified(expected)
