"""The stages of a comparison, in order. It runs in the process that holds the target."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ms_pt_compare.checks import (
    checkpoint,
    constants,
    degenerate_outputs,
    dropout,
    end_to_end,
    graph_mode,
    static_settings,
    structure,
    weights,
)
from ms_pt_compare.checks.coverage import CoverageResults, check_coverage
from ms_pt_compare.checks.decode_step import check_decode_step
from ms_pt_compare.checks.outputs import check_outputs
from ms_pt_compare.checks.precision import check_precision
from ms_pt_compare.checks.scenarios import ScenarioResults, check_scenarios
from ms_pt_compare.checks.training import check_training
from ms_pt_compare.checks.training_components import check_training_components
from ms_pt_compare.diagnosis.candidates import FindingCandidate, get_layer_key, merge_candidates
from ms_pt_compare.diagnosis.divergence_rules import diagnose_divergence
from ms_pt_compare.diagnosis.fix_verification import Verification, verify_fixes
from ms_pt_compare.diagnosis.probe_runner import diagnose_probes
from ms_pt_compare.diagnosis.statement_rules import localize_statements
from ms_pt_compare.execution.convergence import run_until_stable
from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.pairing_search import search_pairings
from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.execution.run_config import ComparisonState, RunConfig, RunResult
from ms_pt_compare.execution.session import Session
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.pairing.constraints import parse_pairing_file
from ms_pt_compare.protocols.observer import NO_OVERRIDES
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.reporting.reproducers import write_reproducers
from ms_pt_compare.reporting.tables import build_tables
from ms_pt_compare.reporting.tensor_dump import write_tensor_dump
from ms_pt_compare.schema.findings import CheckResult, Finding, create_note, merge_check_results
from ms_pt_compare.schema.result import Result
from tierkit.models.inputs import ModelInputs
from tierkit.releases import describe_untested_release
from tierkit.system.files import check_output_path


def compare_models(session: Session, inputs: ModelInputs | None) -> tuple[Result, ComparisonState]:
    """With `inputs`, the target is traced while the reference is still producing its own trace."""
    options, model = session.options, session.backend.model
    if options.save_ms_weights:
        is_earlier_output = session.backend.checkpoints.is_model_checkpoint
        check_output_path(
            options.save_ms_weights, is_earlier_output=is_earlier_output, overwrite=options.overwrite
        )
    state = _compare_layerwise(session, inputs)
    candidates = _collect_candidates(session, state)
    end_to_end_result = session.run_end_to_end(state.plan, state.graph, NO_OVERRIDES, state.result)
    verification = verify_fixes(session, state, candidates)
    checked = CheckResult([candidate.finding for candidate in verification.candidates])
    fixed_result = None
    if verification.overrides and all(fault.confirmed for fault in checked.faults):
        fixed_result = session.run_end_to_end(
            state.plan, state.graph, verification.overrides, verification.result
        )
    scenarios = ScenarioResults(is_complete=False)
    is_blocked = any(finding.kind in ("no-kernel", "random") for finding in checked.findings)
    if not (_has_eval_fault(checked) or is_blocked):
        scenarios = check_scenarios(session, state)
    checked = _add_findings(checked, scenarios.findings)
    checked = _add_findings(
        checked,
        [
            *degenerate_outputs.check_degenerate_outputs(state, scenarios.nonempty_outputs),
            *degenerate_outputs.list_input_notes(state),
        ],
    )
    if not _has_eval_fault(checked) and not any(finding.unchecked for finding in checked.findings):
        checked = _add_findings(checked, _check_without_substitution(session, state, end_to_end_result))
        checked = merge_check_results([checked, check_decode_step(session, state.plan)])
    if not is_blocked:
        checked = _add_new_layers(checked, dropout.check_random_sites(session, state))
    checked = _run_optional_checks(session, state, verification, checked)
    coverage = CoverageResults()
    if not (_has_eval_fault(checked) or is_blocked):  # a fault can change which layers are reached
        coverage = check_coverage(session, state.plan, ran_all_scenarios=scenarios.is_complete)
    checked = _add_new_layers(checked, CheckResult(coverage.findings))
    if options.scripts:
        findings = write_reproducers(session, state, verification.candidates, checked.findings)
        count = sum(finding.is_fault and not finding.script for finding in findings)
        summary = f"{count} of the faults cannot be shown by one call of one cell, and have no script."
        checked = CheckResult(findings, [*checked.summaries, summary] if count else checked.summaries)
    if options.dump:
        write_tensor_dump(session, state)
    result = Result(
        checked.findings,
        **build_tables(state, end_to_end_result, checked.faults, coverage),
        output_error=end_to_end.get_output_error(end_to_end_result),
        fixed_output_error=end_to_end.get_output_error(fixed_result) if fixed_result else None,
        checks=[
            *checked.summaries,
            _describe_modes(session, scenarios),
            *_list_platform_limits(session, state),
        ],
        emulated_operators=session.backend.runner.list_emulated_operators(),
        run={
            "ms_net": session.request.ms_net or model.name,
            "mindspore": model.platform,
            **state.graph.metadata["run"],
            "inputs": str(state.graph.inputs),
        },
    )
    return result, state


def _add_findings(result: CheckResult, findings: Iterable[Finding]) -> CheckResult:
    return merge_check_results([result, CheckResult(list(findings))])


def _has_eval_fault(result: CheckResult) -> bool:
    return any(not fault.training_only for fault in result.faults)


def _add_new_layers(result: CheckResult, other: CheckResult) -> CheckResult:
    """Merge the results, without a second fault for a built-in layer or a block that has one."""
    keys = {get_layer_key(fault) for fault in result.faults if fault.kind != "code"}
    findings = [item for item in other.findings if not item.is_fault or get_layer_key(item) not in keys]
    return merge_check_results([result, replace(other, findings=findings)])


def _describe_modes(session: Session, scenarios: ScenarioResults) -> str:
    inputs = "; ".join(["the given input", *scenarios.descriptions])
    training = "" if session.options.train else " Training mode (--train) was not checked."
    return f"Checked in eval mode with: {inputs}.{training}"


def _list_platform_limits(session: Session, state: ComparisonState) -> list[str]:
    platforms = {"mindspore": session.backend.model.platform, "torch": state.graph.metadata["run"]["pytorch"]}
    lines = [describe_untested_release(name, platform.split()[0]) for name, platform in platforms.items()]
    return [line for line in (*lines, session.device_precision.describe_limits()) if line]


def _compare_layerwise(session: Session, inputs: ModelInputs | None) -> ComparisonState:
    trace = session.trace_target(inputs) if inputs else None
    graph = session.fetch_graph(RequestType.TRACE)
    if trace is None or not trace.root.outputs:  # the reference may have found inputs that are valid
        trace = session.trace_target(graph.inputs)
    constraints = parse_pairing_file(session.request.pairing, trace, graph.trace)
    state = run_until_stable(session, trace, graph, constraints, RunConfig(allow_rematching=True))
    if any(map(_may_be_rounding, state.result.faults)):
        graph = session.add_rounding_errors(graph, tolerances.MAX_REFERENCE_ROUNDING)
        if any(_is_within_rounding(fault, graph) for fault in state.result.faults):
            config = RunConfig(allow_rematching=True)
            state = run_until_stable(session, state.plan.target, graph, constraints, config)
    return search_pairings(session, state, constraints)


def _may_be_rounding(fault: Divergence) -> bool:
    error = fault.comparison.error
    has_other_settings = fault.is_in_builtin_layer and compare_settings(
        fault.call, fault.expectation.reference
    )
    return bool(error and error.relative_l2 < tolerances.MAX_REFERENCE_ROUNDING and not has_other_settings)


def _is_within_rounding(fault: Divergence, graph: ReferenceGraph) -> bool:
    allowance = graph.get_rounding_allowance(fault.evidence.expected.node) if fault.evidence else 0
    return bool(fault.comparison.error and fault.comparison.error.relative_l2 <= allowance)


def _collect_candidates(session: Session, state: ComparisonState) -> list[FindingCandidate]:
    """Where several name one layer, the earlier explains it better."""
    plan = state.plan
    structural_findings = itertools.chain(
        structure.check_swapped_layers(state),
        structure.check_weight_sharing(plan),
        structure.check_registration(plan),
        check_outputs(state),
    )
    static_findings = itertools.chain(
        static_settings.check_operator_settings(plan),
        weights.check_unpaired_weights(plan),
        () if session.options.train else weights.list_gradient_notes(plan),
        static_settings.list_known_differences(plan),
        constants.list_initial_value_notes(session, plan),
    )
    run_candidates = [diagnose_divergence(state, fault) for fault in state.result.faults]
    run_candidates = localize_statements(session, state, run_candidates)
    run_candidates += diagnose_probes(session, state)
    return merge_candidates(
        itertools.chain(
            map(FindingCandidate, structural_findings),
            constants.check_constants(session, plan, run_candidates),
            static_settings.check_layer_settings(state),
            map(FindingCandidate, static_findings),
        )
    )


def _check_without_substitution(
    session: Session, state: ComparisonState, result: RunResult
) -> Iterable[Finding]:
    yield from end_to_end.check_end_to_end(state, result)
    yield from end_to_end.check_nan_propagation(session, state)
    mode = None if session.options.graph else session.backend.model.compiled_mode
    if mode and session.backend.runner.list_emulated_operators():
        yield create_note(
            "graph-mode", "any jit code in it ran uncompiled, because emulated operators cannot be compiled"
        )
    elif mode and (finding := graph_mode.compare_compiled(session, state, mode)):
        yield finding


def _run_optional_checks(
    session: Session, state: ComparisonState, verification: Verification, checked: CheckResult
) -> CheckResult:
    """Each check gets, as an argument, what it needs to know of the earlier findings."""
    options, overrides = session.options, verification.overrides
    if options.train:
        training_result = check_training(session, state, overrides, checked.faults)
        checked = merge_check_results(
            [checked, training_result, check_training_components(session, state.plan)]
        )
    if options.graph:
        checked = merge_check_results(
            [checked, graph_mode.check_graph_mode(session, state, has_faults=bool(checked.faults))]
        )
    if options.precision:
        is_fixed = all(fault.confirmed or fault.training_only for fault in checked.faults)
        checked = merge_check_results(
            [
                checked,
                check_precision(session, state, options.precision, overrides, matches_in_float32=is_fixed),
            ]
        )
    if options.eval_only:
        checked = CheckResult(
            [item.to_note() if item.training_only else item for item in checked.findings], checked.summaries
        )
    if options.ms_weights:
        checked = merge_check_results(
            [checked, checkpoint.check_checkpoint(session, state, Path(options.ms_weights))]
        )
    if options.save_ms_weights:
        saved = checkpoint.save_checkpoint(session, state, Path(options.save_ms_weights), checked.findings)
        checked = merge_check_results([checked, saved])
    return checked
