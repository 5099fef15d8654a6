"""The order and number of callbacks, and stopping early."""

from collections import Counter
from dataclasses import replace
from typing import Any

import pytest

from st_fit.recording import record_fit
from st_fit.state import ms
from st_fit.suite import reference
from st_fit.suite.problem import (
    SGD,
    TRAIN,
    VALID,
    assert_close,
    assert_equals_numpy,
    assert_kept,
    create_model,
    run_checked_fit,
)
from st_fit.trace import Plan, Trace
from tierkit.marks import runs_on

pytestmark = pytest.mark.usefixtures("ms_mode")

# The better the model fits the training data, the worse it does here.
OPPOSITE = [(x, -y) for x, y in VALID]


@runs_on(level=0)
def test_order_and_counts() -> None:
    calls = []
    callbacks = [
        ms.train.LambdaCallback(on_train_step_end=lambda _, name=name: calls.append(name)) for name in "ab"
    ]
    trace = run_checked_fit(Plan(3, valid_frequency=[1, 3]), callbacks=callbacks)
    counts = {"train": 1, "train_epoch": 3, "train_step": 12, "eval": 2, "eval_epoch": 2, "eval_step": 4}
    assert Counter(event.hook for event in trace.events) == {
        f"on_{name}_{edge}": count for name, count in counts.items() for edge in ("begin", "end")
    }
    assert calls == ["a", "b"] * 12


@runs_on(level=0)
def test_stop_at_the_end_of_an_epoch() -> None:
    assert len(run_checked_fit(Plan(5, stop_after=2)).steps) == 2 * len(TRAIN)


@runs_on(level=1)
def test_stop_within_an_epoch() -> None:
    def stop_at_step_6(context: Any) -> None:
        if context.original_args().cur_step_num == 6:
            context.request_stop()

    callback = ms.train.LambdaCallback(on_train_step_end=stop_at_step_6)
    trace = record_fit(create_model(SGD), TRAIN, [], Plan(5), [callback])
    last = [event.hook for event in trace.events[-3:]]
    assert (len(trace.steps), last) == (6, ["on_train_step_end", "on_train_epoch_end", "on_train_end"])
    _assert_weights_after(6, trace)


@runs_on(level=0)
def test_early_stopping() -> None:
    stopper = ms.train.EarlyStopping("mse", patience=2, mode="min")
    trace = record_fit(create_model(SGD), TRAIN, OPPOSITE, Plan(8), [stopper])
    # Epoch 1 is the best, and two more use up the patience.
    assert stopper.stopped_epoch == 3
    stopped = replace(trace, plan=Plan(8, stop_after=3))
    assert_kept(stopped)
    assert_equals_numpy(stopped, SGD)


@runs_on(level=1)
def test_early_stopping_lets_an_improving_run_finish() -> None:
    stopper = ms.train.EarlyStopping("mse", patience=1, mode="min")
    run_checked_fit(Plan(4), SGD, callbacks=[stopper])
    assert stopper.stopped_epoch == 0


@runs_on(level=1)
def test_early_stopping_restores_the_best_weights() -> None:
    stopper = ms.train.EarlyStopping("mse", patience=2, mode="min", restore_best_weights=True)
    _assert_weights_after(len(TRAIN), record_fit(create_model(SGD), TRAIN, OPPOSITE, Plan(8), [stopper]))


def _assert_weights_after(steps: int, trace: Trace) -> None:
    expected = reference.train(SGD, trace.list_expected_batches()[:steps])[1][-1]
    assert_close({name: trace.end[name] for name in expected}, expected, "NumPy", trace.start)
