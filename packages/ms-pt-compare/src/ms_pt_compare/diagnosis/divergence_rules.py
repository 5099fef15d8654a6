"""From a divergence to a finding candidate: chooses the rules that apply, and adds the evidence."""

from dataclasses import replace

from ms_pt_compare.diagnosis.candidates import FindingCandidate, build_layer_finding
from ms_pt_compare.diagnosis.code_rules import diagnose_code
from ms_pt_compare.diagnosis.layer_rules import diagnose_layer
from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.evidence import DivergenceEvidence
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.schema.findings import create_fault
from ms_pt_compare.schema.fixes import SetArguments
from ms_pt_compare.schema.trace import Call, format_path


def diagnose_divergence(state: ComparisonState, divergence: Divergence) -> FindingCandidate:
    if divergence.failure:
        candidate = _diagnose_failure(
            state.plan, divergence.failure.call or divergence.call, divergence.failure
        )
    else:
        assert divergence.evidence
        candidate = _diagnose_difference(state, divergence, divergence.evidence).update_finding(
            error=divergence.comparison.error, evidence=_describe_evidence(divergence, divergence.evidence)
        )
    return replace(candidate, locations=(divergence.location,))


def _diagnose_difference(
    state: ComparisonState, divergence: Divergence, evidence: DivergenceEvidence
) -> FindingCandidate:
    plan, call, reference = state.plan, divergence.call, divergence.expectation.reference
    if evidence.is_reference_random and (
        not divergence.is_in_builtin_layer or get_family(call.kind) == "dropout"
    ):
        cause = (
            "PyTorch's result here is random, so it cannot be compared; "
            "make the net deterministic in eval mode"
        )
        finding = diagnose_code(state, divergence, evidence).finding.to_unchecked().replace_fix(None)
        return FindingCandidate(replace(finding, kind="random", cause=cause))
    # A layer such as Flatten, whose settings changed the layout earlier.
    if (sample := evidence.root_cause) and sample.direction == "output" and not sample.call.is_custom:
        expectation = plan.expectations.get(sample.call.key)
        if (
            expectation
            and not expectation.is_advisory
            and (differences := compare_settings(sample.call, expectation.reference))
        ):
            return diagnose_layer(plan, sample.call, expectation.reference, differences)
    differences = compare_settings(call, reference) if divergence.is_in_builtin_layer else []
    if divergence.is_in_builtin_layer and divergence.expectation.is_one_to_one:
        if not all(difference.is_training_only for difference in differences):
            return diagnose_layer(plan, call, reference, differences)
        candidate = diagnose_layer(plan, call, reference, [])
        if divergence.comparison.reference_has_nan:
            return candidate.update_finding(
                cause="PyTorch propagates NaN here, and this layer turns it into a number"
            )
        return candidate
    # The bias is the one setting that a part of a fused layer shares with the whole.
    if bias := next((difference for difference in differences if difference.name == "bias"), None):
        fix = SetArguments({"has_bias": reference.settings["bias"]})
        return FindingCandidate(build_layer_finding(plan, call, reference, "setting", bias.description, fix))
    return diagnose_code(state, divergence, evidence)


def _describe_evidence(divergence: Divergence, evidence: DivergenceEvidence) -> str:
    location = f"the {divergence.location.direction} of {format_path(divergence.call.path)}"
    location += f" in its call {divergence.call.invocation + 1}" if divergence.call.invocation else ""
    if divergence.comparison.error and evidence.non_finite_name:
        return f"{location} has {evidence.non_finite_name} where PyTorch's is finite"
    return "; ".join(filter(None, (f"at {location}: {evidence.description}", evidence.region)))


def _diagnose_failure(plan: Plan, call: Call, failure: TargetError) -> FindingCandidate:
    expectation = plan.expectations.get(call.key)
    reference_path = expectation.reference.path if expectation else None
    if failure.missing_kernel:
        cause = f"this device has no kernel for {failure.missing_kernel}, so this was not checked"
        source = (failure.source if call.is_custom else None) or plan.target.get_source(call)
        return FindingCandidate(
            create_fault("no-kernel", call.path, reference_path, cause, ms_source=source).to_unchecked()
        )
    cause = f"it raises where PyTorch runs: {failure}"
    if expectation and not call.is_custom:
        if len(call.inputs) > len(expectation.reference.inputs) == 1:
            return _diagnose_extra_inputs(plan, call)
        if expectation.is_one_to_one and (differences := compare_settings(call, expectation.reference)):
            candidate = diagnose_layer(plan, call, expectation.reference, differences)
            return candidate.update_finding(cause=f"{candidate.finding.cause}; {cause}")
    return FindingCandidate(
        create_fault("raises", call.path, reference_path, cause, ms_source=failure.source or call.source)
    )


def _diagnose_extra_inputs(plan: Plan, call: Call) -> FindingCandidate:
    input_nodes = [spec.node for spec in call.inputs]
    producers = (other for other in plan.target.calls if [spec.node for spec in other.outputs] == input_nodes)
    producer = next(producers, plan.target.calls[call.parent_index])
    cause = f"its code passes {len(input_nodes)} tensors to {call.path}, and PyTorch's passes one"
    reference_path, source = plan.reference_paths.get(producer.path), plan.target.get_source(producer)
    return FindingCandidate(create_fault("code", producer.path, reference_path, cause, ms_source=source))
