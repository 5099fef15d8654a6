"""The search among pairings whose difference shows only further on, as that of q, k and v does."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ms_pt_compare.execution.convergence import run_until_stable
from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.run_config import ComparisonState, RunConfig, RunResult
from ms_pt_compare.execution.session import Session
from ms_pt_compare.pairing.call_groups import CallGroup, CallPair
from ms_pt_compare.pairing.constraints import PairingConstraints
from ms_pt_compare.pairing.plan import Plan, build_plan
from ms_pt_compare.pairing.weight_mapping import WeightMapping
from ms_pt_compare.schema.trace import get_attribute_name

# These bound the cost of a real fault, for which every alternative fails.
_MAX_TRIAL_COUNT = 40
_MAX_GROUP_SIZE = 4  # 23 permutations
_MAX_GROUP_COUNT = 2
_MAX_LOOKBACK_COUNT = 24


class _Alternative(NamedTuple):
    key: Hashable
    constraints: PairingConstraints


class _TrialFinishedError(Exception):
    def __init__(self, is_promising: bool):
        self.is_promising = is_promising


def search_pairings(
    session: Session, state: ComparisonState, user_constraints: PairingConstraints
) -> ComparisonState:
    """Try other pairings where the user's code seems wrong, and keep those that leave fewer faults."""
    if state.plan.constraints.pairs and state.result.faults:
        # A layer that gets the wrong tensor also looks mispaired, so try without rematching too.
        original = run_until_stable(session, state.plan.target, state.graph, user_constraints, RunConfig())
        state = min(original, state, key=lambda candidate: len(candidate.result.faults))
    tried_keys: set[Hashable] = set()
    while len(tried_keys) < _MAX_TRIAL_COUNT:
        trials = (
            (fault, alternative)
            for fault in _list_distinct_faults(state)
            for alternative in _generate_alternatives(state, fault)
            if alternative.key not in tried_keys
        )
        if (trial := next(trials, None)) is None:
            return state
        fault, (key, constraints) = trial
        tried_keys.add(key)
        if _is_promising(session, state, constraints, fault):
            other = run_until_stable(
                session, state.plan.target, state.graph, constraints, RunConfig(allow_rematching=True)
            )
            state = min(state, other, key=lambda candidate: len(candidate.result.faults))
    return replace(state, reached_search_limit=True)


def _list_code_faults(state: ComparisonState) -> list[Divergence]:
    return [
        fault
        for fault in state.result.faults
        if not (fault.is_in_builtin_layer and fault.expectation.is_one_to_one)
        if fault.comparison.is_large_error
        and fault.comparison.error
        and fault.location not in state.random_locations
    ]


def _list_distinct_faults(state: ComparisonState) -> list[Divergence]:
    """Of the faults in a loop, those of its first two rounds."""
    groups = defaultdict(list)
    for fault in _list_code_faults(state):
        groups[fault.call.path, fault.call.source, fault.location.direction].append(fault)
    return [fault for group in groups.values() for fault in group[:2]]


def _is_promising(
    session: Session, state: ComparisonState, constraints: PairingConstraints, fault: Divergence
) -> bool:
    """Run as far as the fault. It matches now, or layers were rematched, which only a whole run can judge."""

    def stop_at_fault(_call: Any, _expectation: Any, _outputs: Any, result: RunResult) -> None:
        if comparison := result.comparisons.get(fault.location):
            raise _TrialFinishedError(comparison.is_match or bool(result.rematched_pairs))

    plan, config = (
        build_plan(state.plan.target, state.plan.reference, constraints),
        replace(state.config, allow_rematching=True),
    )
    try:
        session.run_layerwise("trying another pairing", plan, state.graph, config, listener=stop_at_fault)
    except _TrialFinishedError as finished:
        return finished.is_promising
    return False


def _generate_alternatives(state: ComparisonState, fault: Divergence) -> Iterator[_Alternative]:
    """Each applies to all faulty cells of one class, since they share their code."""
    plan = state.plan
    own_groups = _find_ambiguous_groups(plan, fault)
    all_groups = [_find_ambiguous_groups(plan, other) for other in _list_code_faults(state) if own_groups]
    for group in own_groups:
        key = _get_group_key(plan, group)
        similar_groups = {
            other[0].target: other
            for groups in all_groups
            for other in groups
            if _get_group_key(plan, other) == key
        }
        size = (
            len(group) if len(group) > 1 else max(len(group[0].target.calls), len(group[0].reference.calls))
        )
        for order in itertools.islice(itertools.permutations(range(size)), 1, None):
            pairs = [pair for other in similar_groups.values() for pair in _permute_pairs(other, order)]
            yield _Alternative((key, order), plan.constraints.add_pairs(pairs))
        for head_count in _list_head_counts(plan, group, fault):
            pairs = [replace(other[0], head_count=head_count) for other in similar_groups.values()]
            yield _Alternative((key, head_count), plan.constraints.add_pairs(pairs))
    yield from _generate_weight_alternatives(plan, fault)


