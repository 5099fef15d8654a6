"""What a check is asked to do."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tierkit.errors import InputError

PHASES = ("train", "eval")
DEFAULT_TIMEOUT = 900.0
VariableAxis = tuple[str | int | None, int]
"""An input's name or position (None for every input), and an axis."""


@dataclass(frozen=True)
class Options:
    phases: tuple[str, ...] = PHASES
    gradients: bool = True
    other_batch: bool = True
    keep_weights: bool = False
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    variable_axes: tuple[VariableAxis, ...] = ()
    graph_mode: bool = False

    def __post_init__(self) -> None:
        if not self.phases or not set(self.phases) <= set(PHASES):
            raise InputError(f"the phases must be one or both of {' and '.join(PHASES)}, not {self.phases}")
        if not 0 < self.timeout < math.inf:
            raise InputError(f"the timeout must be a number of seconds above zero, not {self.timeout}")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise InputError(f"the seed must be an integer of at least 0, not {self.seed!r}")


def parse_variable_axes(values: int | str | Iterable[int | str]) -> tuple[VariableAxis, ...]:
    """Each is AXIS or INPUT:AXIS, where INPUT is a parameter's name or a position."""
    text = str(values) if isinstance(values, int | str) else " ".join(map(str, values))
    axes = []
    for word in text.replace(",", " ").split():
        if not (match := re.fullmatch(r"(?:(\w+):)?(-?\d+)", word)):
            raise InputError(
                f"cannot read the variable axis {word!r}: give AXIS or INPUT:AXIS, as in input_ids:1"
            )
        axes.append((int(match[1]) if (match[1] or "").isdigit() else match[1], int(match[2])))
    return tuple(axes)
