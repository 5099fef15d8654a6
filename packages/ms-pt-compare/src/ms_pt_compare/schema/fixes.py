"""Fixes as data. `str(fix)` is the text that a report shows; no logic reads that text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tierkit.models.source_locations import SourceLocation

# MindSpore's defaults for arguments that a layer is clearer without.
_OMITTED_DEFAULTS = {
    **{"dilation": 1, "group": 1, "ceil_mode": False, "affine": True, "output_padding": 0},
    **dict.fromkeys(("use_batch_statistics", "size", "scale_factor", "padding_idx")),
}
_SCIENTIFIC_NOTATION_LIMIT = 0.01


def format_literal(value: Any, *, collapse_tuple: bool = False) -> str:
    """A value as people write it: 1e-5, "pad", and with `collapse_tuple` 3 for (3, 3)."""
    if isinstance(value, tuple):
        if collapse_tuple and len(set(value)) == 1:
            return format_literal(value[0], collapse_tuple=True)
        return f"({', '.join(map(format_literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, float):
        rounded = float(f"{value:.7g}")
        if 0 < abs(rounded) < _SCIENTIFIC_NOTATION_LIMIT:
            mantissa, exponent = f"{rounded:e}".split("e")
            return f"{float(mantissa):.7g}e{int(exponent)}"
        return repr(rounded)
    return f'"{value}"' if isinstance(value, str) else repr(value)


def format_arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={format_literal(value)}" for name, value in arguments.items())


@dataclass(frozen=True)
class LayerSpec:
    """A MindSpore layer. The code that is shown is the code that is built and verified."""

    class_name: str
    """A class of `mindspore.nn`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    preceding_layer: LayerSpec | None = None
    expression: str | None = None
    """Code in terms of `x` and `ops`, where no class computes the function."""

    def __str__(self) -> str:
        if self.expression:
            return self.expression
        shown = {
            name: value for name, value in self.arguments.items() if _OMITTED_DEFAULTS.get(name, ...) != value
        }
        code = f"nn.{self.class_name}({format_arguments(shown)})"
        return f"nn.SequentialCell({self.preceding_layer}, {code})" if self.preceding_layer else code


@dataclass(frozen=True)
class SetArguments:
    arguments: dict[str, Any]

    def __str__(self) -> str:
        return format_arguments(self.arguments)


@dataclass(frozen=True)
class SetAttributes:
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return "; ".join(f"self.{name} = {format_literal(value)}" for name, value in self.attributes.items())


@dataclass(frozen=True)
class ReplaceLayer:
    spec: LayerSpec
    changed_arguments: dict[str, Any] = field(default_factory=dict)
    """If not empty, setting these arguments turns the present layer into `spec`."""
    removed_layer: str | None = None
    """A padding layer before it, which `spec` makes unnecessary."""

    def __str__(self) -> str:
        text = format_arguments(self.changed_arguments) or str(self.spec)
        return f"remove {self.removed_layer}, and use {text}" if self.removed_layer else text


@dataclass(frozen=True)
class InsertLayer:
    spec: LayerSpec
    existing_path: str | None = None
    """An equivalent layer that the target defines and never calls."""

    def __str__(self) -> str:
        return f"call {self.existing_path or self.spec} there"


@dataclass(frozen=True)
class RemoveLayer:
    spec = LayerSpec("Identity")

    def __str__(self) -> str:
        return "remove it"


@dataclass(frozen=True)
class RemoveStopGradient:
    source: SourceLocation | None

    def __str__(self) -> str:
        return "remove the stop_gradient"


@dataclass(frozen=True)
class WrapInParameter:
    is_trainable: bool

    def format_code(self, value: str) -> str:
        return f"ms.Parameter({value}{'' if self.is_trainable else ', requires_grad=False'})"

    def __str__(self) -> str:
        return self.format_code("...")


@dataclass(frozen=True)
class Instruction:
    """A change that the user has to make by hand."""

    text: str

    def __str__(self) -> str:
        return self.text


Fix = (
    SetArguments
    | SetAttributes
    | ReplaceLayer
    | InsertLayer
    | RemoveLayer
    | RemoveStopGradient
    | WrapInParameter
    | Instruction
)
