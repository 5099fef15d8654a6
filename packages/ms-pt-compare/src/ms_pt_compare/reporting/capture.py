"""One more layerwise run, which passes each paired call's tensors to a callback."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ms_pt_compare.execution.observers import RunContext
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.protocols.observer import CallOutputs, ExecuteCall, Observer, Tensor
from ms_pt_compare.schema.trace import Call, CallKey, TensorLocation


@dataclass(frozen=True)
class CapturedCall:
    call: Call
    inputs: list[Array]
    """After substitution. Only for the calls in `output_indices`."""
    expected: Array
    actual: Array | None
    """None if the call raised."""
    tree_path: str


def capture_calls(
    session: Session,
    state: ComparisonState,
    output_indices: Mapping[CallKey, int],
    callback: Callable[[CapturedCall], None],
) -> None:
    """The calls in `output_indices` are captured even if they are advisory, at that output instead of
    the first."""
    expectations = state.plan.expectations | {
        key: replace(state.plan.expectations[key], is_advisory=False) for key in output_indices
    }
    session.run_layerwise(
        "writing tensors",
        replace(state.plan, expectations=expectations),
        state.graph,
        state.config,
        wrap_observer=lambda observer, context: _CapturingObserver(
            observer, context, state, output_indices, callback
        ),
    )


@dataclass(frozen=True)
class _CapturingObserver:
    observer: Observer
    context: RunContext
    state: ComparisonState
    output_indices: Mapping[CallKey, int]
    callback: Callable[[CapturedCall], None]

    def observe_call(self, call: Call, inputs: list[Tensor], execute: ExecuteCall) -> CallOutputs:
        expectation, read_tensor = (
            self.context.plan.expectations.get(call.key),
            self.context.tensors.read_tensor,
        )
        if not expectation or expectation.is_advisory or not expectation.outputs:
            return self.observer.observe_call(call, inputs, execute)
        index, attempts = (
            min(self.output_indices.get(call.key, 0), len(expectation.outputs) - 1),
            itertools.count(),
        )
        comparison = self.state.result.comparisons.get(TensorLocation(call.key, "output", index))

        def capture_call(tensors: list[Tensor]) -> CallOutputs:
            if next(attempts):  # a retry
                return execute(tensors)
            expected = self.context.cache.get_array(expectation.outputs[index])
            expected = (
                comparison.layout.rearrange_array(expected) if comparison and comparison.layout else expected
            )
            arrays = [read_tensor(tensor).copy() for tensor in tensors if call.key in self.output_indices]
            captured = CapturedCall(call, arrays, expected, None, "")
            try:
                outputs = execute(tensors)
                if index < len(outputs.tensors):
                    captured = replace(
                        captured,
                        actual=read_tensor(outputs.tensors[index]),
                        tree_path=outputs.specs[index].tree_path,
                    )
                return outputs
            finally:
                self.callback(captured)

        return self.observer.observe_call(call, inputs, capture_call)
