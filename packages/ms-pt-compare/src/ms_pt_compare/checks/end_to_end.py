"""The target without substitution. This check can rule out a match, but it clears no fault."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ms_pt_compare.diagnosis.candidates import build_root_finding
from ms_pt_compare.execution.run_config import ComparisonState, RunResult
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.schema.findings import ErrorMetrics, Finding
from ms_pt_compare.schema.trace import TensorLocation, format_path


def get_output_error(result: RunResult) -> ErrorMetrics | None:
    errors = [comparison.error for comparison in result.output_comparisons.values()]
    return max(filter(None, errors), key=lambda error: error.relative) if errors and all(errors) else None


def check_end_to_end(state: ComparisonState, result: RunResult) -> Iterator[Finding]:
    """For a target in which every layer matches on the reference's inputs."""
    plan, outputs = state.plan, result.output_comparisons
    if not outputs and state.result.reference_outputs:
        yield build_root_finding(
            plan, "raises", "it raises when it runs end to end, although each layer matches"
        )
        return
    finding = build_root_finding(
        plan, "free-run", "all layers match on PyTorch's inputs, but the end-to-end result differs"
    )
    wrong = next(
        (
            location
            for location, item in outputs.items()
            if item.error_ratio > tolerances.END_TO_END_MULTIPLIER
        ),
        None,
    )
    if wrong:
        description = result.output_descriptions.get(wrong, outputs[wrong].error)
        finding = replace(
            finding, error=outputs[wrong].error, evidence=f"at the output of the net: {description}"
        )
    if jump := None if state.graph.has_unit_weights else _find_error_jump(state, result):
        path, reference_path = jump.call_key.path, plan.expectations[jump.call_key].reference.path
        evidence = (
            f"the error jumps at the output of {format_path(path)}, to {result.comparisons[jump].error}"
        )
        yield replace(finding.to_unchecked(), ms_layer=path, pt_layer=reference_path, evidence=evidence)
    elif wrong and (not outputs[wrong].is_informative or _exceeds_upper_bound(result)):
        yield finding.to_unchecked()
    elif wrong:
        yield replace(
            finding.to_note(), kind="rounding", cause="all layers match, and the net amplifies their rounding"
        )


def _exceeds_upper_bound(result: RunResult) -> bool:
    return any(
        not (item.error and item.error.relative_l2 <= max(tolerances.MAX_END_TO_END_ERROR, item.tolerance))
        for item in result.output_comparisons.values()
    )


def _find_error_jump(state: ComparisonState, result: RunResult) -> TensorLocation | None:
    """Rounding grows gradually."""
    max_ratio = 1.0
    for location, comparison in result.comparisons.items():
        layerwise = state.result.comparisons.get(location)
        # An error that the layerwise run has put down to rounding is no jump.
        max_ratio = max(max_ratio, layerwise.error_ratio if layerwise and layerwise.is_match else 0)
        if comparison.is_informative and location not in state.result.causes_by_location:
            if comparison.error_ratio > tolerances.JUMP_FACTOR * max_ratio:
                return location
            max_ratio = max(max_ratio, comparison.error_ratio)
    return None


def check_nan_propagation(session: Session, state: ComparisonState) -> Iterator[Finding]:
    """The target gives numbers where the reference gives NaN. Only the user knows if such inputs occur."""
    if state.graph.nan_inputs is None:
        return
    session.start_stage("running the port end to end", state.plan)
    try:
        outputs = session.backend.runner.run_model(state.graph.nan_inputs, "eager")
    except TargetError:  # which does not hide the NaN either
        return
    if not any(np.isnan(output).any() for output in outputs):
        cause = (
            "on standard normal inputs PyTorch gives NaN and the port does not (MindSpore's ReLU turns NaN "
            "into 0); if the net never gets such inputs, pass real ones with --inputs"
        )
        yield build_root_finding(state.plan, "no-evidence", cause).to_unchecked()
