import subprocess
import sys

import pytest
import tensorflow as tf

import tf_hooks
from tf_hooks import ExamplesPerSecondCallback, ExamplesPerSecondHook, ExamplesPerSecondMeter, get_train_hooks
from tf_hooks.suite.workloads import AVERAGE, create_monitored_session, get_totals
from tf_hooks.testing import MockBenchmarkLogger


@pytest.mark.parametrize("kind", [ExamplesPerSecondHook, ExamplesPerSecondCallback, ExamplesPerSecondMeter])
@pytest.mark.parametrize(
    "wrong",
    [
        {"batch_size": 0},
        {"batch_size": "32"},
        {"every_n_steps": 0},
        {"every_n_steps": None},
        {"every_n_secs": 1},
        {"every_n_secs": float("nan"), "every_n_steps": None},
        {"warm_steps": -1},
        {"replicas": 0},
        {"metric_logger": "logs"},
        {"metric_logger": MockBenchmarkLogger},
        {"metric_logger": []},
    ],
    ids=str,
)
def test_wrong_arguments_raise_at_construction(kind, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        kind(**{"batch_size": 32, "every_n_steps": 10, **wrong})


def test_a_misused_meter_raises(logger):
    meter = ExamplesPerSecondMeter(8, 10, metric_logger=logger)
    with pytest.raises(RuntimeError, match="with meter"):
        meter.step()
    with meter:
        with pytest.raises(RuntimeError, match=r"outside tf\.function"):
            tf.function(meter.step, autograph=False)()
        with pytest.raises(ValueError, match="steps"):
            meter.step(steps=0)
        with pytest.raises(ValueError, match="examples"):
            meter.step(examples=1.5)


def test_the_meter_takes_tensors_and_survives_an_exception(clock, logger):
    meter = ExamplesPerSecondMeter(8, 10, metric_logger=logger, clock=clock)

    def train():
        for size in (8, 8, 4):
            clock.advance(1)
            meter.step(examples=tf.constant(size))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), meter:
        train()
    assert get_totals(meter) == (2, 12, 2)
    assert logger.series("examples_per_sec") == {3: 6}


def test_hooks_by_name(work, tmp_path):
    names = " examplesPerSecondHook ,LoggingMetricHook, PROFILERHOOK,loggingtensorhook,"
    hooks = get_train_hooks(names, batch_size=4, model_dir=tmp_path)
    expected = ["ExamplesPerSecondHook", "LoggingMetricHook", "ProfilerHook", "LoggingTensorHook"]
    assert [type(hook).__name__ for hook in hooks] == expected
    assert get_train_hooks([]) == get_train_hooks(None) == get_train_hooks(expected, use_tpu=True) == []


def test_hooks_by_name_get_their_arguments(work, logger):
    tf.constant(0.5, name="learning_rate")
    options = {"batch_size": 4, "every_n_steps": 2, "warm_steps": 1, "tensors_to_log": ["learning_rate"]}
    hooks = get_train_hooks(["ExamplesPerSecondHook", "LoggingMetricHook"], metric_logger=logger, **options)
    with create_monitored_session(*hooks) as session:
        work.train(session, *[0] * 6)
    assert list(logger.series(AVERAGE)) == [4, 6]
    assert logger.series("learning_rate") == {1: 0.5}
    assert hooks[0].summary().examples == 16


@pytest.mark.parametrize(
    ("names", "arguments", "message"),
    [
        (["ExamplesPerSecondHook"], {"batchsize": 4}, "did you mean 'batch_size'"),
        ([], {"batchsize": 4}, "did you mean 'batch_size'"),
        (["ExamplesPerSecondHook"], {}, "needs batch_size"),
        (["ExamplesPerSecondHook"], {"batch_size": 4, "every_n_steps": 0}, "every_n_steps"),
        (["ExamplePerSecHook"], {}, "did you mean 'ExamplesPerSecondHook'"),
        (["ProfilerHook"], {}, "needs model_dir"),
    ],
)
def test_hooks_by_name_reject_mistakes(names, arguments, message):
    with pytest.raises(ValueError, match=message):
        get_train_hooks(names, **arguments)


def test_importing_the_package_does_not_import_tensorflow():
    code = "import sys, tf_hooks as t; t.testing, t.BenchmarkFileLogger; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    assert all(getattr(tf_hooks, name).__name__ == name for name in tf_hooks.__all__)
