"""The compiled target against the same target run eagerly, so that the target's own faults cancel."""

from ms_pt_compare.diagnosis.candidates import build_root_finding
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import describe_mismatch
from ms_pt_compare.protocols.backend import ExecutionMode
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.schema.findings import CheckResult, Finding


def check_graph_mode(session: Session, state: ComparisonState, *, has_faults: bool) -> CheckResult:
    if finding := compare_compiled(session, state, "graph"):
        return CheckResult([finding])
    remark = "; the faults belong to the port, not to graph mode" if has_faults else ""
    return CheckResult(summaries=[f"In graph mode the port gives what it gives in PyNative mode{remark}."])


def compare_compiled(session: Session, state: ComparisonState, mode: ExecutionMode) -> Finding | None:
    plan, runner = state.plan, session.backend.runner
    condition = "in graph mode" if mode == "graph" else "with its jit code compiled"
    session.start_stage("compiling the port", plan)
    try:
        eager_outputs = runner.run_model(state.graph.inputs, "eager")
    except TargetError:
        return build_root_finding(
            plan, "graph-mode", f"it was not run {condition}, because it raises without that"
        ).to_unchecked()
    try:
        compiled_outputs = runner.run_model(state.graph.inputs, mode)
    except TargetError as error:
        finding = build_root_finding(
            plan, "graph-mode", f"it runs in PyNative mode, but raises {condition}: {error}", error.source
        )
        return finding.to_unchecked() if error.missing_kernel else finding
    cause = (
        f"{condition} it differs from its own result in PyNative mode, so the difference comes from compiling"
    )
    if len(compiled_outputs) != len(eager_outputs):
        return build_root_finding(
            plan,
            "graph-mode",
            cause,
            evidence=f"{len(compiled_outputs)} outputs against {len(eager_outputs)}",
        )
    for actual, expected in zip(compiled_outputs, eager_outputs, strict=True):
        comparison = session.model_comparator.compare_tensors(
            actual, expected, expected.dtype.name, multiplier=tolerances.END_TO_END_MULTIPLIER
        )
        if not comparison.is_match:
            evidence = (
                "at the output of the net: "
                f"{describe_mismatch(actual, expected, comparison.tolerance, comparison.error)}"
            )
            return build_root_finding(plan, "graph-mode", cause, error=comparison.error, evidence=evidence)
    return None
