"""Pairing of leaf calls: by name where the target keeps the names, else by order, kind and shape.

Where the order is ambiguous this is a first guess. The layerwise run corrects it from the tensors' values,
and its corrections return as `PairingConstraints.pairs`.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache
from itertools import count, pairwise, takewhile

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.pairing import features
from ms_pt_compare.pairing.branch_matching import match_branches
from ms_pt_compare.pairing.call_groups import CallGroup, CallPair, build_call_groups, normalize_name
from ms_pt_compare.pairing.constraints import PairingConstraints
from ms_pt_compare.pairing.features import GetKey, Matches, build_feature, match_by_key
from ms_pt_compare.pairing.sequence_alignment import Feature, align_sequences
from ms_pt_compare.pairing.weightless_matching import match_weightless_groups
from ms_pt_compare.schema.trace import Trace

_Prefix = tuple[str, ...]
"""The components of a path up to a number: ("features", "") for features.3, ("layer",) for layer2."""


def pair_calls(target: Trace, reference: Trace, constraints: PairingConstraints) -> list[CallPair]:
    all_targets, all_references = build_call_groups(target, reference)
    targets, references = (
        [group for group in groups if group.signature] for groups in (all_targets, all_references)
    )
    matches = _match_user_paths(all_targets, all_references, constraints)
    reordered_groups = _match_constrained_pairs(matches, targets, references, constraints.pairs)
    constrained_groups = set(matches)
    _match_by_name(matches, targets, references)
    match_branches(matches, all_targets, all_references, reference)
    _align_unmatched(matches, targets, references, lambda group: group.signature)
    match_by_key(matches, targets, references, lambda group: group.signature)  # called in another order
    _align_unmatched(matches, targets, references, _get_builtin_family)  # a wrong size is that layer's fault
    _rematch_named_siblings(matches, [g for g in targets if g in matches and g not in constrained_groups])
    match_weightless_groups(matches, all_targets, all_references, (target, reference))
    head_counts = {
        call.key: pair.head_count for pair in reversed(constraints.pairs) for call in pair.target.calls
    }
    return [
        CallPair(
            reordered_groups.get(group, group),
            reordered_groups.get(matches[group], matches[group]),
            head_counts.get(group.call.key, 1),
        )
        for group in all_targets
        if group in matches
    ]


def _get_builtin_family(group: CallGroup) -> Hashable:
    return get_family(group.call.kind) if group.is_single_call and not group.call.is_custom else None


def _match_user_paths(
    targets: list[CallGroup], references: list[CallGroup], constraints: PairingConstraints
) -> Matches:
    references_by_key: dict[Hashable, CallGroup] = {
        (group.name, group.call.invocation): group
        for group in references
        if group.signature or not group.call.is_function
    }
    keys = {group: (constraints.translate_path(group.name), group.call.invocation) for group in targets}
    return {group: references_by_key[key] for group, key in keys.items() if key in references_by_key}


def _match_constrained_pairs(
    matches: Matches, targets: list[CallGroup], references: list[CallGroup], pairs: list[CallPair]
) -> dict[CallGroup, CallGroup]:
    """`pairs` come from an earlier trace. Returns each matched group with its calls in that pair's order."""
    targets_by_key, references_by_key = (
        {group.member_keys: group for group in groups} for groups in (targets, references)
    )
    matched_references, reordered_groups = set(matches.values()), {}
    for pair in pairs:
        target, reference = (
            targets_by_key.get(pair.target.member_keys),
            references_by_key.get(pair.reference.member_keys),
        )
        if target and reference and target not in matches and reference not in matched_references:
            matches[target] = reference
            matched_references.add(reference)
            for group, earlier_group in ((target, pair.target), (reference, pair.reference)):
                calls = {call.key: call for call in group.calls}
                reordered_groups[group] = replace(
                    group, calls=tuple(calls[call.key] for call in earlier_group.calls)
                )
    return reordered_groups


