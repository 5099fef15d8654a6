"""Scenarios, and what else the reference reports about its behavior beyond the user's input."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tierkit.models.source_locations import SourceLocation

if TYPE_CHECKING:
    from tierkit.models.inputs import ModelInputs


@dataclass(frozen=True)
class Scenario:
    """One call of a model, and the state in which it is made."""

    description: str
    inputs: ModelInputs
    previous_inputs: ModelInputs | None = None
    """The model is called with these first."""
    weights: dict[str, Any] = field(default_factory=dict)
    """Other values for some of the reference's weights."""
    is_extreme: bool = False
    """Its magnitudes amplify rounding, so only a large error counts."""


@dataclass(frozen=True)
class ModelOutputs:
    """Both mappings are by tree path."""

    arrays: dict[str, Any]
    texts: dict[str, str]


@dataclass(frozen=True)
class RandomSite:
    """A dropout layer, a dropout function or a handwritten equivalent, as it acts in training."""

    path: str
    rate: float
    mask: str
    """What is dropped as a unit: "element", "channel", "sample", or a list of axes."""
    scale: float
    """The mean factor of the values that are kept."""
    source: SourceLocation | None = None
    is_layer: bool = False
    """Whether `path` is the site itself, as opposed to the layer whose code calls a function."""
    standard_error: float = 0.0
    """Of `rate` and `scale`, where they were measured."""
    spread: float = 0.0
    """The standard deviation of the factors that are not zero."""
