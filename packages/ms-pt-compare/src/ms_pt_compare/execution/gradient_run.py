"""The layerwise backward pass: each layer's output gradient is compared with the reference's, and replaced
by it. A wrong gradient then shows once, where it arises."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ms_pt_compare.execution.divergence import select_pending
from ms_pt_compare.execution.layerwise import LayerwiseObserver
from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.execution.run_config import RunConfig, RunResult
from ms_pt_compare.execution.session import Session
from ms_pt_compare.execution.taint import TaintMap
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import TensorComparator, describe_mismatch, to_error_metrics
from ms_pt_compare.numerics.layouts import Layout
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.output_matching import is_cache_path, match_outputs
from ms_pt_compare.pairing.plan import CallExpectation, ExpectedTensor, Plan
from ms_pt_compare.protocols.backend import BackwardResult, LossTerms
from ms_pt_compare.protocols.observer import CallOutputs, Tensor
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import ErrorMetrics
from ms_pt_compare.schema.trace import Call, TensorLocation
from tierkit.models.arrays import Difference, measure_difference
from tierkit.models.noise import generate_noise


@dataclass(frozen=True, eq=False)
class GradientDivergence:
    call: Call | None
    """The layer at whose output the gradient is wrong; None for an input of the model."""
    unverified_nodes: list[int]
    error: ErrorMetrics
    description: str
    is_zero: bool


@dataclass(frozen=True)
class GradientResult:
    forward: RunResult
    backward: BackwardResult
    divergences: list[GradientDivergence]
    taint: TaintMap[GradientDivergence]
    output_gradient_norms: dict[str, float]
    """By layer: the scale against which a weight gradient near zero is judged."""
    reference_items: dict[str, Array]
    has_unreached_hooks: bool
    comparator: TensorComparator


def compute_norm(array: Array) -> float:
    return math.sqrt(float(np.vdot(array, array)))


def run_gradients(
    session: Session, plan: Plan, graph: ReferenceGraph, config: RunConfig, *, reach_all_hooks: bool
) -> GradientResult:
    """`reach_all_hooks` also sends a zero gradient to the layers that would get none."""
    return _GradientComparison(session, plan, graph, reach_all_hooks).run_model(config)


def _needs_hook(call: Call, expectation: CallExpectation | None) -> bool:
    """Only a weighted layer's gradient is equal in every correct target: max pools break ties freely."""
    is_compared = expectation and expectation.pair and not expectation.is_advisory
    return bool(is_compared and not call.is_root and (call.weights or call.is_custom))


