"""Comparing the numbers of two runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from st_fit.trace import Array, State, Trace
from tierkit.models.arrays import measure_difference
from tierkit.models.pytree import find_leaves

Outcome = dict[str, Array]
"""A run's numbers in the order that it made them, each under a name fit for a message."""

# Differences of a few units in the last place are rounding, however little a parameter has moved.
_ROUNDING_UNITS = 4


class Difference(NamedTuple):
    size: float
    text: str


def build_training_outcome(losses: Array, state: State, steps_per_loss: int = 1) -> Outcome:
    return {
        **{f"the loss of step {n * steps_per_loss}": loss for n, loss in enumerate(losses, 1)},
        **state,
    }


def get_outcome(trace: Trace) -> Outcome:
    return build_training_outcome(trace.losses, trace.end, trace.steps_per_callback)


def build_metrics_outcome(by_epoch: Mapping[int, Mapping[str, Any]]) -> Outcome:
    return {
        f"{name}{path} after epoch {epoch}": np.asarray(value)
        for epoch, metrics in by_epoch.items()
        for name in sorted(metrics)
        for path, value in find_leaves(metrics[name])
    }


def find_differences(
    actual: Outcome, expected: Outcome, tolerance: float, start: State | None = None
) -> list[Difference]:
    """Where `actual` is off by more than `tolerance`, earliest first.

    A parameter in `start` is measured against how far it should have moved. Against its size, a lost
    update at a small learning rate would pass.
    """
    found = [
        _measure_difference(name, actual.get(name), value, (start or {}).get(name))
        for name, value in expected.items()
    ]
    found += [Difference(math.inf, f"{name} should not exist") for name in actual if name not in expected]
    return [difference for difference in found if difference and difference.size > tolerance]


def describe_differences(found: Sequence[Difference]) -> str:
    return found[0].text + (f"; {len(found) - 1} more values differ" if len(found) > 1 else "")


def _measure_difference(
    name: str, actual: Array | None, expected: Array, start: Array | None
) -> Difference | None:
    if actual is None:
        return Difference(math.inf, f"{name} is missing")
    if np.array_equal(actual, expected):
        return None
    if actual.shape != expected.shape or not {actual.dtype.kind, expected.dtype.kind} <= set("biuf"):
        return Difference(math.inf, f"{name} is {actual}, not {expected}")
    difference = measure_difference(actual, expected)
    rounding = (
        _ROUNDING_UNITS * np.finfo(actual.dtype).eps * difference.scale if actual.dtype.kind == "f" else 0
    )
    if difference.max_abs <= rounding:
        return None
    scale = difference.scale if start is None else measure_difference(start, expected).max_abs
    size = difference.max_abs / scale if 0 < scale < math.inf else math.inf
    if expected.size == 1:
        return Difference(size, f"{name} is {actual.item():.7g}, not {expected.item():.7g}")
    measure = "its largest value is" if start is None else "it should have moved by"
    return Difference(size, f"{name} is off by up to {difference.max_abs:.3g}, where {measure} {scale:.3g}")
