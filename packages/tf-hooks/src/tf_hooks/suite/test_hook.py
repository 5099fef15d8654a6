"""ExamplesPerSecondHook in real sessions, on a clock that the graph itself moves."""

from pathlib import Path
from typing import Any

import pytest
import tensorflow as tf

from tf_hooks import ExamplesPerSecondHook
from tf_hooks.suite.workloads import AVERAGE, CURRENT, SessionWork, create_monitored_session, get_totals, v1
from tf_hooks.testing import ManualClock, MockBenchmarkLogger
from tierkit.marks import build_marks

pytestmark = build_marks("cpu", "gpu", level=0)
TICK = 1 / 256  # short enough that the hook leaves the global step unread between runs


@pytest.fixture
def work(graph: tf.Graph, clock: ManualClock) -> SessionWork:
    return SessionWork(clock)


@pytest.fixture
def new_hook(clock: ManualClock, logger: MockBenchmarkLogger) -> Any:
    return lambda **options: ExamplesPerSecondHook(256, metric_logger=logger, clock=clock, **options)


@pytest.mark.parametrize(("steps", "seconds"), [(10, 20), (None, None)], ids=["both", "neither"])
def test_exactly_one_interval_is_needed(new_hook: Any, steps: int | None, seconds: int | None) -> None:
    with pytest.raises(ValueError, match="exactly one"):
        new_hook(every_n_steps=steps, every_n_secs=seconds)


@pytest.mark.parametrize("warm_steps", [0, 10])
@pytest.mark.parametrize("every", [1, 5])
def test_every_n_steps(
    work: SessionWork, new_hook: Any, logger: MockBenchmarkLogger, every: int, warm_steps: int
) -> None:
    with create_monitored_session(new_hook(every_n_steps=every, warm_steps=warm_steps)) as session:
        work.train(session, *[100] * (warm_steps + 1), *[1] * (every - 1))
        assert not logger.logged_metric
        work.train(session, 1, *[4] * every)
        first = warm_steps + 1 + every
        assert [(m["name"], m["global_step"], m["value"], m["unit"]) for m in logger.logged_metric] == [
            (AVERAGE, first, 256, None),
            (CURRENT, first, 256, None),
            (AVERAGE, first + every, 102.4, None),  # the mean of the two rates would be 160
            (CURRENT, first + every, 64, None),
        ]


@pytest.mark.parametrize("every", [1, 5])
def test_every_n_secs(work: SessionWork, new_hook: Any, logger: MockBenchmarkLogger, every: int) -> None:
    with create_monitored_session(new_hook(every_n_secs=every)) as session:
        work.train(session, 100, every, every / 2)
        assert logger.series(CURRENT) == {2: 256 / every}
        work.train(session, every / 2)
    assert logger.series(CURRENT) == {2: 256 / every, 4: 512 / every}
    assert logger.series(AVERAGE) == {2: 256 / every, 4: 384 / every}


def test_every_step_is_logged_with_its_own_number(
    work: SessionWork, new_hook: Any, logger: MockBenchmarkLogger
) -> None:
    with create_monitored_session(new_hook(every_n_steps=1)) as session:
        work.train(session, *[TICK] * 300)
    assert logger.series(CURRENT) == dict.fromkeys(range(2, 301), 256 / TICK)


@pytest.mark.parametrize("interval", [{"every_n_steps": 40}, {"every_n_secs": 10 * TICK}], ids=str)
def test_runs_of_several_steps(
    work: SessionWork, new_hook: Any, logger: MockBenchmarkLogger, interval: dict[str, float]
) -> None:
    hook = new_hook(warm_steps=5, **interval)
    with create_monitored_session(hook) as session:
        work.train(session, 100, 100, *[TICK] * 25, steps=4)
        work.train(session, TICK, steps=1)
    assert logger.series(CURRENT) == {48: 1024 / TICK, 88: 1024 / TICK}
    assert get_totals(hook) == (101, 101 * 256, 26 * TICK)
    assert hook.summary().median_step_seconds == pytest.approx(TICK / 4, rel=1e-3)


def test_validation_and_pauses_are_left_out(work: SessionWork, new_hook: Any, clock: ManualClock) -> None:
    hook = new_hook(every_n_steps=100)
    for _ in range(2):
        with create_monitored_session(hook) as session:
            work.train(session, 100, *[TICK] * 10)
            work.validate(session, 100)
            work.train(session, *[TICK] * 10)
            with hook.paused():
                clock.advance(100)
            work.train(session, TICK)
        clock.advance(100)
    assert get_totals(hook) == (42, 42 * 256, 42 * TICK)


def test_a_resumed_run_warms_up_and_counts_only_its_own_steps(
    work: SessionWork, new_hook: Any, logger: MockBenchmarkLogger, tmp_path: Path
) -> None:
    with create_monitored_session(checkpoint_dir=str(tmp_path), save_summaries_steps=None) as session:
        work.train(session, 1, steps=1000)
    hook = new_hook(every_n_steps=2, warm_steps=2)
    with create_monitored_session(hook, checkpoint_dir=str(tmp_path), save_summaries_steps=None) as session:
        work.train(session, 100, 100, 100, 1, 3)
    assert logger.series(AVERAGE) == {1005: 128}


def test_a_short_run_ends_with_a_summary(
    work: SessionWork, new_hook: Any, logger: MockBenchmarkLogger
) -> None:
    with create_monitored_session(new_hook(every_n_steps=100), v1.train.StopAtStepHook(6)) as session:
        work.train(session, 100, 1, 2, 1, 11, 1)
        assert session.should_stop()
    assert [(m["name"], m["value"], m["unit"]) for m in logger.logged_metric] == [
        ("examples_per_sec", 80, "examples/s"),
        ("median_step_time", 1000, "ms"),
        ("p95_step_time", pytest.approx(9200), "ms"),
    ]
