"""Lookup of the kinds of layer.

A kind is a class's or function's name in lower case, without underscores or rank: `nn.MaxPool2d` and
`F.max_pool2d` are both "maxpool". A built-in layer that is not registered is still paired and compared;
its record adds settings, and with them a cause and a fix.
"""

import functools
import math
import re

from ms_pt_compare.layers.families import activation, dense, dropout, loss, normalization, resizing, windowed
from ms_pt_compare.layers.kind import LayerKind, Probe
from ms_pt_compare.schema.fixes import LayerSpec, ReplaceLayer
from ms_pt_compare.schema.trace import Call, Settings, Shape
from tierkit.system.serialization import to_tuples

KINDS: dict[str, LayerKind] = {
    name: kind
    for family in (activation, dense, dropout, loss, normalization, resizing, windowed)
    for name, kind in family.KINDS.items()
}
_KIND_ALIASES = {
    "dense": "linear",
    "hsigmoid": "hardsigmoid",
    "hswish": "hardswish",
    "hshrink": "hardshrink",
    **dict.fromkeys(("interpolate", "upsamplingnearest", "upsamplingbilinear"), "upsample"),
    "syncbatchnorm": "batchnorm",
    "softmaxcrossentropywithlogits": "crossentropyloss",
    "maeloss": "l1loss",
}
_ROLE_ALIASES = {
    **dict.fromkeys(("gamma", "embedding_table", "w"), "weight"),
    "beta": "bias",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_CUSTOM_PROBE_SCALES = (0.01, 8)  # the first shows an eps, the second a clamp
_MAX_PROBE_BATCH_ELEMENTS = 1 << 16  # above it a probe has a batch of one
_MAX_PROBE_ELEMENTS = 1 << 20


@functools.cache
def parse_kind(name: str) -> tuple[str, int]:
    """The kind and rank of a framework's class or function. The rank is 0 where the name has none."""
    rank = re.search(r"(\d)d", name)
    kind = re.sub(r"\dd|_|Ext$", "", name).lower()
    kind = "channeldropout" if kind == "dropout" and rank else _KIND_ALIASES.get(kind, kind)
    return kind, int(rank[1]) if rank else 0


@functools.cache
def get_kind(kind: str) -> LayerKind:
    """An unregistered kind is a family of its own, about which nothing is known."""
    return KINDS.get(kind) or LayerKind(kind)


def get_family(kind: str) -> str:
    return get_kind(kind).family


def get_weight_role(attribute: str) -> str:
    return _ROLE_ALIASES.get(attribute, attribute)


def normalize_settings(kind: str, rank: int, arguments: Settings, input_shape: Shape) -> Settings:
    """From PyTorch's arguments, in which a tensor is given as its shape."""
    if kind not in KINDS:
        return {}
    arguments = {name: to_tuples(value) for name, value in {**KINDS[kind].parameters, **arguments}.items()}
    return KINDS[kind].normalize_settings(arguments, rank, input_shape)


def build_layer_spec(call: Call) -> LayerSpec | None:
    return get_kind(call.kind).build_layer_spec(call.settings)


def propose_replacement(target: Call, reference: Call) -> ReplaceLayer | None:
    """The reference's layer in MindSpore, as a change of arguments where that is enough."""
    spec, current = build_layer_spec(reference), build_layer_spec(target)
    if spec is None:
        return None
    is_same_class = current and target.type_name == current.class_name == spec.class_name
    if not current or not is_same_class or spec.preceding_layer or "keep_prob" in target.settings:
        return ReplaceLayer(spec)
    changed = {
        name: value for name, value in spec.arguments.items() if current.arguments.get(name, ...) != value
    }
    if "padding" in changed or "pad_mode" in changed:  # neither is safe to change without the other
        changed = {
            name: spec.arguments[name] for name in ("pad_mode", "padding") if name in spec.arguments
        } | changed
        if spec.arguments.get("pad_mode") == "valid" and "padding" in current.arguments:
            changed["padding"] = 0
    return ReplaceLayer(spec, changed)


def generate_probes(reference: Call) -> list[Probe]:
    """They depend on the reference's call alone, so that their outputs can be recorded."""
    is_float32 = [spec.dtype for spec in reference.inputs] == ["float32"]
    if not is_float32 or reference.has_children or reference.is_identity:
        return []
    shape = reference.inputs[0].shape
    if not reference.is_custom:
        return get_kind(reference.kind).generate_probes(reference.settings, shape)
    shape = shape if math.prod(shape) <= _MAX_PROBE_BATCH_ELEMENTS else (1, *shape[1:])
    return [Probe(shape, scale) for scale in _CUSTOM_PROBE_SCALES if math.prod(shape) <= _MAX_PROBE_ELEMENTS]
