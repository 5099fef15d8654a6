"""The target on the reference's further scenarios.

Each runs end to end. Only one whose outputs differ is compared layerwise, which decides whether it is a
fault.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ms_pt_compare.checks.outputs import check_outputs
from ms_pt_compare.diagnosis.candidates import (
    FindingCandidate,
    build_root_finding,
    get_layer_key,
    merge_candidates,
)
from ms_pt_compare.diagnosis.divergence_rules import diagnose_divergence
from ms_pt_compare.diagnosis.fix_verification import verify_fixes
from ms_pt_compare.diagnosis.statement_rules import localize_statements
from ms_pt_compare.diagnosis.truncation_rules import is_truncation_tie
from ms_pt_compare.execution.convergence import run_until_stable
from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.run_config import ComparisonState, RunConfig
from ms_pt_compare.execution.session import Session
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import (
    SHAPE_MISMATCH,
    TensorComparison,
    compute_deciding_error,
    describe_mismatch,
)
from ms_pt_compare.pairing.output_matching import lacks_only_cache, match_outputs
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.protocols.scenario_items import receive_scenarios
from ms_pt_compare.schema.findings import Finding, create_note
from ms_pt_compare.schema.scenario import ModelOutputs, Scenario
from tierkit.system.files import make_directory, write_atomically


@dataclass
class ScenarioResults:
    findings: list[Finding] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)
    """Of the scenarios that were compared."""
    nonempty_outputs: set[str] = field(default_factory=set)
    """The tree paths of the reference's outputs that had elements in a scenario that was compared."""
    is_complete: bool = True
    """False if the target could not run a scenario, so that the layers which only it reaches are
    unchecked."""


def check_scenarios(session: Session, state: ComparisonState) -> ScenarioResults:
    results, plan, differing = ScenarioResults(), state.plan, []
    if not session.reference.has_response(RequestType.SCENARIOS):
        cause = (
            "the recording holds only one input; record it again to check other shapes, "
            "values and a second call"
        )
        return ScenarioResults([create_note("inputs", cause)])
    session.start_stage("running other inputs", plan)
    for index, scenario, expected in receive_scenarios(session.reference, state.graph.inputs):
        session.progress.count_step()
        if not scenario.weights.keys() <= plan.weight_map.sources:
            continue
        try:
            with _enter_scenario(session, plan, scenario):
                actual = session.backend.runner.compute_outputs(scenario.inputs)
        except TargetError as failure:
            if _has_other_shapes(scenario, state) or failure.missing_kernel:
                cause = f"it was not checked on {scenario.description}, where it raises {failure}"
                results.findings.append(build_root_finding(plan, "inputs", cause, failure.source).to_note())
                results.is_complete = False
                continue
            differing.append((index, scenario, SHAPE_MISMATCH, f"it raises {failure}"))
        else:
            differing += [(index, scenario, *item) for item in _compare_outputs(session, actual, expected)][
                :1
            ]
        results.descriptions.append(scenario.description)
        results.nonempty_outputs |= {path for path, array in expected.arrays.items() if array.size}
    findings: dict[object, Finding] = {}
    for index, scenario, comparison, description in differing:
        if session.reference.has_response(RequestType.VALUES, index):
            new_findings = _localize_difference(session, state, index, scenario)
        else:
            new_findings = list(_report_output_difference(plan, scenario, comparison, description))
        for finding in new_findings:
            if (key := (get_layer_key(finding), finding.is_fault)) not in findings:
                findings[key] = _attach_scenario(session, finding, index, scenario)
    results.findings += findings.values()
    return results


def _has_other_shapes(scenario: Scenario, state: ComparisonState) -> bool:
    return str(scenario.inputs) != str(state.graph.inputs)


@contextmanager
def _enter_scenario(session: Session, plan: Plan, scenario: Scenario) -> Iterator[None]:
    model = session.backend.model
    with ExitStack() as stack:
        for name, mapping in plan.weight_map.by_name.items():
            if scenario.weights.keys() >= set(mapping.sources):
                stack.callback(model.write_weight, name, model.read_weight(name).copy())
                model.write_weight(
                    name, mapping.convert_arrays([scenario.weights[key] for key in mapping.sources])
                )
        if scenario.previous_inputs:
            stack.enter_context(session.backend.runner.keep_state_after_call(scenario.previous_inputs))
        yield


def _compare_outputs(
    session: Session, actual: ModelOutputs, expected: ModelOutputs
) -> Iterator[tuple[TensorComparison, str]]:
    arrays, expected_arrays = list(actual.arrays.values()), list(expected.arrays.values())
    paths = list(actual.arrays), list(expected.arrays)
    has_same_outputs = len(arrays) == len(expected_arrays) or lacks_only_cache(*paths)
    if not has_same_outputs or list(actual.texts.values()) != list(expected.texts.values()):
        yield SHAPE_MISMATCH, "it returns other values than PyTorch's net"
        return
    for reference_index, index in match_outputs(*paths).items():
        array = expected_arrays[reference_index]
        comparison = session.comparator.compare_tensors(
            arrays[index], array, array.dtype.name, multiplier=tolerances.SCENARIO_SCREENING_MULTIPLIER
        )
        if not comparison.is_match:
            yield comparison, describe_mismatch(arrays[index], array, comparison.tolerance, comparison.error)


