"""Differences between two layers' settings, and their descriptions."""

import math
from dataclasses import dataclass
from typing import Any

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.schema.fixes import format_literal
from ms_pt_compare.schema.trace import Call

_TRAINING_SETTINGS = ("momentum", "p", "dropout", "padding_idx")
_LABELS = {"dim": "the axis", "negative_slope": "the negative slope (alpha)"}
_GELU_FORMS = {"tanh": "the tanh approximation", "none": "the exact form"}
_STATISTICS = {
    "batch": "each batch's statistics",
    "running": "running statistics",
    "frozen": "fixed statistics",
}


@dataclass(frozen=True)
class SettingDifference:
    name: str
    description: str
    is_training_only: bool = False

    @property
    def is_always_fault(self) -> bool:
        """Even if no output shows it. A padding or an axis may be compensated outside the layer."""
        return self.is_training_only or self.name in ("eps", "affine")


def compare_settings(target: Call, reference: Call) -> list[SettingDifference]:
    """For custom layers the differences are only hints."""
    if target.kind != reference.kind:
        if target.is_custom or reference.is_custom:
            return []
        are_dropouts = get_family(target.kind) == get_family(reference.kind) == "dropout"
        description = f"it is {target.type_name} here and {reference.type_name} in PyTorch"
        return [SettingDifference("kind", description, is_training_only=are_dropouts)]
    return [
        _build_difference(target, name, actual, reference.settings[name])
        for name, actual in target.settings.items()
        if name in reference.settings
        and name != "rank"
        and not are_settings_equal(actual, reference.settings[name])
    ]


def are_settings_equal(actual: Any, expected: Any) -> bool:
    if isinstance(actual, int | float) and isinstance(expected, int | float):
        return math.isclose(actual, expected, rel_tol=tolerances.SETTING)
    return bool(actual == expected)


def join_descriptions(differences: list[SettingDifference]) -> str:
    return "; ".join(difference.description for difference in differences)


def _build_difference(target: Call, name: str, actual: Any, expected: Any) -> SettingDifference:
    if target.is_custom:
        return SettingDifference(name, _describe_values(f"self.{name}", actual, expected))
    is_training_only = (
        name in _TRAINING_SETTINGS
        or (name == "statistics" and "batch" not in (actual, expected))
        or (name == "affine" and not actual)
    )
    return SettingDifference(name, _describe_setting(target, name, actual, expected), is_training_only)


def _describe_values(label: str, actual: Any, expected: Any) -> str:
    actual, expected = (format_literal(value, collapse_tuple=True) for value in (actual, expected))
    return f"{label} is {actual} here and {expected} in PyTorch"


def _describe_setting(target: Call, name: str, actual: Any, expected: Any) -> str:
    match name:
        case "momentum" if expected is not None:
            return (
                f"momentum gives each batch a weight of {format_literal(actual)} in the running statistics "
                f"here, and {format_literal(expected)} in PyTorch (nn.BatchNorm's "
                "momentum is 1 minus PyTorch's)"
            )
        case "p":
            hint = (
                " (nn.Dropout's first argument is keep_prob, not p)" if "keep_prob" in target.settings else ""
            )
            return f"it drops {actual * 100:g}% here and {expected * 100:g}% in PyTorch{hint}"
        case "padding" if actual == "same":
            padding = format_literal(expected, collapse_tuple=True)
            return f"pad_mode=\"same\" is not PyTorch's padding of {padding}: it pads by the input's size"
        case "approximate":
            return f"GELU is {_GELU_FORMS.get(actual)} here and {_GELU_FORMS.get(expected)} in PyTorch"
        case "bias" if actual:
            return "it has a bias here and none in PyTorch"
        case "bias":
            return "it has no bias here, and PyTorch's has one"
        case "statistics":
            return (
                f"it uses {_STATISTICS[actual]} here and {_STATISTICS[expected]} "
                "in PyTorch (use_batch_statistics)"
            )
        case "affine" if actual:
            return "it has a trainable scale and shift here, and none in PyTorch"
        case "affine":
            return "its scale and shift are frozen here and trainable in PyTorch"
        case "appended_zeros":
            return "output_padding appends zeros here, where PyTorch computes those rows and columns"
        case "normalized_shape":
            return (
                f"it normalizes over the last axes {actual} here and {expected} in PyTorch (begin_norm_axis)"
            )
    return _describe_values(_LABELS.get(name, name), actual, expected)
