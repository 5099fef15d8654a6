"""--precision: each side is judged by its distance from the float32 result."""

from dataclasses import replace
from typing import Any

import numpy as np

from ms_pt_compare.diagnosis.candidates import build_root_finding
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array, measure_distance, take_sample
from ms_pt_compare.pairing.output_matching import match_outputs
from ms_pt_compare.protocols.observer import CallOutputs, ExecuteCall, ModelOverrides, Tensor
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import CheckResult, Finding, create_fault
from ms_pt_compare.schema.fixes import Instruction
from ms_pt_compare.schema.trace import Call, CallKey, TensorLocation, format_path
from tierkit.models.arrays import measure_difference


class _LowPrecisionObserver:
    """Casts each layer's inputs, and keeps a sample of each output."""

    def __init__(self, session: Session, dtype: str):
        self.samples: dict[Call, Array] = {}
        self.outputs: list[Array] = []
        self._tensors, self._progress, self._dtype = session.backend.tensors, session.progress, dtype

    def observe_call(self, call: Call, inputs: list[Tensor], execute: ExecuteCall) -> CallOutputs:
        self._progress.count_step()
        outputs = execute([self._tensors.cast_float_tensor(tensor, self._dtype) for tensor in inputs])
        if outputs.tensors:
            self.samples[call] = take_sample(self._tensors.read_tensor(outputs.tensors[0]))
        if call.is_root:
            self.outputs = list(map(self._tensors.read_tensor, outputs.tensors))
        return outputs


def check_precision(
    session: Session,
    state: ComparisonState,
    dtype: str,
    overrides: ModelOverrides,
    *,
    matches_in_float32: bool,
) -> CheckResult:
    plan = state.plan

    def report_unchecked(reason: object, **details: Any) -> CheckResult:
        return CheckResult(
            [
                replace(
                    build_root_finding(
                        plan, "precision", f"{dtype} was not checked: {reason}"
                    ).to_unchecked(),
                    **details,
                )
            ]
        )

    if not matches_in_float32:
        return report_unchecked("float32 differs")
    session.start_stage(f"running in {dtype}", plan, len(plan.target.calls))
    items = dict(session.reference.request_items(RequestType(dtype)))
    observer = _LowPrecisionObserver(session, dtype)
    with session.backend.model.cast_weights(dtype, overrides):
        _, failure = session.backend.runner.trace_model(state.graph.inputs, observer, overrides)
    if failure and failure.call:
        path, source = failure.call.path, failure.source or plan.target.get_source(plan.target.root)
        return report_unchecked(
            items.get("failed", failure),
            ms_layer=path,
            pt_layer=plan.reference_paths.get(path),
            ms_source=source,
        )
    if failure or "failed" in items:
        return report_unchecked(items.get("failed", failure))
    order = match_outputs(plan.target.root.output_paths, plan.reference.root.output_paths)
    exact_outputs = {
        index: array
        for index, array in enumerate(state.result.reference_outputs)
        if array.dtype.kind == "f" and index in order
    }
    target_error = max(
        (
            measure_difference(observer.outputs[order[i]], exact).relative_l2
            for i, exact in exact_outputs.items()
        ),
        default=0,
    )
    reference_error = max(
        (measure_difference(items[f"output/{i}"], exact).relative_l2 for i, exact in exact_outputs.items()),
        default=np.inf,
    )
    if not np.isfinite(reference_error):
        return report_unchecked("PyTorch gives no finite floating-point output in it")
    evidence = (
        f"{dtype} the port's output is {target_error:.2g} from the float32 result, "
        f"and PyTorch's {reference_error:.2g}"
    )
    if target_error <= _compute_tolerance(reference_error, dtype):
        return CheckResult(summaries=[f"In {evidence}."])
    reference_samples = {
        CallKey(*key): row for key, row in zip(items["calls"], items["samples"], strict=True)
    }
    return CheckResult(
        [
            replace(
                _find_imprecise_layer(state, observer.samples, reference_samples, dtype),
                evidence=f"in {evidence}",
            )
        ]
    )


def _compute_tolerance(reference_error: float, dtype: str) -> float:
    return tolerances.LOW_PRECISION_MULTIPLIER * max(reference_error, tolerances.UNIT_ROUNDOFF[dtype])


def _find_imprecise_layer(
    state: ComparisonState, samples: dict[Call, Array], reference_samples: dict[CallKey, Array], dtype: str
) -> Finding:
    for call, sample in samples.items():
        expectation = state.plan.expectations.get(call.key)
        comparison = state.result.comparisons.get(TensorLocation(call.key, "output"))
        if not (expectation and comparison and comparison.is_match) or comparison.layout:
            continue
        if not expectation.outputs[0].is_single_node or expectation.reference.key not in reference_samples:
            continue
        exact = state.graph.samples[expectation.outputs[0].node]
        if measure_distance(sample, exact) > _compute_tolerance(
            measure_distance(reference_samples[expectation.reference.key], exact), dtype
        ):
            symptom = "loses much more accuracy than PyTorch" if np.isfinite(sample).all() else "overflows"
            return create_fault(
                "precision",
                call.path,
                expectation.reference.path,
                f"in {dtype} the port {symptom}, first at the output of {format_path(call.path)}",
                Instruction("compute this part in float32, with to_float(mindspore.float32) or a cast"),
                ms_source=state.plan.target.get_source(call),
            )
    return build_root_finding(
        state.plan, "precision", f"in {dtype} the port loses much more accuracy than PyTorch"
    )