class _GradientComparison:
    def __init__(self, session: Session, plan: Plan, graph: ReferenceGraph, reach_all_hooks: bool):
        self._session, self._plan, self._graph, self._reach_all_hooks = session, plan, graph, reach_all_hooks
        self._tensors = session.backend.tensors
        self._taint: TaintMap[GradientDivergence] = TaintMap(graph.consumers)
        self._divergences: list[GradientDivergence] = []
        self._norms: dict[str, float] = {}
        self._loss_terms: LossTerms = []
        self._unreached_hooks: set[TensorLocation] = set()
        self._hooked_outputs = [
            expected
            for call in plan.target.calls
            if _needs_hook(call, plan.expectations.get(call.key))
            for expected in plan.expectations[call.key].outputs
        ]
        self._sliced_nodes = {
            node for expected in self._hooked_outputs if expected.rows for node in expected.nodes
        }

    def run_model(self, config: RunConfig) -> GradientResult:
        session, inputs = self._session, self._graph.inputs
        nodes = {
            *range(len(inputs.arrays)),
            *(node for expected in self._hooked_outputs for node in expected.nodes),
        }
        keys = [*(f"g{node}" for node in nodes), "weight-gradients", "statistics"]
        context, self._stream = session.start_run(
            "comparing gradients", self._plan, self._graph, RequestType.TRAINING_VALUES, extra_keys=keys
        )
        observer = LayerwiseObserver(context, config, session.loader, self._register_hooks, is_training=True)
        backward = session.backend.trainer.compute_gradients(
            inputs, observer, config.overrides, lambda: self._loss_terms
        )
        observer.finish_run()
        for node, actual in backward.input_gradients.items():
            if (expected := self._get_expected_gradient(ExpectedTensor((node,)))) is not None:
                self._compare_gradient(None, (node,), actual, expected)
        items = {key: value for key, value in self._stream.iter_remaining_items() if "/" in key}
        return GradientResult(
            observer.result,
            backward,
            self._divergences,
            self._taint,
            self._norms,
            items,
            bool(self._unreached_hooks),
            session.model_comparator,
        )

    def _register_hooks(
        self, call: Call, expectation: CallExpectation | None, outputs: CallOutputs, result: RunResult
    ) -> None:
        if call.is_root:
            # The reference weights each output with noise whose seed is the output's index.
            paths = [spec.tree_path for spec in outputs.specs]
            reference_paths = self._graph.trace.root.output_paths
            for seed, index in match_outputs(paths, reference_paths).items():
                if (spec := outputs.specs[index]).is_float and not is_cache_path(reference_paths[seed]):
                    self._loss_terms.append((outputs.tensors[index], generate_noise(spec.shape, seed)))
        is_identity = call.inputs and outputs.specs and call.inputs[0].node == outputs.specs[0].node
        if not expectation or not _needs_hook(call, expectation) or is_identity:
            return
        for index, (tensor, expected) in enumerate(zip(outputs.tensors, expectation.outputs, strict=False)):
            location = TensorLocation(call.key, "output", index)
            comparison = result.comparisons.get(location)
            if not (comparison and comparison.error) or select_pending(
                result.causes_by_location.get(location, [])
            ):
                continue
            hook = functools.partial(self._check_output_gradient, call, location, expected, comparison.layout)
            if self._tensors.is_floating_point(tensor) and self._tensors.register_gradient_hook(tensor, hook):
                self._unreached_hooks.add(location)
                if self._reach_all_hooks:
                    self._loss_terms.append((tensor, None))

    def _get_expected_gradient(self, expected: ExpectedTensor) -> Array | None:
        arrays = []
        for node in expected.nodes:
            array = (self._stream.get_item if node in self._sliced_nodes else self._stream.pop_item)(
                f"g{node}"
            )
            if array is None:
                return None
            arrays.append(array if array.size else np.zeros(self._graph.trace.nodes[node].shape, np.float32))
        return expected.combine_arrays(arrays)

    def _check_output_gradient(
        self,
        call: Call,
        location: TensorLocation,
        expected: ExpectedTensor,
        layout: Layout | None,
        gradient: Tensor,
    ) -> Tensor:
        self._session.progress.count_step()
        self._unreached_hooks.discard(location)
        if (array := self._get_expected_gradient(expected)) is None:
            return gradient
        actual, array = (
            self._tensors.read_tensor(gradient),
            layout.rearrange_array(array) if layout else array,
        )
        # The target has to mask the padding row's gradient outside the layer. The weight's gradient shows
        # if it did.
        if (
            self._plan.expectations[call.key].reference.settings.get("padding_idx") is not None
            and actual.any()
        ):
            array = array * actual.any(-1, keepdims=True)
        self._norms[call.path] = max(self._norms.get(call.path, 0), compute_norm(array))
        difference = self._compare_gradient(call, expected.nodes, actual, array)
        return (
            gradient
            if difference.relative_l2 < tolerances.GRADIENT_DRIFT
            else self._tensors.create_tensor(array, gradient)
        )

    def _compare_gradient(
        self, call: Call | None, nodes: tuple[int, ...], actual: Array, expected: Array
    ) -> Difference:
        difference = measure_difference(actual, expected)
        tolerance = self._session.model_comparator.adjust_tolerance(tolerances.GRADIENT)
        if difference.relative_l2 > tolerance and not self._is_negligible(actual, expected):
            unverified_nodes, causes = (
                self._taint.list_unverified_nodes(nodes[-1]),
                self._taint.find_causes(nodes[-1]),
            )
            if not causes:
                error = to_error_metrics(difference)
                description = describe_mismatch(actual, expected, tolerance, error)
                causes = [GradientDivergence(call, unverified_nodes, error, description, not actual.any())]
                self._divergences += causes
            self._taint.mark_tainted(unverified_nodes[1:], causes)
        for node in nodes:
            self._taint.mark_verified(node)
        return difference

    def _is_negligible(self, *gradients: Array) -> bool:
        return max(map(compute_norm, gradients)) < tolerances.NEGLIGIBLE_GRADIENT * max(
            self._norms.values(), default=0
        )