def _localize_difference(
    session: Session, state: ComparisonState, index: int, scenario: Scenario
) -> list[Finding]:
    plan = state.plan
    graph = session.add_rounding_errors(session.fetch_graph(RequestType.TRACE, index), limit=np.inf)
    constraints = plan.constraints.add_pairs([pair for pair in plan.pairs if pair.target.signature])
    try:
        with _enter_scenario(session, plan, scenario):
            trace = session.trace_target(scenario.inputs, allow_one_sample=False)
            other = run_until_stable(session, trace, graph, constraints, RunConfig())
            candidates = [
                candidate
                for fault in other.result.faults
                if not scenario.is_extreme or _exceeds_rounding(fault.comparison)
                for candidate in [_diagnose_fault(session, other, fault, scenario)]
            ]
            candidates = localize_statements(session, other, candidates)
            candidates += [FindingCandidate(item) for item in check_outputs(other) if item.is_fault]
            candidates = verify_fixes(session, other, merge_candidates(candidates)).candidates
    except TargetError as failure:  # in the preceding call
        return [
            build_root_finding(plan, "raises", f"it raises where PyTorch runs: {failure}", failure.source)
        ]
    return [candidate.finding for candidate in candidates]


def _exceeds_rounding(comparison: TensorComparison) -> bool:
    """Extreme values may widen the tolerance, and then the target's rounding may be larger still."""
    error, limit = comparison.error, comparison.tolerance * tolerances.EXTREME_ROUNDING_MULTIPLIER
    largest = compute_deciding_error(error) if error else np.inf
    return comparison.is_large_error and not largest < limit


def _diagnose_fault(
    session: Session, state: ComparisonState, fault: Divergence, scenario: Scenario
) -> FindingCandidate:
    """The port cannot change what MindSpore's own layer does with extreme values."""
    candidate = diagnose_divergence(state, fault)
    if is_truncation_tie(session, state, fault):
        cause = (
            "it truncates a logarithm exactly at an integer, and MindSpore's kernel rounds to the other side"
        )
        return FindingCandidate(
            replace(candidate.finding.to_note().replace_fix(None), kind="rounding", cause=cause)
        )
    if scenario.is_extreme and _is_reduced_precision_overflow(session, state, fault):
        cause = "it overflows in the reduced precision of its kernel"
        return FindingCandidate(replace(candidate.finding.to_note().replace_fix(None), cause=cause))
    is_kernel_difference = fault.is_in_builtin_layer and not compare_settings(
        fault.call, fault.expectation.reference
    )
    if scenario.is_extreme and is_kernel_difference and fault.expectation.is_one_to_one:
        return FindingCandidate(candidate.finding.to_note().replace_fix(None))
    return candidate


def _is_reduced_precision_overflow(session: Session, state: ComparisonState, fault: Divergence) -> bool:
    if not (fault.evidence and fault.comparison.error) or np.isfinite(fault.comparison.error.max_abs):
        return False
    operations = [state.graph.trace.nodes[node].operation for node in fault.evidence.unverified_nodes]
    return tolerances.get_device_tolerance(session.device_precision, operations) > 0


def _report_output_difference(
    plan: Plan, scenario: Scenario, comparison: TensorComparison, description: str
) -> Iterator[Finding]:
    """For a scenario whose intermediate tensors were too large to record."""
    if comparison.is_large_error:
        cause = "its output differs from PyTorch's; compare with -pt instead of a recording to find the layer"
        finding = build_root_finding(plan, "code", cause, evidence=f"at the output of the net: {description}")
        yield finding.to_unchecked() if scenario.is_extreme else finding


def _attach_scenario(session: Session, finding: Finding, index: int, scenario: Scenario) -> Finding:
    evidence = f"the given input hides it; with {scenario.description}"
    finding = replace(
        finding,
        scenario=scenario.description,
        evidence=f"{evidence}, {finding.evidence}" if finding.evidence else evidence,
    )
    if not session.request.run_directory:
        return finding
    path = Path(session.request.run_directory, "inputs", f"scenario_{index}.npz")
    make_directory(path.parent)
    for suffix, arrays in (
        (".npz", scenario.inputs.name_arrays()),
        (".previous.npz", scenario.previous_inputs.name_arrays() if scenario.previous_inputs else {}),
        (".weights.npz", scenario.weights),
    ):
        if arrays:
            with write_atomically(path.with_suffix(suffix)) as temporary_path:
                np.savez(temporary_path, **arrays)
    return replace(finding, input_file=f"inputs/{path.name}")
