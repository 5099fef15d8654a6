"""The observers that leave the target's tensors alone, and what they share with the layerwise one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ms_pt_compare.execution.progress import Progress
from ms_pt_compare.execution.reference_cache import ReferenceTensorCache
from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.execution.run_config import RunResult
from ms_pt_compare.numerics.comparison import TensorComparator, TensorComparison, describe_mismatch
from ms_pt_compare.pairing.output_matching import match_outputs
from ms_pt_compare.pairing.plan import CallExpectation, ExpectedTensor, Plan
from ms_pt_compare.protocols.backend import TensorOperations
from ms_pt_compare.protocols.observer import CallOutputs, ExecuteCall, Tensor
from ms_pt_compare.schema.trace import Call, TensorLocation
from tierkit.models.precision import DevicePrecision

CallListener = Callable[[Call, CallExpectation | None, CallOutputs, RunResult], None]
"""Called after each call has been compared."""


@dataclass(frozen=True)
class RunContext:
    """What an observer compares with."""

    plan: Plan
    graph: ReferenceGraph
    cache: ReferenceTensorCache
    tensors: TensorOperations
    comparator: TensorComparator
    progress: Progress
    device_precision: DevicePrecision

    def compare_tensor(
        self, tensor: Tensor, expected: ExpectedTensor, allow_layouts: bool
    ) -> TensorComparison:
        actual, array = self.tensors.read_tensor(tensor), self.cache.get_array(expected)
        dtype, mask = self.graph.dtypes[expected.node], self.graph.attention_mask
        comparison = self.comparator.compare_tensors(actual, array, dtype, allow_layouts=allow_layouts)
        if comparison.is_match or mask is None or actual.shape != array.shape:
            return comparison
        for axis in (1, 2):  # the positions of hidden states, or of heads and caches
            if array.ndim == axis + 2 and (len(array), array.shape[axis]) == mask.shape:
                tokens, expected_tokens = (np.moveaxis(item, axis, 1)[mask] for item in (actual, array))
                if (unpadded := self.comparator.compare_tensors(tokens, expected_tokens, dtype)).is_match:
                    return replace(unpadded, ignores_padding=True)
        return comparison

    def pair_outputs(
        self, call: Call, outputs: CallOutputs, expectation: CallExpectation
    ) -> list[tuple[int, ExpectedTensor]]:
        """The index of each output to compare, with what to expect: by tree path, or else by position."""
        paths = [spec.tree_path for spec in outputs.specs]
        reference_paths = (self.graph.trace.root if call.is_root else expectation.reference).output_paths
        has_equal_count = len(paths) == len(expectation.outputs)
        if call.is_root or (has_equal_count and len(paths) == len(reference_paths)):
            matches = match_outputs(paths, reference_paths)
            return [(index, expectation.outputs[other]) for other, index in matches.items()]
        return list(enumerate(expectation.outputs[: len(paths) if has_equal_count else min(len(paths), 1)]))


class PassThroughObserver:
    is_comparing = False  # so the lines that it executes do not count as checked

    def __init__(self, progress: Progress):
        self._progress = progress

    def observe_call(self, call: Call, inputs: list[Tensor], execute: ExecuteCall) -> CallOutputs:
        self._progress.count_step()
        return execute(inputs)


class EndToEndObserver:
    """Compares each paired call's outputs, and substitutes nothing."""

    def __init__(self, context: RunContext):
        self.result = RunResult()
        self._context = context

    def observe_call(self, call: Call, inputs: list[Tensor], execute: ExecuteCall) -> CallOutputs:
        context, outputs = self._context, execute(inputs)
        context.progress.count_step()
        expectation = context.plan.expectations.get(call.key)
        if expectation is None or expectation.is_advisory:
            return outputs
        for index, expected in context.pair_outputs(call, outputs, expectation):
            location, tensor = TensorLocation(call.key, "output", index), outputs.tensors[index]
            comparison = self.result.comparisons[location] = context.compare_tensor(
                tensor, expected, not call.is_root
            )
            if call.is_root and not comparison.is_match:
                arrays = context.tensors.read_tensor(tensor), context.cache.get_array(expected)
                self.result.output_descriptions[location] = describe_mismatch(
                    *arrays, comparison.tolerance, comparison.error
                )
        context.cache.release_arrays(expectation.outputs)
        return outputs
