"""Pairing of branches that the two sides call in different orders.

The reference's data flow shows which layers form a chain. The target calls a chain's layers consecutively,
wherever it puts the chain.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.pairing.call_groups import CallGroup
from ms_pt_compare.pairing.features import Matches
from ms_pt_compare.schema.trace import Trace

_SEVERAL_PRODUCERS = -1


def match_branches(
    matches: Matches, targets: list[CallGroup], references: list[CallGroup], reference: Trace
) -> None:
    """Longest chains first, and only where the target has equally many runs with those signatures."""
    groups_after_pool = {
        group
        for groups in (targets, references)
        for previous, group in pairwise(groups)
        if get_family(previous.call.kind) == "pool"
    }
    targets, references = ([group for group in groups if group.signature] for groups in (targets, references))
    if _is_subsequence(*sorted((targets, references), key=len)):
        return
    start_indices = defaultdict(list)
    for index, group in enumerate(targets):
        start_indices[group.signature].append(index)
    chains_by_signatures = defaultdict(list)
    for chain in _find_chains(references, reference):
        chains_by_signatures[tuple(group.signature for group in chain)].append(chain)
    for signatures in sorted(chains_by_signatures, key=len, reverse=True):
        matched_references = set(matches.values())
        chains = [chain for chain in chains_by_signatures[signatures] if matched_references.isdisjoint(chain)]
        runs = _find_runs(matches, targets, start_indices[signatures[0]] if chains else [], signatures)
        if len(runs) != len(chains):
            continue
        # Among equal branches, a preceding pool identifies one.
        if sum(run[0] in groups_after_pool for run in runs) == sum(
            chain[0] in groups_after_pool for chain in chains
        ):
            runs, chains = (
                sorted(side, key=lambda groups: groups[0] in groups_after_pool) for side in (runs, chains)
            )
        for run, chain in zip(runs, chains, strict=True):
            matches.update(zip(run, chain, strict=True))


def _is_subsequence(shorter: list[CallGroup], longer: list[CallGroup]) -> bool:
    remaining_signatures = (group.signature for group in longer)
    return all(group.signature in remaining_signatures for group in shorter)


def _find_runs(
    matches: Matches, targets: list[CallGroup], start_indices: list[int], signatures: tuple[Any, ...]
) -> list[list[CallGroup]]:
    """Disjoint runs of consecutive unmatched groups that have these signatures."""
    runs, end = [], 0
    for start in start_indices:
        run = targets[start : start + len(signatures)] if start >= end else []
        if tuple(group.signature for group in run) == signatures and matches.keys().isdisjoint(run):
            runs.append(run)
            end = start + len(signatures)
    return runs


def _find_chains(groups: list[CallGroup], trace: Trace) -> list[list[CallGroup]]:
    """Runs of weighted groups in which each feeds only the next, and the next has no other source."""
    group_by_output = {
        spec.node: index
        for index, group in enumerate(groups)
        for call in group.calls
        for spec in call.outputs
    }
    producers: list[int | None] = []  # for each node, the index of the one group that it derives from
    for index, node in enumerate(trace.nodes):
        sources = {producers[parent] for parent in node.parents} - {None}
        producers.append(
            group_by_output.get(index, _SEVERAL_PRODUCERS if len(sources) > 1 else next(iter(sources), None))
        )
    consumers = defaultdict(list)
    for index, group in enumerate(groups):
        consumers[producers[group.call.inputs[0].node] if group.call.inputs else None].append(index)
    chains: list[list[CallGroup]] = []
    for index, group in enumerate(groups):
        if not chains or consumers[index - 1] != [index]:
            chains.append([])
        chains[-1].append(group)
    return chains
