"""The location and the cause of a divergence in the user's code between layers."""

from dataclasses import replace

from ms_pt_compare.diagnosis.candidates import FindingCandidate
from ms_pt_compare.diagnosis.layer_rules import propose_attributes
from ms_pt_compare.diagnosis.value_rules import (
    describe_other_activation,
    find_scale_factor,
    is_rounded_to_float16,
)
from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.evidence import DivergenceEvidence
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.layers.registry import build_layer_spec
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.schema.findings import Finding, create_fault
from ms_pt_compare.schema.fixes import InsertLayer, RemoveLayer
from ms_pt_compare.schema.trace import Call, Node, Trace, format_path
from tierkit.models.source_locations import SourceLocation

_VALUE_PRESERVING_OPERATIONS = {
    *("view", "reshape", "contiguous", "getitem", "unbind", "unsqueeze", "squeeze"),
    *("to", "float", "constant", "input"),
}
_MAX_LISTED_OPERATION_COUNT = 8


def diagnose_code(
    state: ComparisonState, divergence: Divergence, evidence: DivergenceEvidence
) -> FindingCandidate:
    plan, root_cause, is_random = (
        state.plan,
        evidence.root_cause,
        divergence.location in state.random_locations,
    )
    if root_cause and root_cause.direction == "output" and not root_cause.call.is_custom:
        return _diagnose_extra_layer(plan, root_cause.call, is_random)
    owner, source = _locate_code(state, divergence, evidence)
    expectation, reference = plan.expectations.get(owner.key), plan.reference
    steps = _list_steps(reference, sorted(evidence.unverified_nodes))
    nearest_call = reference.calls[reference.nodes[evidence.expected.node].call_index]
    operations = list(dict.fromkeys(step.operation for step in steps))
    listing = (
        f"here is: {', '.join(operations[-_MAX_LISTED_OPERATION_COUNT:])}"
        if operations
        else "does nothing here"
    )
    finding = create_fault(
        "code",
        owner.path,
        (expectation.reference if expectation else nearest_call).path,
        f"its code computes something other than PyTorch's, which {listing}",
        ms_source=source,
        pt_source=steps[-1].source if steps else divergence.expectation.reference.source,
    )
    equal_nodes = (
        state.graph.find_matching_nodes(evidence.sample, evidence.shape) if evidence.sample.any() else []
    )
    skipped_nodes = _find_skipped_nodes(reference, evidence, equal_nodes)
    if missing_call := _find_missing_layer(plan, evidence, skipped_nodes):
        candidate = _diagnose_missing_layer(plan, finding, missing_call)
        is_only_difference = skipped_nodes == [missing_call.outputs[0].node]
        return replace(candidate, reference=missing_call) if is_only_difference else candidate
    refined = _refine_cause(finding, state, divergence, equal_nodes, _list_steps(reference, skipped_nodes))
    candidate = FindingCandidate(refined, has_generic_cause=refined is finding)
    fix = propose_attributes(owner, expectation.reference) if expectation else None
    return replace(candidate.replace_fix(fix), target=owner) if fix else candidate


def _list_steps(reference: Trace, nodes: list[int]) -> list[Node]:
    return [
        reference.nodes[node]
        for node in nodes
        if reference.nodes[node].operation not in _VALUE_PRESERVING_OPERATIONS
    ]


def _locate_code(
    state: ComparisonState, divergence: Divergence, evidence: DivergenceEvidence
) -> tuple[Call, SourceLocation | None]:
    """The custom call whose code produced the wrong tensor, and the line that uses or returns it."""
    target, root_cause = state.plan.target, evidence.root_cause
    call, direction = (
        (root_cause.call, root_cause.direction)
        if root_cause
        else (divergence.call, divergence.location.direction)
    )
    is_part_of_attention = direction == "output" and not call.is_custom and call.kind != "multiheadattention"
    owner = (
        target.calls[call.parent_index]
        if (direction == "input" or is_part_of_attention) and not call.is_root
        else call
    )
    if direction == "input":
        wrong_node = call.inputs[0 if root_cause else divergence.location.tensor_index].node
        # Skip the callers that only forwarded an input which was not compared.
        while not owner.is_root and (owner.key, "input", 0) not in state.result.comparisons:
            if all(spec.node != wrong_node for spec in owner.inputs):
                break
            call, owner = owner, target.calls[owner.parent_index]
    return owner, target.get_source(owner) if owner is call else call.source


def _find_skipped_nodes(reference: Trace, evidence: DivergenceEvidence, equal_nodes: list[int]) -> list[int]:
    """The reference's steps that the target omits, if its tensor is an ancestor of the expected one."""
    operands = {parent for node in evidence.unverified_nodes for parent in reference.nodes[node].parents}
    start = max(operands.intersection(equal_nodes), default=None)
    descendants = {start}
    for node in sorted(evidence.unverified_nodes):
        if descendants.intersection(reference.nodes[node].parents):
            descendants.add(node)
    return [node for node in sorted(evidence.unverified_nodes) if node in descendants and node != start]


