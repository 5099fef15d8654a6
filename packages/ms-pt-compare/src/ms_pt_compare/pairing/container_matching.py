"""Pairing of the calls that enclose paired leaf calls."""

from collections import defaultdict
from collections.abc import Hashable

from ms_pt_compare.pairing.call_groups import CallGroup, CallPair
from ms_pt_compare.schema.trace import Call, Trace, get_attribute_name


def pair_containers(target: Trace, reference: Trace, pairs: list[CallPair]) -> list[tuple[Call, Call]]:
    """Calls that enclose the same pairs, without the two roots."""
    is_weighted = [bool(pair.target.signature) for pair in pairs]
    target_containers = _group_by_content(target, [pair.target for pair in pairs], is_weighted)
    reference_containers = _group_by_content(reference, [pair.reference for pair in pairs], is_weighted)
    container_pairs = []
    for content, targets in target_containers.items():
        references = reference_containers.get(content, [])
        for is_match in (has_same_name, lambda *_: True):
            for call in list(targets):
                if other := next((other for other in references if is_match(call, other)), None):
                    container_pairs.append((call, other))
                    targets.remove(call)
                    references.remove(other)
    return container_pairs


def has_same_name(target: Call, reference: Call) -> bool:
    """Equal class or attribute names suggest that two custom layers have the same inputs and outputs."""
    name = get_attribute_name(target.path)
    return target.type_name == reference.type_name or (
        name == get_attribute_name(reference.path) and not name.isdigit()
    )


def _group_by_content(
    trace: Trace, groups: list[CallGroup], is_weighted: list[bool]
) -> dict[Hashable, list[Call]]:
    """Containers, innermost first, by the indices of the weighted pairs in them, or else of all pairs."""
    enclosed_indices = defaultdict(list)
    for index, group in enumerate(groups):
        for ancestor in {ancestor for call in group.calls for ancestor in trace.list_ancestors(call)[:-1]}:
            enclosed_indices[ancestor].append(index)
    paired_calls = {call for group in groups for call in group.calls}
    containers: dict[Hashable, list[Call]] = defaultdict(list)
    for call in sorted(enclosed_indices.keys() - paired_calls, key=lambda call: -call.index):
        indices = enclosed_indices[call]
        containers[tuple([index for index in indices if is_weighted[index]] or indices)].append(call)
    return containers