def _list_head_counts(plan: Plan, group: list[CallPair], fault: Divergence) -> list[int]:
    """For a fused layer, the sizes of the reference's axes into which each of its parts may be divided."""
    assert fault.evidence
    parts = max(group[0].target.calls, group[0].reference.calls, key=len)
    widths = {call.settings.get("out_features") or call.settings.get("out_channels") for call in parts}
    if len(group) > 1 or len(widths) > 1 or not (width := widths.pop()):
        return []
    sizes = {
        size for node in fault.evidence.unverified_nodes for size in plan.reference.nodes[node].shape[1:]
    }
    return sorted(size for size in sizes if 1 < size < width and width % size == 0 and width // size in sizes)


def _get_group_key(plan: Plan, group: list[CallPair]) -> Hashable:
    calls = [call for pair in group for call in pair.target.calls]
    return plan.target.calls[calls[0].parent_index].type_name, *sorted(
        get_attribute_name(call.path) for call in calls
    )


def _permute_pairs(group: list[CallPair], order: tuple[int, ...]) -> list[CallPair]:
    def permute_calls(calls: CallGroup) -> CallGroup:
        return replace(calls, calls=tuple(calls.calls[index] for index in order))

    if len(group) > 1:
        return [
            CallPair(pair.target, group[index].reference) for pair, index in zip(group, order, strict=True)
        ]
    target, reference = group[0].target, group[0].reference
    return [
        CallPair(permute_calls(target), reference)
        if len(target.calls) > 1
        else CallPair(target, permute_calls(reference))
    ]


def _find_ambiguous_groups(plan: Plan, fault: Divergence) -> list[list[CallPair]]:
    """Before the fault, nearest first: fused layers, and equally shaped layers that share an input."""
    assert fault.evidence
    earlier_pairs = [
        pair
        for pair in plan.pairs
        if pair.target.signature
        and pair.reference.call.inputs
        and pair.reference.call.inputs[0].node < fault.evidence.expected.node
    ]
    groups: dict[Hashable, list[CallPair]] = defaultdict(list)
    for pair in reversed(earlier_pairs[-_MAX_LOOKBACK_COUNT:]):
        if plan.constraints.translate_path(pair.target.name) is None:
            is_fused = len(pair.target.calls) > 1 or len(pair.reference.calls) > 1
            groups[pair if is_fused else (pair.target.signature, pair.reference.call.inputs[0].node)].insert(
                0, pair
            )
    ambiguous = [
        group
        for key, group in groups.items()
        if isinstance(key, CallPair) or 1 < len(group) <= _MAX_GROUP_SIZE
    ]
    return ambiguous[:_MAX_GROUP_COUNT]


def _generate_weight_alternatives(plan: Plan, fault: Divergence) -> Iterator[_Alternative]:
    """For custom layers' weights near the fault: the square ones transposed, or two of one shape swapped."""
    assert fault.evidence
    mappings, weights, guessed_names = (
        plan.weight_map.by_name,
        plan.target.weights,
        plan.weight_map.guessed_names,
    )
    used_sources = {
        name for node in fault.evidence.unverified_nodes for name in plan.reference.nodes[node].weights
    }
    free_names = [
        name
        for name in mappings
        if name not in plan.constraints.weights and plan.target.layers[weights[name].owner].is_custom
    ]
    nearby_names = [name for name in free_names if used_sources.intersection(mappings[name].sources)]

    def get_key(name: str) -> Hashable:
        return plan.target.layers[weights[name].owner].type_name, weights[name].role

    def fix_mappings(changes: dict[str, WeightMapping]) -> PairingConstraints:
        return replace(plan.constraints, weights=plan.constraints.weights | changes)

    matrix_keys = frozenset(get_key(name) for name in nearby_names if len(weights[name].shape) == 2)
    square_names = [
        name for name in free_names if get_key(name) in matrix_keys and len(set(weights[name].shape)) == 1
    ]
    # A weight that keeps the reference's name keeps its layout, unless the target transposes others too.
    are_renamed = all(weights[name].role != plan.get_source_weight(name).role for name in square_names)
    if square_names and (are_renamed or any(mapping.is_transposed for mapping in mappings.values())):
        yield _Alternative(
            matrix_keys,
            fix_mappings({name: replace(mappings[name], is_transposed=True) for name in square_names}),
        )
    names_by_role = {(weights[name].owner, weights[name].role): name for name in guessed_names}
    for first, second in itertools.product(nearby_names, guessed_names):
        if (
            first == second
            or weights[first].owner != weights[second].owner
            or weights[first].shape != weights[second].shape
        ):
            continue
        changes: dict[str, WeightMapping] = {}
        for name in (name for name in guessed_names if get_key(name) == get_key(first)):
            if other := names_by_role.get((weights[name].owner, weights[second].role)):
                changes |= {name: mappings[other], other: mappings[name]}
        yield _Alternative(frozenset((get_key(first), get_key(second))), fix_mappings(changes))
