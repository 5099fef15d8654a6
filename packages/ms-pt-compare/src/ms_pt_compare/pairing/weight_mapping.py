"""Which of the reference's weights fills each of the target's."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ms_pt_compare.numerics.layouts import transpose_blocks
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.call_groups import CallGroup, CallPair
from ms_pt_compare.schema.trace import Shape, Trace, Weight, get_attribute_name, join_path

_ROLE_ALIASES = {"scale": "weight", "g": "weight", "kernel": "weight", "b": "bias", "shift": "bias"}
_MAX_CANDIDATE_COUNT = 16  # keeps the search linear where many weights have one shape
_MIN_NAME_SIMILARITY = 0.6  # difflib's own cutoff for a close match


@dataclass(frozen=True)
class WeightMapping:
    sources: tuple[str, ...]
    """Several are concatenated along their first axis."""
    rows: tuple[int, int] | None = None
    is_transposed: bool = False
    row_blocks: tuple[int, int] | None = None

    def convert_arrays(self, arrays: list[Array]) -> Array:
        array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        array = transpose_blocks(array, 0, self.row_blocks)
        array = array[slice(*self.rows)] if self.rows else array
        return np.ascontiguousarray(array.T) if self.is_transposed else array


class WeightConflict(NamedTuple):
    """The target uses a weight again in `pair`, where the reference uses another."""

    pair: CallPair
    name: str
    mapping: WeightMapping


@dataclass
class WeightMap:
    by_name: dict[str, WeightMapping] = field(default_factory=dict)
    conflicts: list[WeightConflict] = field(default_factory=list)
    guessed_names: list[str] = field(default_factory=list)
    """The weights that were mapped by shape, outside any pair of layers."""

    @property
    def sources(self) -> set[str]:
        return {source for mapping in self.by_name.values() for source in mapping.sources}

    @property
    def claimed_sources(self) -> set[str]:
        return self.sources | {source for conflict in self.conflicts for source in conflict.mapping.sources}


@dataclass(frozen=True, eq=False)
class _UnmappedWeight:
    weight: Weight
    scope: str
    """The reference path of the innermost paired layer that contains it."""
    is_in_builtin_layer: bool
    is_in_paired_builtin_layer: bool

    @property
    def role(self) -> str:
        role = get_attribute_name(self.weight.role)  # a built-in layer's may be "out_proj.weight"
        return _ROLE_ALIASES.get(role, role)

    @property
    def path(self) -> str:
        return join_path(self.weight.owner, _ROLE_ALIASES.get(self.weight.role, self.weight.role))

    @property
    def shape(self) -> Shape:
        return _squeeze_shape(self.weight)


class _Stage(NamedTuple):
    get_key: Callable[[_UnmappedWeight], Hashable]
    is_global: bool = False
    """It looks beyond the paired layer that contains the weight."""


# From the strongest evidence to the weakest.
_STAGES = (
    _Stage(lambda entry: (entry.path, entry.shape)),
    _Stage(lambda entry: (entry.scope, entry.role, entry.shape)),
    _Stage(lambda entry: (entry.scope, entry.shape)),
    _Stage(lambda entry: (entry.role, entry.shape), is_global=True),
    _Stage(lambda entry: entry.shape, is_global=True),
    _Stage(lambda entry: (entry.scope, entry.weight.size)),
    _Stage(lambda entry: tuple(sorted(entry.shape)), is_global=True),
)


def map_weights(
    target: Trace,
    reference: Trace,
    pairs: list[CallPair],
    reference_paths: dict[str, str],
    fixed_mappings: dict[str, WeightMapping],
) -> WeightMap:
    weight_map = WeightMap(dict(fixed_mappings))
    for pair in pairs:
        for name, mapping in _map_pair_weights(pair, target, reference).items():
            if weight_map.by_name.setdefault(name, mapping) != mapping and name not in fixed_mappings:
                weight_map.conflicts.append(WeightConflict(pair, name, mapping))
    reference_scopes = {path: path for path in reference_paths.values()}
    _map_remaining_weights(
        weight_map,
        _list_unmapped(target, weight_map.by_name, [pair.target for pair in pairs], reference_paths),
        _list_unmapped(
            reference, weight_map.claimed_sources, [pair.reference for pair in pairs], reference_scopes
        ),
    )
    return weight_map


def _squeeze_shape(weight: Weight) -> Shape:
    return tuple(size for size in weight.shape if size != 1)


def _map_pair_weights(pair: CallPair, target: Trace, reference: Trace) -> dict[str, WeightMapping]:
    reference_weights = [pair.reference.get_weights(call) for call in pair.reference.calls]
    mappings, first_row = {}, 0
    for call in pair.target.calls:
        names, rows = pair.target.get_weights(call), None
        if len(pair.target.calls) > 1:
            rows = first_row, first_row + target.weights[names["weight"]].shape[0]
            first_row = rows[1]
        # A custom layer may store a weight in any layout, so equal sizes are not enough.
        needs_equal_shapes = pair.is_one_to_one and (call.is_custom or pair.reference.call.is_custom)
        for role, name in names.items():
            if any(role not in weights for weights in reference_weights):
                continue
            weight, sources = (
                target.weights[name],
                [reference.weights[weights[role]] for weights in reference_weights],
            )
            has_equal_size = rows or sum(source.size for source in sources) == weight.size
            if has_equal_size and (
                not needs_equal_shapes or _squeeze_shape(weight) == _squeeze_shape(sources[0])
            ):
                mappings[name] = WeightMapping(
                    tuple(source.name for source in sources), rows, row_blocks=pair.row_blocks
                )
    return mappings


def _list_unmapped(
    trace: Trace, mapped_names: Collection[str], paired_groups: list[CallGroup], scopes: dict[str, str]
) -> list[_UnmappedWeight]:
    paired_paths = {call.path for group in paired_groups for call in group.calls}
    entries = []
    for weight in (weight for weight in trace.weights.values() if weight.name not in mapped_names):
        path, is_builtin = weight.owner, not trace.layers[weight.owner].is_custom
        while path not in scopes:
            path = trace.layers[path].parent_path or ""
        entries.append(
            _UnmappedWeight(weight, scopes[path], is_builtin, is_builtin and weight.owner in paired_paths)
        )
    return entries


def _map_remaining_weights(
    weight_map: WeightMap, targets: list[_UnmappedWeight], references: list[_UnmappedWeight]
) -> None:
    """Map the weights that a custom layer uses directly, and those of layers that are not called."""
    targets = [
        entry for entry in targets if not (entry.weight.is_constant and entry.is_in_paired_builtin_layer)
    ]
    targets.sort(key=lambda entry: entry.weight.is_constant)
    claimed_sources = set()
    for stage in _STAGES:
        candidates = defaultdict(list)
        for entry in references:
            if entry not in claimed_sources:
                candidates[stage.get_key(entry)].append(entry)
        for target in (entry for entry in targets if entry.weight.name not in weight_map.by_name):
            same_key = candidates[stage.get_key(target)]
            allowed = [entry for entry in same_key[:_MAX_CANDIDATE_COUNT] if _can_map(target, entry, stage)]
            if not allowed:
                continue
            source = max(
                allowed, key=lambda entry: _measure_similarity(target.weight.role, entry.weight.role)
            )
            same_key.remove(source)
            claimed_sources.add(source)
            is_transposed = (
                len(source.weight.shape) == 2 and target.shape == source.shape[::-1] != source.shape
            )
            weight_map.by_name[target.weight.name] = WeightMapping(
                (source.weight.name,), is_transposed=is_transposed
            )
            if stage is not _STAGES[0] or len(target.weight.shape) == 2:
                weight_map.guessed_names.append(target.weight.name)


def _can_map(target: _UnmappedWeight, source: _UnmappedWeight, stage: _Stage) -> bool:
    has_same_role = target.role == source.role
    if source.weight.is_constant and (stage.is_global or not (target.weight.is_constant or has_same_role)):
        return False
    if target.is_in_builtin_layer and source.is_in_builtin_layer:
        return has_same_role and not (target.is_in_paired_builtin_layer or source.is_in_paired_builtin_layer)
    return True


def _measure_similarity(first_name: str, second_name: str) -> float:
    ratio = difflib.SequenceMatcher(None, first_name.lower(), second_name.lower()).ratio()
    return ratio if ratio > _MIN_NAME_SIMILARITY else 0