def _match_by_name(matches: Matches, targets: list[CallGroup], references: list[CallGroup]) -> None:
    """A numbered name counts only if both sides use the same numbers: "features.3" is another layer once
    a Dropout before it is omitted."""
    paths = _strip_common_prefix(targets) | _strip_common_prefix(references)
    target_numbers, reference_numbers = (
        _collect_numbers([paths[g] for g in groups]) for groups in (targets, references)
    )

    @cache
    def has_same_numbering(prefix: _Prefix) -> bool:
        shorter, longer = sorted((sorted(target_numbers[prefix]), sorted(reference_numbers[prefix])), key=len)
        is_list = not prefix[-1]  # which may be longer on one side
        return shorter == (longer[: len(shorter)] if is_list else longer)

    def get_key(group: CallGroup) -> Hashable:
        is_reliable = all(has_same_numbering(prefix) for prefix, _ in _find_numbers(paths[group]))
        return (*paths[group], group.call.invocation, group.signature) if is_reliable else None

    match_by_key(matches, targets, references, get_key)


def _strip_common_prefix(groups: list[CallGroup]) -> dict[CallGroup, list[str]]:
    """Each group's path components, without those of a wrapper around the whole model."""
    paths = [group.name.split(".") for group in groups]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    prefix_length = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return {group: path[prefix_length:] for group, path in zip(groups, paths, strict=True)}


def _find_numbers(path: list[str]) -> list[tuple[_Prefix, int]]:
    parsed = ((depth, re.fullmatch(r"(.*?)(\d+)", name)) for depth, name in enumerate(path))
    return [((*path[:depth], match[1]), int(match[2])) for depth, match in parsed if match]


def _collect_numbers(paths: list[list[str]]) -> dict[_Prefix, set[int]]:
    numbers = defaultdict(set)
    for path in paths:
        for prefix, number in _find_numbers(path):
            numbers[prefix].add(number)
    return numbers


def _align_unmatched(
    matches: Matches, targets: list[CallGroup], references: list[CallGroup], get_key: GetKey
) -> None:
    """Align the unmatched groups that have equal keys, with the matched groups as anchors."""
    matched_references = set(matches.values())
    if all(group in matches for group in targets) or matched_references.issuperset(references):
        return
    required = Feature(
        features.EXACT_SCORE,
        [matches.get(group) or get_key(group) for group in targets],
        [group if group in matched_references else get_key(group) for group in references],
    )
    # Adjacent signatures and nesting depth keep the model's final normalization layer from pairing with
    # the first one of a block that one side lacks.
    bonuses = [
        Feature(features.ANCHOR_SCORE, [matches.get(group) for group in targets], references),
        build_feature(
            features.SIMILARITY_SCORE, targets, references, lambda group: group.call.parent_index == 0
        ),
        Feature(features.POSITION_SCORE, _list_sibling_indices(targets), _list_sibling_indices(references)),
        *(
            Feature(
                features.SIMILARITY_SCORE,
                _list_adjacent_signatures(targets, step),
                _list_adjacent_signatures(references, step),
            )
            for step in (1, -1)
        ),
        *features.build_similarity_features(targets, references),
    ]
    matches.update((targets[left], references[right]) for left, right in align_sequences([required], bonuses))


def _list_adjacent_signatures(groups: list[CallGroup], step: int) -> list[Hashable]:
    """For each group, the signature of the next (`step` 1) or previous (-1) one, if that is a sibling."""
    signatures: list[Hashable] = [
        adjacent.signature if adjacent.call.parent_index == group.call.parent_index else None
        for group, adjacent in pairwise(groups[::step])
    ]
    return [*signatures, None][::step][: len(groups)]


def _list_sibling_indices(groups: list[CallGroup]) -> list[int]:
    counters: dict[int, Iterator[int]] = defaultdict(count)
    return [next(counters[group.call.parent_index]) for group in groups]


def _rematch_named_siblings(matches: Matches, targets: list[CallGroup]) -> None:
    """Pair query, key and value by their names, whatever the order of their calls."""
    sibling_sets = defaultdict(list)
    for group in targets:
        sibling_sets[group.call.parent_index, group.signature].append(group)
    for siblings in sibling_sets.values():
        references = {normalize_name(matches[group].name): matches[group] for group in siblings}
        names = {group: normalize_name(group.name) for group in siblings}
        named = [group for group, name in names.items() if name in references and not name[-1:].isdigit()]
        if len(references) == len(siblings) and len({names[group] for group in named}) == len(named):
            matches.update({group: references.pop(names[group]) for group in named})
            matches.update(
                zip((group for group in siblings if group not in named), references.values(), strict=True)
            )
