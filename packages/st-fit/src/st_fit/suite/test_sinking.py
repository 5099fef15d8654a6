"""Sinking, on data that moves the weights. Where MindSpore ignores it, these tests end as stated skips."""

import pytest

from st_fit.recording import create_dataset
from st_fit.suite.problem import TRAIN, create_model, run_checked_fit, skip_without_sinking
from st_fit.trace import Plan
from tierkit.marks import build_marks, runs_on

pytestmark = pytest.mark.usefixtures("ms_mode")
LEVEL0, LEVEL1 = build_marks(level=0), build_marks(level=1)


@pytest.mark.parametrize(
    ("sink_size", "steps"),
    [
        pytest.param(-1, 12, id="whole", marks=LEVEL1),
        pytest.param(2, 6, id="half", marks=LEVEL0),
        pytest.param(3, 9, id="uneven", marks=LEVEL1),
        pytest.param(6, 18, id="longer", marks=LEVEL1),
    ],
)
def test_sink_size(sink_size: int, steps: int) -> None:
    trace = run_checked_fit(Plan(3, dataset_sink_mode=True, sink_size=sink_size))
    skip_without_sinking(trace)
    assert len(trace.steps) * trace.steps_per_callback == steps


@runs_on(level=1)
@pytest.mark.parametrize("training_too", [False, True], ids=["alone", "with-training"])
def test_validation_with_sinking(training_too: bool) -> None:
    trace = run_checked_fit(Plan(2, dataset_sink_mode=training_too, valid_dataset_sink_mode=True))
    skip_without_sinking(trace)
    assert [validation.uses_sinking for validation in trace.validations] == [True, True]


@runs_on(level=0)
def test_sink_size_does_nothing_without_sinking() -> None:
    assert len(run_checked_fit(Plan(2, sink_size=2)).steps) == 2 * len(TRAIN)


@runs_on(level=1)
@pytest.mark.parametrize(("sink_size", "error"), [(0, ValueError), (-2, ValueError), (1.5, TypeError)])
def test_wrong_sink_size(sink_size: float, error: type[Exception]) -> None:
    with pytest.raises(error, match=r"sink_size|must be .?int"):
        create_model().fit(1, create_dataset(TRAIN), dataset_sink_mode=True, sink_size=sink_size)
