"""Every step's loss, the final weights and each validation's metrics, against NumPy."""

import pytest

from st_fit.recording import record_fit
from st_fit.suite.problem import (
    ADAM,
    MOMENTUM,
    NESTEROV,
    SGD,
    TRAIN,
    VALID,
    assert_close,
    create_model,
    get_values,
    run_checked_fit,
)
from st_fit.suite.reference import Rule, make_batches
from st_fit.trace import Plan
from tierkit.marks import build_marks, runs_on
from tierkit.mindspore_setup import use_execution_mode

LEVEL0, LEVEL1 = build_marks(level=0), build_marks(level=1)


@pytest.mark.usefixtures("ms_mode")
@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(MOMENTUM, id="momentum", marks=LEVEL0),
        pytest.param(SGD, id="sgd", marks=LEVEL0),
        pytest.param(ADAM, id="adam", marks=LEVEL0),
        pytest.param(NESTEROV, id="nesterov", marks=build_marks("gpu", "ascend", level=1)),
        pytest.param(Rule("SGD", 0.02, {"momentum": 0.8, "weight_decay": 0.1}), id="sgd-decay", marks=LEVEL1),
        pytest.param(
            Rule("Adam", [0.05 * 0.8**step for step in range(12)]), id="adam-schedule", marks=LEVEL1
        ),
    ],
)
def test_equals_numpy(rule: Rule) -> None:
    trace = run_checked_fit(Plan(3), rule)
    assert trace.epoch_metrics[3]["mse"] < trace.epoch_metrics[1]["mse"]


@runs_on(level=0)
@pytest.mark.usefixtures("ms_mode")
def test_last_short_batch() -> None:
    trace = run_checked_fit(
        Plan(2), train=make_batches([8, 8, 3], seed=3), valid=make_batches([8, 1], seed=4)
    )
    assert len(trace.steps) == 6


@runs_on(level=0)
def test_graph_equals_pynative() -> None:
    with use_execution_mode("graph"):
        graph = record_fit(create_model(), TRAIN, VALID, Plan(2))
    with use_execution_mode("pynative"):
        pynative = record_fit(create_model(), TRAIN, VALID, Plan(2))
    assert (graph.graph_mode, pynative.graph_mode) == (True, False)
    assert len(graph.steps) == 2 * len(TRAIN)
    assert graph.events == pynative.events
    assert_close(get_values(graph), get_values(pynative), "PyNative mode", graph.start)


@runs_on(level=1)
@pytest.mark.usefixtures("ms_mode")
def test_without_validation_data() -> None:
    assert not run_checked_fit(Plan(2), valid=[]).validations
