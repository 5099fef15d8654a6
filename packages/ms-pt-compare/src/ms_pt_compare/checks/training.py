"""--train: both models in training mode, forward and backward, with dropout off."""

from dataclasses import replace

from ms_pt_compare.checks.gradients import check_gradients
from ms_pt_compare.checks.outputs import check_outputs
from ms_pt_compare.diagnosis.candidates import get_layer_key
from ms_pt_compare.diagnosis.divergence_rules import diagnose_divergence
from ms_pt_compare.execution.convergence import run_until_stable
from ms_pt_compare.execution.gradient_run import GradientResult, run_gradients
from ms_pt_compare.execution.run_config import ComparisonState, RunConfig, RunResult
from ms_pt_compare.execution.session import Session
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import ModelOverrides, TargetError
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import CheckResult, Finding, create_fault, create_note
from ms_pt_compare.schema.fixes import RemoveStopGradient
from ms_pt_compare.schema.trace import Trace


def check_training(
    session: Session, eval_state: ComparisonState, overrides: ModelOverrides, eval_faults: list[Finding]
) -> CheckResult:
    state, gradients = _run_training(session, eval_state, overrides)
    backward, eval_locations = gradients.backward, {fault.location for fault in eval_state.result.faults}
    new_faults = (
        diagnose_divergence(state, fault).finding
        for fault in state.result.faults
        if fault.location not in eval_locations
    )
    findings = [
        replace(fault, cause=f"in training, {fault.cause}", training_only=True) for fault in new_faults
    ]
    findings += [finding for finding in check_outputs(state) if finding.is_fault]
    is_forward_correct = not findings and all(fault.confirmed or fault.training_only for fault in eval_faults)
    if backward.failure and not state.result.faults:
        findings.append(_report_backward_failure(backward.failure))
    # Code that is wrong forward is wrong backward too, which is not a second fault.
    gradient_findings = [
        item
        for item in check_gradients(state, gradients)
        if is_forward_correct or item.kind != "gradient" or item.fix_action
    ]
    findings += _verify_gradient_fixes(session, state, gradient_findings)
    summaries = []
    if not is_forward_correct:
        findings.append(
            create_note(
                "gradient",
                "gradients can be checked in full only once the forward pass matches",
                unchecked=True,
            )
        )
    elif not backward.failure:
        counts = (
            f"{len(backward.weight_gradients)} weight gradients, "
            f"{len(backward.input_gradients)} input gradients"
        )
        summaries.append(f"Compared in training mode: outputs, {counts} and the running statistics.")
    return CheckResult(_drop_repeated_layers(findings, eval_faults), summaries)


def _run_training(
    session: Session, eval_state: ComparisonState, overrides: ModelOverrides
) -> tuple[ComparisonState, GradientResult]:
    graph = session.fetch_graph(RequestType.TRAINING_TRACE)
    last_run: GradientResult | None = None

    def run_plan(plan: Plan, config: RunConfig) -> tuple[Trace, RunResult]:
        nonlocal last_run
        last_run = run_gradients(session, plan, graph, config, reach_all_hooks=False)
        if last_run.has_unreached_hooks and not last_run.backward.failure:
            last_run = run_gradients(session, plan, graph, config, reach_all_hooks=True)
        return last_run.backward.trace or plan.target, last_run.forward

    constraints = eval_state.plan.constraints.add_pairs(
        [pair for pair in eval_state.plan.pairs if pair.target.signature]
    )
    config = RunConfig(eval_state.config.persistent_locations, overrides=overrides)
    state = run_until_stable(session, eval_state.plan.target, graph, constraints, config, run_plan)
    assert last_run
    return state, last_run


def _drop_repeated_layers(findings: list[Finding], eval_faults: list[Finding]) -> list[Finding]:
    """A layer gets one fault. A cell's code can have several."""
    reported_keys, kept = {get_layer_key(fault) for fault in eval_faults if fault.kind != "code"}, []
    for finding in findings:
        if not finding.is_fault or get_layer_key(finding) not in reported_keys:
            kept.append(finding)
            if finding.kind != "code" and finding.ms_layer:
                reported_keys.add(get_layer_key(finding))
    return kept


def _report_backward_failure(failure: TargetError) -> Finding:
    finding = create_fault(
        "raises", "", "", f"its backward pass raises: {failure}", ms_source=failure.source, training_only=True
    )
    # The forward pass ran, so a gradient kernel that is missing or fails says nothing about the target.
    if failure.missing_kernel or failure.is_in_gradient_kernel:
        cause = f"MindSpore's gradient kernel fails on this device, so gradients were not checked: {failure}"
        return replace(finding.to_unchecked(), cause=cause)
    return finding


def _verify_gradient_fixes(
    session: Session, state: ComparisonState, findings: list[Finding]
) -> list[Finding]:
    """Run again with `requires_grad` as the reference has it, and without the extra stop_gradient calls."""
    plan = state.plan
    fixable = [
        finding
        for finding in findings
        if finding.kind == "frozen" or isinstance(finding.fix_action, RemoveStopGradient)
    ]
    if not fixable:
        return findings
    requires_grad = {
        name: should_train
        for name in plan.weight_map.by_name
        if (should_train := plan.get_source_weight(name).is_trainable)
        != plan.target.weights[name].is_trainable
        if session.backend.model.is_parameter(name)
    }
    sources = frozenset(
        item.fix_action.source for item in fixable if isinstance(item.fix_action, RemoveStopGradient)
    )
    config = replace(
        state.config,
        overrides=replace(
            state.config.overrides, requires_grad=requires_grad, ignored_stop_gradients=sources
        ),
    )
    gradients = run_gradients(session, plan, state.graph, config, reach_all_hooks=True)
    if gradients.backward.failure:
        return findings
    failing_layers = {
        finding.ms_layer for finding in check_gradients(replace(state, config=config), gradients)
    }
    return [
        replace(item, confirmed=item.ms_layer not in failing_layers) if item in fixable else item
        for item in findings
    ]
