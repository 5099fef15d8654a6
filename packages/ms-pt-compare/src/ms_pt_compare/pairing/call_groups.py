"""What is paired: a call, several calls that the other side fuses, or one projection of an attention
layer."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.schema.trace import IDENTITY, Call, CallKey, Shape, Trace, get_attribute_name, join_path

_PROJECTION_ROLES = {
    "in": {"weight": "in_proj_weight", "bias": "in_proj_bias"},
    "out": {"weight": "out_proj.weight", "bias": "out_proj.bias"},
}
_MAX_FUSED_LAYER_COUNT = 4  # the gates of an LSTM
_QKV_NAME = re.compile(
    r"^(?:w_?|to_|linear_|proj_|fc_)?(q|k|v|query|key|value)(?:_?(?:proj|linear|lin|dense|layer|fc))?$"
)


@dataclass(frozen=True, eq=False)
class CallGroup:
    calls: tuple[Call, ...]
    signature: tuple[Any, ...] | None
    """A family and a shape, which must be equal for two groups to share weights. None without weights."""
    name: str
    projection: str = ""
    """The key in `_PROJECTION_ROLES`, for one projection of an attention layer."""
    projection_weights: dict[str, str] = field(default_factory=dict)

    @property
    def call(self) -> Call:
        return self.calls[0]

    @cached_property
    def member_keys(self) -> frozenset[tuple[CallKey, str]]:
        return frozenset((call.key, self.projection) for call in self.calls)

    @property
    def is_single_call(self) -> bool:
        return len(self.calls) == 1 and not self.projection

    def get_weights(self, call: Call) -> dict[str, str]:
        """The weights of one of its calls, by role."""
        return self.projection_weights if self.projection else call.weights


@dataclass(frozen=True)
class CallPair:
    target: CallGroup
    reference: CallGroup
    head_count: int = 1
    """Above 1, the fused layer's rows alternate between its parts once for each head."""

    @property
    def row_blocks(self) -> tuple[int, int] | None:
        """For `transpose_blocks`, which puts the reference's rows in the target's order."""
        if self.head_count == 1:
            return None
        if len(self.target.calls) > 1:
            return self.head_count, len(self.target.calls)
        return len(self.reference.calls), self.head_count

    @property
    def is_one_to_one(self) -> bool:
        return self.target.is_single_call and self.reference.is_single_call


def normalize_name(path: str) -> str:
    """A layer's attribute name, with every spelling of query, key and value reduced to q, k and v."""
    name = get_attribute_name(path).lower()
    match = _QKV_NAME.match(name)
    return match[1][0] if match else name


def build_call_groups(target: Trace, reference: Trace) -> tuple[list[CallGroup], list[CallGroup]]:
    """Each side's groups in call order, split and fused so that they can pair one to one."""
    targets = _group_leaf_calls(target, set())
    references = _group_leaf_calls(
        reference, {group.call.type_name for group in targets if group.call.is_custom}
    )
    targets, references = (
        _split_attention(targets, references, target),
        _split_attention(references, targets, reference),
    )
    for require_same_input in (True, False):
        targets = _fuse_linear_layers(targets, references, require_same_input)
        references = _fuse_linear_layers(references, targets, require_same_input)
    return targets, references


def _group_leaf_calls(trace: Trace, opaque_types: set[str]) -> list[CallGroup]:
    """A layer that passes its weights to F.conv2d or the like is paired through that function's call,
    unless the other side has a custom layer of its class, which may also pad or reshape inside."""
    callers = {trace.calls[call.parent_index] for call in trace.calls if call.is_function and call.weights}
    opaque_indices = {
        call.index for call in callers if call.type_name in opaque_types and not call.has_children
    }
    delegating_indices = {call.index for call in callers} - opaque_indices
    groups = []
    for call in trace.calls:
        if (
            call.has_children
            or call.index in delegating_indices
            or call.parent_index in opaque_indices
            or (call.kind == IDENTITY and not call.is_root)
        ):
            continue
        is_delegate = call.is_function and call.weights
        name = trace.weights[next(iter(call.weights.values()))].owner if is_delegate else call.path
        groups.append(CallGroup((call,), _compute_signature(call, trace), name))
    return groups


def _squeeze_kernel(shape: Shape) -> Shape:
    """Conv1d has an extra axis in MindSpore, and a 1x1 convolution may replace a dense layer."""
    return (*shape[:2], *(size for size in shape[2:] if size > 1))


