"""When validation runs, and what it leaves alone."""

from typing import Any

import numpy as np
import pytest

from st_fit import check_fit
from st_fit.recording import create_dataset, record_fit
from st_fit.state import ms, read_state
from st_fit.suite.problem import (
    TRAIN,
    VALID,
    assert_close,
    assert_kept,
    create_model,
    run_checked_fit,
    wrap_in_model,
)
from st_fit.suite.reference import FEATURES
from st_fit.trace import Plan, list_changed_names
from tierkit.marks import build_marks, runs_on

pytestmark = pytest.mark.usefixtures("ms_mode")
LEVEL0, LEVEL1 = build_marks(level=0), build_marks(level=1)
_NORM_MOMENTUM = 0.9


@pytest.mark.parametrize(
    ("frequency", "epochs"),
    [
        pytest.param(2, [2, 4], id="integer", marks=LEVEL0),
        pytest.param([1, 4], [1, 4], id="list", marks=LEVEL0),
        pytest.param([9, 5, 2, 2], [2, 5], id="untidy-list", marks=LEVEL1),
        pytest.param(6, [], id="never", marks=LEVEL1),
    ],
)
def test_valid_frequency(frequency: int | list[int], epochs: list[int]) -> None:
    assert list(run_checked_fit(Plan(5, valid_frequency=frequency)).epoch_metrics) == epochs


@runs_on(level=0)
@pytest.mark.parametrize("frequency", ["2", 2.0, (1, 2), None], ids=lambda value: type(value).__name__)
def test_valid_frequency_of_a_wrong_type(frequency: Any) -> None:
    model = create_model()
    before = read_state(model)
    with pytest.raises(TypeError, match="valid_frequency"):
        model.fit(2, create_dataset(TRAIN), create_dataset(VALID), valid_frequency=frequency)
    assert not list_changed_names(before, read_state(model))


@runs_on(level=1)
def test_validation_needs_metrics() -> None:
    network = ms.nn.Dense(FEATURES, 1)
    model = ms.train.Model(network, ms.nn.MSELoss(), ms.nn.SGD(network.trainable_params()))
    with pytest.raises(ValueError, match="metrics"):
        model.fit(1, create_dataset(TRAIN), create_dataset(VALID))


def _build_norm_model() -> Any:
    norm = ms.nn.BatchNorm1d(FEATURES, momentum=_NORM_MOMENTUM)
    return wrap_in_model(ms.nn.SequentialCell(norm, ms.nn.Dense(FEATURES, 1, "ones", "zeros")))


@runs_on(level=0)
def test_evaluation_changes_no_weight_or_running_statistic() -> None:
    trace = record_fit(_build_norm_model(), TRAIN, VALID, Plan(2))
    assert_kept(trace)
    # The norm comes first, so its running mean follows from the training data alone.
    mean = np.zeros(FEATURES)
    for x, _ in trace.list_expected_batches():
        mean = _NORM_MOMENTUM * mean + (1 - _NORM_MOMENTUM) * x.mean(0)
    assert_close({"0.moving_mean": trace.end["0.moving_mean"]}, {"0.moving_mean": mean}, "NumPy")


@runs_on(level=1)
def test_every_general_promise_with_running_statistics() -> None:
    assert not check_fit(
        _build_norm_model(), create_dataset(TRAIN), create_dataset(VALID), epochs=3
    ).unchecked
