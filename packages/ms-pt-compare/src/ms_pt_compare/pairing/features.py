"""The matching primitives and alignment scores that the pairing passes share."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from ms_pt_compare.pairing.call_groups import CallGroup, normalize_name
from ms_pt_compare.pairing.sequence_alignment import Feature

Matches = dict[CallGroup, CallGroup]
"""The reference's group for each matched group of the target."""
GetKey = Callable[[CallGroup], Hashable]

# Each score outweighs the one below it, so that a weaker feature only breaks ties.
ANCHOR_SCORE = 8
EXACT_SCORE = 4
RELATED_SCORE = 2
SHAPE_SCORE = 1
POSITION_SCORE = 0.5
SIMILARITY_SCORE = 0.25


def build_feature(
    score: float, targets: list[CallGroup], references: list[CallGroup], get_key: GetKey
) -> Feature:
    return Feature(score, list(map(get_key, targets)), list(map(get_key, references)))


def get_output_shape(group: CallGroup) -> Hashable:
    """Without the batch axis, because the first trace may use a smaller batch."""
    return group.call.outputs[0].shape[1:] if group.call.outputs else None


def build_similarity_features(targets: list[CallGroup], references: list[CallGroup]) -> list[Feature]:
    key_functions: list[GetKey] = [
        lambda group: group.call.kind,
        lambda group: group.name,
        lambda group: normalize_name(group.name),
        get_output_shape,
        lambda group: frozenset(group.call.weights),
    ]
    return [build_feature(SIMILARITY_SCORE, targets, references, get_key) for get_key in key_functions]


def match_by_key(
    matches: Matches, targets: list[CallGroup], references: list[CallGroup], get_key: GetKey
) -> None:
    """Match, in order, the unmatched groups whose keys are equal and not None."""
    matched_references = set(matches.values())
    candidates = defaultdict(list)
    for group in reversed(references):
        if group not in matched_references:
            candidates[get_key(group)].append(group)
    for group in targets:
        if group not in matches and (key := get_key(group)) is not None and candidates[key]:
            matches[group] = candidates[key].pop()