def _compute_signature(call: Call, trace: Trace) -> tuple[Any, ...] | None:
    weights = {role: trace.weights[name] for role, name in call.weights.items()}
    if call.is_custom:
        learned = [weight for weight in weights.values() if not weight.is_constant]
        matrices = [weight for weight in learned if sum(size > 1 for size in weight.shape) > 1]
        if len(matrices) > 1:
            return "custom", *sorted(weight.size for weight in learned)
        if matrices:
            return "linear", *_squeeze_kernel(matrices[0].shape)
        return ("norm", max(weight.size for weight in learned)) if learned else None
    family, settings = get_family(call.kind), call.settings
    if family == "norm" and weights:
        return "norm", next(iter(weights.values())).size
    if family == "norm":
        channel_count = settings.get("num_features") or settings.get("num_channels")
        return "norm", (settings.get("normalized_shape") or (channel_count,))[-1]
    if "weight" in weights:
        return family, *_squeeze_kernel(weights["weight"].shape)
    matrix_shapes = sorted(weight.shape for weight in weights.values() if len(weight.shape) > 1)
    return (family, *matrix_shapes) if weights else None


def _count_surplus(groups: list[CallGroup], other_groups: list[CallGroup]) -> Counter[Any]:
    return Counter(group.signature for group in groups) - Counter(group.signature for group in other_groups)


def _split_attention(groups: list[CallGroup], other_groups: list[CallGroup], trace: Trace) -> list[CallGroup]:
    """A layer with the weights of PyTorch's MultiheadAttention pairs as two projections, unless both sides
    use the built-in one."""
    is_other_builtin = any(other.call.kind == "multiheadattention" for other in other_groups)
    split_groups = []
    for group in groups:
        call = group.call
        projections = {
            projection: _find_projection_weights(call, roles, trace)
            for projection, roles in _PROJECTION_ROLES.items()
        }
        is_custom_attention = call.is_custom and all("weight" in item for item in projections.values())
        if not (is_custom_attention or (call.kind == "multiheadattention" and not is_other_builtin)):
            split_groups.append(group)
            continue
        for projection, weights in projections.items():
            if "weight" in weights:
                signature = "linear", *trace.weights[weights["weight"]].shape
                name = f"{group.name}.{projection}_proj"
                split_groups.append(CallGroup(group.calls, signature, name, projection, weights))
    return split_groups


def _find_projection_weights(call: Call, roles: dict[str, str], trace: Trace) -> dict[str, str]:
    """A custom layer's `out_proj` is a layer of its own, which it never calls."""
    names = {role: call.weights.get(path, join_path(call.path, path)) for role, path in roles.items()}
    return {role: name for role, name in names.items() if name in trace.weights}


def _fuse_linear_layers(
    groups: list[CallGroup], other_groups: list[CallGroup], require_same_input: bool
) -> list[CallGroup]:
    """Join adjacent linear layers whose rows add up to a layer that only the other side has, such as qkv."""
    surplus, missing = _count_surplus(groups, other_groups), _count_surplus(other_groups, groups)
    linear_groups = [
        group
        for group in groups
        if group.is_single_call and group.call.kind in ("linear", "conv") and "weight" in group.call.weights
    ]
    replacements: dict[CallGroup, CallGroup | None] = {}
    for start in range(len(linear_groups) if missing else 0):
        for count in range(min(_MAX_FUSED_LAYER_COUNT, len(linear_groups) - start), 1, -1):
            members = linear_groups[start : start + count]
            signatures: list[Any] = [member.signature for member in members]
            fused_signature = ("linear", sum(signature[1] for signature in signatures), *signatures[0][2:])
            if not missing[fused_signature] or len({signature[2:] for signature in signatures}) > 1:
                continue
            # Layers that share their input need not all be surplus, because a block may be missing too.
            max_deficit = count - 1 if require_same_input else 0
            if (Counter(signatures) - surplus).total() > max_deficit or any(
                member in replacements for member in members
            ):
                continue
            input_nodes = {spec.node for member in members for spec in member.call.inputs}
            parent_indices = {member.call.parent_index for member in members}
            if len(input_nodes if require_same_input else parent_indices) != 1:
                continue
            surplus -= Counter(signatures)
            missing[fused_signature] -= 1
            first = members[0]
            if {normalize_name(member.name) for member in members} <= set("qkv"):
                members.sort(key=lambda member: "qkv".index(normalize_name(member.name)))
            replacements |= dict.fromkeys(members)
            replacements[first] = CallGroup(
                tuple(member.call for member in members), fused_signature, first.name
            )
    return [replacement for group in groups if (replacement := replacements.get(group, group))]
