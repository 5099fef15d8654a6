"""ExamplesPerSecondCallback in Keras's `fit`, on a clock that the model itself moves."""

from typing import Any

import pytest

from tf_hooks import ExamplesPerSecondCallback
from tf_hooks.suite.workloads import (
    AVERAGE,
    CURRENT,
    build_keras_model,
    create_arrays,
    create_batches,
    create_clock_advancer,
    get_totals,
)
from tf_hooks.testing import ManualClock, MockBenchmarkLogger
from tierkit.marks import build_marks

pytestmark = build_marks("cpu", "gpu", level=0)


@pytest.fixture
def new_callback(clock: ManualClock, logger: MockBenchmarkLogger) -> Any:
    return lambda **options: ExamplesPerSecondCallback(8, metric_logger=logger, clock=clock, **options)


def test_uneven_steps_across_epochs(
    clock: ManualClock, logger: MockBenchmarkLogger, new_callback: Any
) -> None:
    durations = iter([100, 100, 100, 1, 1, 4, 4, 2, 4])
    model = build_keras_model(lambda _, is_training: clock.advance(next(durations) if is_training else 1000))
    callback = new_callback(every_n_steps=2, warm_steps=2)
    model.fit(
        *create_arrays(24), 8, epochs=3, validation_data=create_arrays(8), callbacks=[callback], verbose=0
    )
    assert logger.series(CURRENT) == {5: 8, 7: 2, 9: 16 / 6}
    assert logger.series(AVERAGE) == {5: 8, 7: 3.2, 9: 3}
    assert logger.series("median_step_time") == {9: 3000}


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_short_batches_and_executions(
    clock: ManualClock, logger: MockBenchmarkLogger, new_callback: Any, steps_per_execution: int
) -> None:
    model = build_keras_model(create_clock_advancer(clock), steps_per_execution=steps_per_execution)
    known = create_batches(43, 8)  # five full batches, and one of 3
    unknown = known.filter(lambda *_: True)
    steps, examples = 12 - steps_per_execution, 86 - 8 * steps_per_execution
    for data in (known, unknown):
        callback = new_callback(every_n_steps=5)
        model.fit(
            data,
            epochs=2,
            validation_data=create_batches(8, 8),
            callbacks=[callback],
            shuffle=False,
            verbose=0,
        )
        assert get_totals(callback) == (steps, examples, examples / 1024)
    assert {*logger.series(CURRENT).values(), *logger.series(AVERAGE).values()} == {1024}


def test_a_resumed_run_and_the_pause_before_it(
    clock: ManualClock, logger: MockBenchmarkLogger, new_callback: Any
) -> None:
    model = build_keras_model(create_clock_advancer(clock))
    model.fit(*create_arrays(32), 8, epochs=2, verbose=0)
    callback = new_callback(every_n_steps=2, warm_steps=1)
    for epoch in (2, 3):
        model.fit(
            *create_arrays(32), 8, initial_epoch=epoch, epochs=epoch + 1, callbacks=[callback], verbose=0
        )
        clock.advance(1000)
    assert logger.series(AVERAGE) == {12: 1024, 16: 1024}
    assert get_totals(callback) == (4, 32, 32 / 1024)