def _find_missing_layer(plan: Plan, evidence: DivergenceEvidence, skipped_nodes: list[int]) -> Call | None:
    reference, paired_calls, used_sources = plan.reference, plan.paired_reference_calls, plan.used_sources
    for node in sorted(evidence.unverified_nodes):
        call = reference.calls[reference.nodes[node].call_index]
        if not call.is_root and call not in paired_calls and not call.has_children:
            learned = {name for name in call.weights.values() if not reference.weights[name].is_constant}
            is_skipped = not call.is_function and {spec.node for spec in call.outputs} <= set(skipped_nodes)
            if is_skipped or (learned and learned.isdisjoint(used_sources)):
                return call
    return None


def _diagnose_missing_layer(plan: Plan, finding: Finding, missing: Call) -> FindingCandidate:
    mappings, sources = plan.weight_map.by_name.items(), set(missing.weights.values())
    uncalled_path = next(
        (plan.target.weights[name].owner for name, item in mappings if sources.intersection(item.sources)),
        None,
    )
    finding = replace(finding, kind="missing-layer", ms_layer=uncalled_path)
    block = plan.reference.layers[plan.find_unpaired_block(plan.reference, missing.path)]
    if block.path != missing.path:
        cause = f"PyTorch's {block.type_name} is missing from the port"
        return FindingCandidate(
            replace(finding, cause=cause, pt_layer=block.path, pt_source=block.definition_source)
        )
    cause = f"PyTorch's {missing.type_name} is missing from the port"
    cause += "" if uncalled_path is None else f", which defines {uncalled_path} but never calls it"
    finding = replace(
        finding, cause=cause, pt_layer=missing.path, pt_source=plan.reference.get_source(missing)
    )
    spec = build_layer_spec(missing)
    return FindingCandidate(finding.replace_fix(InsertLayer(spec, uncalled_path) if spec else None))


def _diagnose_extra_layer(plan: Plan, call: Call, is_random: bool) -> FindingCandidate:
    block_path = plan.find_unpaired_block(plan.target, call.path)
    call = next(
        (ancestor for ancestor in plan.target.list_ancestors(call) if ancestor.path == block_path), call
    )
    source = plan.target.layers[call.path].definition_source or call.source
    if is_random:
        expectation = plan.expectations.get(call.key)
        reference_path = expectation.reference.path if expectation else None
        cause = f"{call.type_name} gives random results in eval mode"
        return FindingCandidate(create_fault("random", call.path, reference_path, cause, ms_source=source))
    cause = f"PyTorch has no such {call.type_name} here"
    return FindingCandidate(
        create_fault("extra-layer", call.path, None, cause, RemoveLayer(), ms_source=source), target=call
    )


def _refine_cause(
    finding: Finding,
    state: ComparisonState,
    divergence: Divergence,
    equal_nodes: list[int],
    skipped_steps: list[Node],
) -> Finding:
    """Replace the generic cause where the samples show what the target computed instead."""
    evidence, comparison, reference = divergence.evidence, divergence.comparison, state.plan.reference
    assert evidence
    if divergence.location in state.random_locations:
        cause = (
            "its result is random in eval mode, and PyTorch's is not "
            "(ops.dropout needs training=self.training)"
        )
        return replace(finding, kind="random", cause=cause)
    if evidence.non_finite_name:
        return replace(
            finding, cause=f"its code gives {evidence.non_finite_name} where PyTorch's result is finite"
        )
    if comparison.error and is_rounded_to_float16(evidence.sample, evidence.reference_sample):
        return replace(finding, cause="its code rounds to float16, and PyTorch's stays in float32")
    if evidence.is_permutation:
        return replace(finding, cause="its code gives PyTorch's values in another order or shape")
    if skipped_steps:
        first = skipped_steps[0]
        names = ", ".join(step.operation for step in skipped_steps[:_MAX_LISTED_OPERATION_COUNT])
        residual = (
            " (a residual connection)"
            if first.operation in ("add", "iadd") and len(first.parents) == 2
            else ""
        )
        return replace(finding, cause=f"its code omits PyTorch's {names}{residual}", pt_source=first.source)
    if comparison.error and (factor := find_scale_factor(evidence.sample, evidence.reference_sample)):
        return replace(finding, cause=f"its code gives {factor:.4g} times PyTorch's values")
    if equal_nodes and comparison.is_large_error:
        node = reference.nodes[equal_nodes[0]]
        role, path = (
            "input" if node.operation == "input" else "a result",
            reference.calls[node.call_index].path,
        )
        return replace(
            finding, cause=f"its code passes on the wrong tensor: {role} of PyTorch's {format_path(path)}"
        )
    if comparison.error and (
        activation := describe_other_activation(state.graph, evidence.expected.node, evidence.sample)
    ):
        return replace(finding, cause=activation)
    return finding
