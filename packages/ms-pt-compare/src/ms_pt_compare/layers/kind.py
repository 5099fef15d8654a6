"""The record that holds what is known about one kind of layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.schema.fixes import LayerSpec
from ms_pt_compare.schema.trace import Settings, Shape
from tierkit.models.noise import generate_noise
from tierkit.models.weights import WeightRole

AFFINE_PARAMETERS = {"weight": None, "bias": None}
HAS_BIAS = {"bias": "has_bias"}
_FLOAT_ARGUMENTS = ("p", "dropout", "eps", "negative_slope")  # MindSpore rejects an int for these


@dataclass(frozen=True)
class Probe:
    """A small input on which two layers run alone, to show what the model's input hides."""

    shape: Shape
    scale: float = 1.0

    def generate_input(self) -> Array:
        return generate_noise(self.shape, scale=self.scale)

    def __str__(self) -> str:
        return f"an input of shape {self.shape}" + (f" and scale {self.scale:g}" if self.scale != 1 else "")


@dataclass(frozen=True)
class TrainingProbe:
    """One call in training mode, which measures a setting that eval mode hides."""

    input: Array
    weight_role: str | None
    """The weight that is measured after the call, or None for the fraction of zeros in the output."""
    compute_expected: Callable[[Any], Array]
    """From that weight's value before the call."""
    tolerance: float


@dataclass(frozen=True)
class LayerKind:
    """A family overrides the methods where its layers need more than a renaming of parameters."""

    family: str
    """Layers of one family may be paired although their kinds differ."""
    ms_class: str = ""
    """Its name in `mindspore.nn`, with {} for the rank. Empty if MindSpore has no such layer."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """PyTorch's parameters after the input, in the order of its function, with their defaults."""
    ms_names: dict[str, str] = field(default_factory=dict)
    """MindSpore's names for them, where they differ."""
    weight_role: WeightRole = WeightRole.MATRIX
    known_difference: str | None = None
    """How MindSpore's layer differs although its settings are equal."""
    replacement: Callable[[Settings], LayerSpec] | None = None
    """What to use instead, where MindSpore's layer cannot be made to match."""

    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        """From PyTorch's arguments, in which a tensor is given as its shape."""
        return {**{name: arguments[name] for name in self.parameters}, "rank": rank}

    def build_layer_spec(self, settings: Settings) -> LayerSpec | None:
        """The MindSpore layer with these settings, or None if there is none."""
        if self.replacement:
            return self.replacement(settings)
        arguments = self.translate_settings(dict(settings)) if self.ms_class else None
        if arguments is None:
            return None
        ms_arguments = {
            self.ms_names.get(name, name): float(value) if name in _FLOAT_ARGUMENTS else value
            for name, value in arguments.items()
            if name != "rank"
        }
        return LayerSpec(self.ms_class.format(settings.get("rank", 0)), ms_arguments)

    def translate_settings(self, settings: Settings) -> Settings | None:
        """Settings with the meaning that MindSpore gives them, or None if it cannot express them."""
        return settings

    def generate_probes(self, settings: Settings, input_shape: Shape) -> list[Probe]:
        """Recordings store probes' outputs by index, so changing this list needs a new schema."""
        return []

    def generate_training_probe(self, settings: Settings) -> TrainingProbe | None:
        return None

    def describe_known_difference(self, settings: Settings) -> str | None:
        return self.known_difference


def broadcast_setting(value: Any, count: int) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return values * count if len(values) == 1 else values


def collapse_setting(values: tuple[int, ...]) -> Any:
    return values[0] if len(set(values)) == 1 else values
