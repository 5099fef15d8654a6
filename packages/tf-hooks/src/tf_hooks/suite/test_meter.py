"""ExamplesPerSecondMeter around a `tf.function`, on a clock that the function itself moves."""

from typing import Any

import pytest
import tensorflow as tf

from tf_hooks import ExamplesPerSecondMeter
from tf_hooks.suite.workloads import AVERAGE, CURRENT, get_totals
from tf_hooks.testing import ManualClock, MockBenchmarkLogger
from tierkit.marks import build_marks

pytestmark = build_marks("cpu", "gpu", level=0)


@pytest.fixture
def train(clock: ManualClock) -> Any:
    def advance_clock(seconds: float) -> None:
        clock.advance(float(seconds))

    @tf.function
    def step(seconds: Any) -> None:
        tf.numpy_function(advance_clock, [seconds], [])

    return lambda seconds: step(tf.constant(seconds, tf.float64))


def test_uneven_steps_short_batches_and_pauses(
    train: Any, clock: ManualClock, logger: MockBenchmarkLogger
) -> None:
    meter = ExamplesPerSecondMeter(8, 2, warm_steps=1, metric_logger=logger, initial_step=100, clock=clock)
    with meter:
        for seconds in (100, 100, 1, 1, 4):
            train(seconds)
            meter.step()
        with meter.paused():
            train(1000)
        train(2)
        meter.step(examples=4)
        train(2)
        meter.step(steps=4)
    assert logger.series(CURRENT) == {104: 8, 106: 2, 110: 16}
    assert logger.series(AVERAGE) == {104: 8, 106: 3.5, 110: 6}
    assert get_totals(meter) == (8, 60, 10)


def test_time_is_read_after_queued_work(train: Any, clock: ManualClock, logger: MockBenchmarkLogger) -> None:
    tf.config.experimental.set_synchronous_execution(False)
    try:
        with ExamplesPerSecondMeter(8, 1, metric_logger=logger, clock=clock) as meter:
            for seconds in (100, *[1, 2] * 10):
                train(seconds)
                meter.step()
    finally:
        tf.config.experimental.set_synchronous_execution(True)
    assert list(logger.series(CURRENT).values()) == [8, 4] * 10
