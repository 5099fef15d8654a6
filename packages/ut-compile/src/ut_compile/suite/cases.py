"""The record that the suite's tables are made of, and the checks that they share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
import pytest

from tierkit.device_precision import measure_device_precision
from tierkit.marks import build_marks
from tierkit.models.inputs import InputSpec, generate_inputs
from ut_compile import Report, assert_compiles

VOCABULARY = 11


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Any]
    inputs: Sequence[tuple[int, ...] | InputSpec]
    """A bare shape stands for float32."""
    level: int = 1
    tiers: tuple[str, ...] = ()
    """Where it runs; all if empty."""
    has_gradients: bool = True
    updates_state: bool = False

    def generate_arrays(self) -> list[Any]:
        specs = [spec if isinstance(spec, InputSpec) else InputSpec(spec) for spec in self.inputs]
        return generate_inputs(specs, int_limit=VOCABULARY)


def parametrize_cases(cases: Iterable[Any]) -> pytest.MarkDecorator:
    """Run a test once for each case, marked with its tiers and level."""
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(case, id=case.name, marks=build_marks(*case.tiers, level=case.level))
            for case in cases
        ],
    )


def assert_modes_agree(case: Case, *, other_batch: bool = False) -> Report:
    """Both phases compile and agree with PyNative mode, in all the parts that the case should have."""
    ms.set_seed(0)
    report = assert_compiles(case.build(), *case.generate_arrays(), other_batch=other_batch)
    for name, phase in report.phases.items():
        assert phase.outputs == "agree"
        assert phase.gradients == ("agree" if case.has_gradients else "none")
        assert phase.state == ("agree" if case.updates_state and name == "train" else "none")
    return report


def assert_close(actual: Any, expected: Any) -> None:
    """Compare with NumPy, as closely as the device computes."""
    assert actual.shape == expected.shape
    tolerance = max(1e-5, measure_device_precision().max_tolerance) * np.abs(expected).max()
    assert tolerance > 0, "the reference is all zeros, so it shows nothing"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
