import json

import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensorflow.python.training.monitored_session import _HookedSession

from tf_hooks import ExamplesPerSecondHook, LoggingMetricHook
from tf_hooks.suite.workloads import AVERAGE, create_monitored_session, get_totals, v1

TICK = 1 / 256


@pytest.fixture
def new_hook(clock, logger):
    return lambda every=100, **options: ExamplesPerSecondHook(
        8, every, None, 0, logger, clock=clock, **options
    )


def test_a_hook_driven_by_hand(work, new_hook, logger):
    hook = new_hook(1)
    hook.begin()
    with v1.Session() as session:
        hooked = _HookedSession(session, [hook])
        session.run(v1.global_variables_initializer())
        work.train(hooked, 9, 2, 4)
        hook.end(session)
    assert hook.current_examples_per_sec_list == [4, 2]


def test_a_global_step_is_needed(new_hook, logger):
    for hook in (new_hook(), LoggingMetricHook(["x"], metric_logger=logger, at_end=True)):
        with (
            tf.Graph().as_default(),
            pytest.raises(RuntimeError, match=f"{type(hook).__name__} needs a global"),
        ):
            hook.begin()


@settings(
    derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 12)), max_size=8), st.integers(1, 30))
def test_totals_are_exact_however_runs_vary(work, new_hook, phases, every):
    """Each phase is some runs that advance by the same number of steps; none means validation."""
    hook = new_hook(every)
    with create_monitored_session(hook) as session:
        work.train(session, 100)
        for steps, runs in phases:
            if steps:
                work.train(session, *[TICK] * runs, steps=steps)
            else:
                work.validate(session, 100)
    steps = sum(steps * runs for steps, runs in phases)
    assert get_totals(hook) == (steps, 8 * steps, TICK * sum(runs for steps, runs in phases if steps))


def test_runs_that_accumulate_gradients_are_timed(work, new_hook):
    same_op, other_op = new_hook(), new_hook(time_every_run=True)
    with create_monitored_session(same_op) as session:
        for _ in range(6):
            work.train(session, TICK, TICK, steps=0)
            work.train(session, TICK)
    with create_monitored_session(other_op) as session:
        for _ in range(6):
            work.validate(session, 2 * TICK)
            work.train(session, TICK)
    assert get_totals(same_op) == get_totals(other_op) == (5, 40, 15 * TICK)


def test_the_global_step_is_seldom_read(work, new_hook, monkeypatch):
    reads, make_callable = [], v1.Session.make_callable

    def counting(session, fetches):
        read = make_callable(session, fetches)
        return lambda: reads.append(1) or read()

    monkeypatch.setattr(v1.Session, "make_callable", counting)
    with create_monitored_session(new_hook()) as session:
        work.train(session, *[TICK] * 500)
    assert 5 < len(reads) < 20


def test_the_run_that_finds_the_data_at_an_end_is_not_counted(work, new_hook, clock, logger):
    batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(10)).get_next()
    train_op = [batch, v1.train.get_global_step().assign_add(1)]
    hook = new_hook()
    with create_monitored_session(hook) as session:
        while True:
            clock.advance(TICK)
            session.run(train_op)
    assert get_totals(hook) == (9, 72, 9 * TICK)
    assert logger.series("examples_per_sec") == {10: 8 / TICK}


def test_figures_outlive_a_crash(work, new_hook):
    hook = new_hook()

    def train():
        with create_monitored_session(hook) as session:
            work.train(session, *[TICK] * 10)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train()
    assert get_totals(hook) == (9, 72, 9 * TICK)


def test_recovery_is_left_out(work, new_hook, clock, logger):
    class Preempt(v1.train.SessionRunHook):
        runs = 0

        def before_run(self, run_context):
            self.runs += 1
            if self.runs == 9:
                clock.advance(100)
                raise tf.errors.AbortedError(None, None, "preempted")

    hook = new_hook(2)
    with create_monitored_session(hook, Preempt()) as session:
        work.train(session, *[TICK] * 16)
    assert get_totals(hook) == (14, 112, 14 * TICK)
    assert set(logger.series(AVERAGE).values()) == {8 / TICK}


def test_a_run_that_ends_in_warm_up_says_so(work, new_hook, logger, caplog):
    with create_monitored_session(new_hook()) as session:
        work.train(session, 1)
    assert not logger.logged_metric
    assert "throughput was not measured" in caplog.text


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every_n_iter": 3}, [1, 4, 7]),
        ({"every_n_secs": 4, "at_end": True}, [1, 6, 8]),
        ({"at_end": True}, [8]),
    ],
)
def test_tensors_are_logged_when_due(work, clock, logger, options, steps):
    tf.constant(2.0, name="rate")
    tensors = {"rate": "rate", "decay": tf.Variable(0.5)}
    with create_monitored_session(
        LoggingMetricHook(tensors, metric_logger=logger, clock=clock, **options)
    ) as session:
        work.train(session, *[1] * 8)
    expected = [(name, value, step) for step in steps for name, value in (("decay", 0.5), ("rate", 2))]
    assert [(m["name"], m["value"], m["global_step"]) for m in logger.logged_metric] == expected


def test_tensors_go_to_a_directory_and_only_scalars(work, tmp_path, caplog):
    tensors = [tf.constant(1.5, name="loss"), tf.zeros(3, name="vector")]
    with create_monitored_session(LoggingMetricHook(tensors, tmp_path, every_n_iter=5)) as session:
        work.train(session, 1)
    record = json.loads((tmp_path / "metric.log").read_text())
    assert (record["name"], record["value"], record["global_step"]) == ("loss:0", 1.5, 1)
    assert "'vector:0' was not logged" in caplog.text


@pytest.mark.parametrize(
    "wrong",
    [{"every_n_iter": 0}, {"every_n_iter": None}, {"every_n_secs": 1}, {"log_dir": "x"}, {"tensors": []}],
    ids=str,
)
def test_wrong_arguments_for_logging_tensors(logger, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        LoggingMetricHook(**{"tensors": ["loss"], "metric_logger": logger, "every_n_iter": 1, **wrong})


def test_an_unknown_tensor_is_named(work, logger):
    with pytest.raises(ValueError, match="cannot log 'lose'"):
        LoggingMetricHook(["lose"], metric_logger=logger, at_end=True).begin()
