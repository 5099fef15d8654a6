"""The line of each fault in a cell's code, its counterpart in the reference, and what differs between
them."""

import ast
import itertools
import math
import re
from contextlib import suppress
from dataclasses import replace

from ms_pt_compare.diagnosis.candidates import FindingCandidate
from ms_pt_compare.diagnosis.operator_rules import describe_operator_differences
from ms_pt_compare.diagnosis.value_rules import find_scale_factor
from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.execution.statement_run import Origin, find_origins
from ms_pt_compare.numerics.comparison import MASK_THRESHOLD
from ms_pt_compare.schema.findings import Finding
from ms_pt_compare.schema.trace import Call, Trace
from tierkit.models.source_locations import SourceLocation

_MAX_LISTED_OPERATION_COUNT = 8


def localize_statements(
    session: Session, state: ComparisonState, candidates: list[FindingCandidate]
) -> list[FindingCandidate]:
    """Cells that share their code share the result, so only the first of them is traced."""
    faults = {fault.location: fault for fault in state.result.faults if fault.evidence}
    first_faults: dict[object, tuple[Divergence, Call]] = {}
    for candidate in filter(_is_code_fault, candidates):
        if fault := faults.get(candidate.locations[0]):
            calls = [fault.call, *state.plan.target.list_ancestors(fault.call)]
            if fault.evidence and (root_cause := fault.evidence.root_cause):  # an earlier change of layout
                calls += [root_cause.call, *state.plan.target.list_ancestors(root_cause.call)]
            if owner := next((call for call in calls if call.path == candidate.finding.ms_layer), None):
                first_faults.setdefault(_get_group_key(candidate), (fault, owner))
    if not first_faults:
        return candidates
    traced_keys = {owner.key for _, owner in first_faults.values()}
    results = find_origins(
        session, state, traced_keys, {fault.location for fault, _ in first_faults.values()}
    )

    def update_candidate(candidate: FindingCandidate) -> FindingCandidate:
        entry = first_faults.get(_get_group_key(candidate)) if _is_code_fault(candidate) else None
        if entry is None:
            return candidate
        (fault, owner), reference = entry, state.plan.reference
        nodes, origin = (
            _list_missing_nodes(reference, fault, results.matched_nodes),
            results.origins.get(fault.location),
        )
        finding = _describe_origin(state, candidate, origin, nodes) if origin else candidate.finding
        operations = [reference.nodes[node].operation for node in nodes]
        layer = state.plan.target.layers[owner.path]
        source = origin.source if origin else results.producers.get(fault.location, finding.ms_source)
        if clauses := describe_operator_differences(operations, layer, source):
            finding = replace(finding, ms_source=source)
        if fault.evidence and fault.evidence.region and any(_is_additive_mask(state, node) for node in nodes):
            clauses += "; only some positions differ, and PyTorch has masked ones here, so check the padding"
        return replace(candidate, finding=replace(finding, cause=finding.cause + clauses))

    return list(map(update_candidate, candidates))


def _is_additive_mask(state: ComparisonState, node: int) -> bool:
    return bool(state.graph.samples[node].min() < MASK_THRESHOLD)


def _is_code_fault(candidate: FindingCandidate) -> bool:
    finding = candidate.finding
    return bool(finding.is_fault and finding.kind in ("code", "layer") and candidate.locations)


def _get_group_key(candidate: FindingCandidate) -> object:
    return candidate.finding.ms_source, candidate.finding.pt_source, candidate.locations[0].direction


def _list_missing_nodes(reference: Trace, fault: Divergence, matched_nodes: set[int]) -> list[int]:
    """The reference's steps between the tensors that the target has and the one that it should have."""
    assert fault.evidence
    unverified_nodes, missing_nodes = set(fault.evidence.unverified_nodes), set()
    pending = [fault.evidence.expected.node]
    while pending:
        missing_nodes.add(node := pending.pop())
        pending += (unverified_nodes & set(reference.nodes[node].parents)) - matched_nodes - missing_nodes
    return sorted(node for node in missing_nodes if reference.nodes[node].source)


def _describe_origin(
    state: ComparisonState, candidate: FindingCandidate, origin: Origin, missing_nodes: list[int]
) -> Finding:
    finding, nodes = replace(candidate.finding, ms_source=origin.source), state.plan.reference.nodes
    # The counterpart is the first statement that uses the same operands.
    users = (node for node in missing_nodes if origin.operand_nodes.intersection(nodes[node].parents))
    first = next(itertools.chain(users, missing_nodes), None)
    if first is None or (source := nodes[first].source) is None:
        return finding
    steps = [node for node in missing_nodes if nodes[node].source == source]
    details = [_compare_literals(origin.source, source), _compare_operands(origin.source, source)]
    if math.prod(origin.shape) == math.prod(nodes[steps[-1]].shape):
        factor = find_scale_factor(origin.sample, state.graph.samples[steps[-1]])
        details.append(f"it gives {factor:.4g} times PyTorch's values" if factor else "")
    detail = "".join(f"; {text}" for text in details if text)
    if not candidate.has_generic_cause:
        return replace(
            finding, cause=finding.cause + (detail if origin.source != candidate.finding.ms_source else "")
        )
    operations = list(dict.fromkeys(nodes[node].operation for node in steps))[-_MAX_LISTED_OPERATION_COUNT:]
    cause = f"this line computes something other than PyTorch's {', '.join(operations)}{detail}"
    return replace(finding, cause=cause, pt_source=source)


def _parse_line(source: SourceLocation) -> list[ast.AST]:
    """Empty for a line that is not a whole statement."""
    with suppress(SyntaxError):
        return list(ast.walk(ast.parse(source.code)))
    return []


def _compare_literals(actual: SourceLocation, expected: SourceLocation) -> str:
    """For two lines whose numbers are equal except for one."""
    number = r"(?<![\w.])-?\d+\.?\d*(?:e-?\d+)?"
    actual_numbers, expected_numbers = (
        re.findall(number, source.code.partition("#")[0]) for source in (actual, expected)
    )
    pairs = [
        (one, other)
        for one, other in zip(actual_numbers, expected_numbers, strict=False)
        if float(one) != float(other)
    ]
    return (
        "it has {} where PyTorch has {}".format(*pairs[0])
        if len(actual_numbers) == len(expected_numbers) and len(pairs) == 1
        else ""
    )


def _compare_operands(actual: SourceLocation, expected: SourceLocation) -> str:
    """For two lines whose variables are equal except for one."""
    variables = []
    for nodes in map(_parse_line, (actual, expected)):
        modules = {"ops", "mint", "ms", "mindspore", "torch", "F", "nn", "np"}
        loads = sorted(
            (node.col_offset, node.id)
            for node in nodes
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        )
        variables.append([name for _, name in loads if name not in modules])
    pairs = [(one, other) for one, other in zip(*variables, strict=False) if one != other]
    has_one_difference = len(variables[0]) == len(variables[1]) > 1 and len(pairs) == 1
    return "it uses {} where PyTorch uses {}".format(*pairs[0]) if has_one_difference else ""
