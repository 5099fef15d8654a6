"""Pairing of the layers without weights, between the weighted layers that are already paired."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from ms_pt_compare.layers.families.dropout import is_stochastic_class
from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.pairing import features
from ms_pt_compare.pairing.call_groups import CallGroup
from ms_pt_compare.pairing.features import Matches, build_feature, match_by_key
from ms_pt_compare.pairing.sequence_alignment import Feature, align_sequences
from ms_pt_compare.schema.trace import Call, Trace, get_attribute_name


def match_weightless_groups(
    matches: Matches, targets: list[CallGroup], references: list[CallGroup], traces: Iterable[Trace]
) -> None:
    _match_by_name(
        matches, *([group for group in groups if not group.signature] for groups in (targets, references))
    )
    inner_calls = {call for trace in traces for call in _find_inner_calls(trace)}
    for step in (1, -1):  # by the preceding weighted layer, then by the following one
        target_segments = _split_at_anchors(targets[::step], matches)
        reference_segments = _split_at_anchors(
            references[::step], {group: group for group in matches.values()}
        )
        for anchor, segment in target_segments.items():
            if anchor in reference_segments:
                _align_segment(matches, segment[::step], reference_segments[anchor][::step], inner_calls)


def _match_by_name(matches: Matches, targets: list[CallGroup], references: list[CallGroup]) -> None:
    target_counts, reference_counts = (
        Counter(group.name for group in groups if not group.call.is_function)
        for groups in (targets, references)
    )

    def get_key(group: CallGroup) -> Hashable:
        name, call = group.name, group.call
        is_reliable = target_counts[name] == reference_counts[name] and not name[-1:].isdigit()
        return (
            (name, call.invocation, get_family(call.kind)) if is_reliable and not call.is_function else None
        )

    match_by_key(matches, targets, references, get_key)


def _find_inner_calls(trace: Trace) -> set[Call]:
    """Calls that are a step of a custom activation, such as the sigmoid in a hand-written Swish."""
    child_counts = Counter(call.parent_index for call in trace.calls)
    return {
        call
        for call in trace.calls
        if call.parent_index > 0 and not (parent := trace.calls[call.parent_index]).is_identity
        if not parent.has_children or child_counts[parent.index] == 1
        if [spec.node for spec in parent.outputs] != [spec.node for spec in call.outputs]
    }


def _split_at_anchors(groups: list[CallGroup], matches: Matches) -> dict[CallGroup | None, list[CallGroup]]:
    """The unmatched weightless groups, by the reference group of the last matched weighted layer."""
    segments, anchor = defaultdict(list), None
    for group in groups:
        if group in matches and group.signature:
            anchor = matches[group]
        elif group not in matches and not group.signature:
            segments[anchor].append(group)
    return segments


def _align_segment(
    matches: Matches, targets: list[CallGroup], references: list[CallGroup], inner_calls: set[Call]
) -> None:
    def get_builtin_family(group: CallGroup) -> Hashable:
        return None if group.call.is_custom or group.call in inner_calls else get_family(group.call.kind)

    def get_shapes(group: CallGroup, is_custom: bool) -> Hashable:
        call = group.call
        is_eligible = call.is_custom == is_custom and not call.is_identity and call not in inner_calls
        return (
            (call.inputs[0].shape[1:], call.outputs[0].shape[1:])
            if is_eligible and call.inputs and call.outputs
            else None
        )

    required = [
        build_feature(features.EXACT_SCORE, targets, references, _get_kind_key),
        build_feature(features.RELATED_SCORE, targets, references, get_builtin_family),
        build_feature(features.RELATED_SCORE, targets, references, _get_custom_name),
        *(  # a custom layer may implement a built-in one
            Feature(
                features.SHAPE_SCORE,
                [get_shapes(group, is_custom) for group in targets],
                [get_shapes(group, not is_custom) for group in references],
            )
            for is_custom in (True, False)
        ),
    ]
    index_pairs = align_sequences(required, features.build_similarity_features(targets, references))
    matches.update((targets[left], references[right]) for left, right in index_pairs)


def _get_custom_name(group: CallGroup) -> Hashable:
    name = get_attribute_name(group.name)
    return name if group.call.is_custom and not name.isdigit() else None


def _get_kind_key(group: CallGroup) -> Hashable:
    call = group.call
    if not call.is_custom:
        return call.kind
    shapes = tuple(spec.shape[1:] for spec in (*call.inputs[:1], *call.outputs[:1]))
    return is_stochastic_class(call.type_name) or (call.is_identity, shapes)
