"""The layerwise run: at each paired call, compare the target's inputs and outputs with the reference's, and
substitute the reference's where they differ. Each fault then shows once, at its own location."""

import math
from dataclasses import replace

from ms_pt_compare.execution.divergence import Divergence, select_pending
from ms_pt_compare.execution.observers import CallListener, RunContext
from ms_pt_compare.execution.rematching import Rematcher
from ms_pt_compare.execution.run_config import RunConfig
from ms_pt_compare.execution.tensor_checker import TensorChecker
from ms_pt_compare.execution.weight_loader import WeightLoader
from ms_pt_compare.pairing.plan import CallExpectation, ExpectedTensor
from ms_pt_compare.protocols.observer import CallOutputs, ExecuteCall, TargetError, Tensor
from ms_pt_compare.schema.trace import Call, TensorLocation


class LayerwiseObserver:
    """Decides which tensors of a call are checked, and recovers from a call that differs or raises."""

    def __init__(
        self,
        context: RunContext,
        config: RunConfig,
        loader: WeightLoader,
        listener: CallListener | None = None,
        *,
        is_training: bool = False,
    ):
        self._context, self._config, self._listener = context, config, listener
        self._can_retry = not is_training  # a second call would update running statistics again
        self._expectations = dict(context.plan.expectations)
        self._checker = TensorChecker(context, config, is_training=is_training)
        self._tracker = self._checker.tracker
        self._rematcher = (
            Rematcher(context.plan, context.graph, self._expectations, loader)
            if config.allow_rematching
            else None
        )
        self.result = self._checker.result

    def finish_run(self) -> None:
        self._checker.finish_run()

    def observe_call(self, call: Call, inputs: list[Tensor], execute: ExecuteCall) -> CallOutputs:
        self._rematch_call(call, inputs)
        expectation = self._expectations.get(call.key)
        # Containers were paired by their content, which rematching has changed.
        is_stale = expectation and self.result.rematched_pairs and not expectation.pair and not call.is_root
        if expectation is None or expectation.is_advisory or is_stale:
            container = expectation.reference if expectation and not expectation.pair else None
            self._checker.record_sample(call, "input", inputs, container.inputs if container else [])
            outputs = execute(inputs)
            self._checker.record_sample(
                call, "output", outputs.tensors, container.outputs if container else []
            )
        else:
            outputs = self._compare_call(call, expectation, list(inputs), execute)
        self._context.progress.count_step()
        if self._listener:
            self._listener(call, expectation, outputs, self.result)
        return outputs

    def _rematch_call(self, call: Call, inputs: list[Tensor]) -> None:
        if not (self._rematcher and (alternatives := self._rematcher.pop_alternatives(call)) and inputs):
            return
        if not self._checker.get_verified_comparison(inputs[0], self._expectations[call.key].inputs[0]):
            first_input = self._context.tensors.read_tensor(inputs[0])
            self.result.rematched_pairs[:0] = self._rematcher.rematch_call(call, alternatives, first_input)

    def _compare_call(
        self, call: Call, expectation: CallExpectation, inputs: list[Tensor], execute: ExecuteCall
    ) -> CallOutputs:
        cache, find_causes = self._context.cache, self._tracker.taint.find_causes
        is_leaf = not call.is_custom or bool(expectation.pair and not call.is_root)
        expected_inputs = expectation.inputs[: len(inputs)]
        if inputs and _is_padded_separately(call, expectation):
            self._inspect_padded_input(call, expectation, inputs)
            expected_inputs = ()
        input_causes = []
        for index, expected in enumerate(expected_inputs):
            location = TensorLocation(call.key, "input", index)
            inputs[index] = self._checker.check_tensor(
                call, expectation, location, inputs[index], expected, find_causes(expected.node)
            )
            input_causes += self._tracker.causes_by_location.get(location, [])
        other_inputs = zip(inputs, expectation.reference.inputs, strict=False)
        for tensor, spec in list(other_inputs)[len(expected_inputs) :]:
            self._checker.clear_taint(tensor, spec.node)
        # Only a pending divergence, or an input that is not compared, can carry an error into the call.
        input_causes = select_pending(input_causes)
        input_causes += [
            cause
            for spec in expectation.reference.inputs[len(expected_inputs) :]
            for cause in find_causes(spec.node)
        ]
        if not is_leaf:
            cache.release_arrays(expectation.inputs)
        try:
            if is_leaf and self._can_retry and expected_inputs and not input_causes:
                outputs = self._execute_with_retry(call, expectation, inputs, expected_inputs, execute)
            else:
                outputs = execute(inputs)
        except TargetError as failure:
            causes = input_causes if is_leaf else self._find_container_causes(call, expectation)
            outputs = self._create_stub_outputs(call, expectation, failure, causes)
        else:
            tensors = list(outputs.tensors)
            for index, expected in self._context.pair_outputs(call, outputs, expectation):
                causes = input_causes if is_leaf and expectation.inputs else find_causes(expected.node)
                location = TensorLocation(call.key, "output", index)
                tensors[index] = self._checker.check_tensor(
                    call, expectation, location, tensors[index], expected, causes
                )
            outputs = replace(outputs, tensors=tensors)
        if call.is_root and not outputs.is_stub:
            self.result.reference_outputs = list(map(cache.get_array, expectation.outputs))
        cache.release_arrays(expectation.inputs + expectation.outputs if is_leaf else expectation.outputs)
        return outputs

    def _execute_with_retry(
        self,
        call: Call,
        expectation: CallExpectation,
        inputs: list[Tensor],
        expected_inputs: tuple[ExpectedTensor, ...],
        execute: ExecuteCall,
    ) -> CallOutputs:
        """If the layer raises or differs, retry it on the reference's exact inputs. If it then matches, its
        inputs were wrong, although they matched in another layout or within the tolerance."""
        first_attempt = _try_call(execute, inputs)
        if isinstance(first_attempt, CallOutputs) and self._checker.verify_outputs(
            call, expectation, first_attempt
        ):
            return first_attempt
        exact_inputs = [
            self._context.tensors.create_tensor(self._context.cache.get_array(expected), tensor)
            for tensor, expected in zip(inputs, expected_inputs, strict=False)
        ]
        retry = _try_call(execute, exact_inputs + inputs[len(exact_inputs) :])
        if isinstance(retry, CallOutputs) and self._checker.verify_outputs(
            call, expectation, retry, remember=False
        ):
            self.result.has_substitutions = True
            for index, expected in enumerate(expected_inputs):
                self._checker.check_exact_layout(
                    call, expectation, TensorLocation(call.key, "input", index), inputs[index], expected
                )
            return retry
        if isinstance(first_attempt, TargetError):
            raise first_attempt
        return first_attempt

    def _find_container_causes(self, call: Call, expectation: CallExpectation) -> list[Divergence]:
        """The divergences that may have made a container raise."""
        causes = [
            cause
            for expected in expectation.outputs
            for cause in self._tracker.taint.find_causes(expected.node)
        ]
        return causes or [
            item for item in select_pending(self._tracker.divergences) if item.call.index > call.index
        ]

    def _create_stub_outputs(
        self, call: Call, expectation: CallExpectation, failure: TargetError, causes: list[Divergence]
    ) -> CallOutputs:
        """Continue after a call that raised, with the reference's outputs."""
        location = TensorLocation(call.key, "output")
        input_specs = zip(call.inputs, expectation.reference.inputs, strict=False)
        has_same_dtypes = all(actual.is_float == expected.is_float for actual, expected in input_specs)
        if not causes or (failure.missing_kernel and has_same_dtypes):
            causes = [Divergence(call, location, expectation, failure=failure)]
            self._tracker.add_divergence(causes[0])
        self._tracker.resolve_pending(causes)
        if not expectation.outputs and not call.is_root:
            raise failure
        self._tracker.causes_by_location[location] = causes
        tensors = list(map(self._checker.create_reference_tensor, expectation.outputs))
        is_fused = expectation.pair and not expectation.is_one_to_one
        return CallOutputs(
            tensors, [], 0 if is_fused else expectation.reference.output_structure, is_stub=True
        )

    def _inspect_padded_input(self, call: Call, expectation: CallExpectation, inputs: list[Tensor]) -> None:
        """Record zero padding before a max pool, and remove the padding if a fix has moved it inside."""
        shape, tensors = call.inputs[0].shape, self._context.tensors
        if math.prod(shape) <= math.prod(expectation.reference.inputs[0].shape):
            return
        array = self._context.cache.get_array(expectation.inputs[0])
        if call.kind == "maxpool":
            corners = tensors.read_tensor(inputs[0]).reshape(*shape[:2], -1)[..., -1]
            if not corners.any() and array.min() < 0:
                self.result.zero_padded_max_pools.append(call.key)
        if call.path in self._config.overrides.replaced_cells:
            inputs[0] = tensors.create_tensor(array)
            self.result.has_substitutions = True


def _try_call(execute: ExecuteCall, inputs: list[Tensor]) -> CallOutputs | TargetError:
    try:
        return execute(inputs)
    except TargetError as failure:
        return failure


def _is_padded_separately(call: Call, expectation: CallExpectation) -> bool:
    """Whether one side pads before the layer and the other inside it. Then only the outputs compare."""
    reference = expectation.reference
    if (
        "kernel_size" not in call.settings
        or not expectation.inputs
        or call.settings.get("padding") == reference.settings.get("padding")
    ):
        return False
    shape, reference_shape = call.inputs[0].shape, reference.inputs[0].shape
    return (
        shape != reference_shape and shape[:2] == reference_shape[:2] and len(shape) == len(reference_shape)
    )
