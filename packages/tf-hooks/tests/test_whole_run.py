"""Wall time, Keras's logs, evaluate and predict, workers, and the other backends."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from tf_hooks import ExamplesPerSecondCallback
from tf_hooks.suite.workloads import (
    build_keras_model,
    create_arrays,
    create_batches,
    create_clock_advancer,
    get_totals,
)


def test_the_wall_time_is_divided_among_steps_gaps_and_validation(clock, logger):
    model = build_keras_model(lambda _, is_training: clock.advance(4 if is_training else 5))
    delays = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: clock.advance(1 if batch < 2 else 0),
        on_epoch_end=lambda *_: clock.advance(6),
    )
    callback = ExamplesPerSecondCallback(8, 100, warm_steps=2, metric_logger=logger, clock=clock)
    options = {"epochs": 3, "validation_data": create_arrays(8), "verbose": 0}
    history = model.fit(*create_arrays(24), 8, callbacks=[callback, delays], **options).history
    summary = callback.summary()
    assert summary.examples_per_sec == 24 / 14
    assert summary.wall_seconds == {
        "in_steps": 24,
        "between_steps": 4,
        "between_epochs": 12,
        "in_validation": 10,
    }
    assert list(logger.series("end_to_end_examples_per_sec").values()) == [48 / 50]
    assert list(logger.series("time_in_validation").values()) == [20]
    assert math.isnan(history["examples_per_sec"][0])
    assert history["examples_per_sec"][1:] == [24 / 14] * 2


def test_the_progress_bar_shows_the_rate(clock, logger, capsys):
    callback = ExamplesPerSecondCallback(8, 2, metric_logger=logger, clock=clock)
    build_keras_model(create_clock_advancer(clock)).fit(
        *create_arrays(40), 8, callbacks=[callback], verbose=1
    )
    assert "examples_per_sec: 1024" in capsys.readouterr().out


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_evaluate_and_predict(clock, logger, steps_per_execution):
    model = build_keras_model(
        lambda count, _: clock.advance(count / 1024), steps_per_execution=steps_per_execution
    )
    callback = ExamplesPerSecondCallback(8, 3, metric_logger=logger, clock=clock)
    examples = 43 - 8 * steps_per_execution
    expected = 6 - steps_per_execution, examples, examples / 1024
    assert isinstance(model.evaluate(create_batches(43, 8), callbacks=[callback], verbose=0), float)
    assert get_totals(callback) == expected
    model.predict(create_batches(43, 8), callbacks=[callback], verbose=0)
    assert get_totals(callback) == expected
    for method in ("evaluate", "predict"):
        assert list(logger.series(f"{method}_examples_per_sec").values()) == [1024]
    assert callback.summary("fit").examples_per_sec is None


def test_a_worker_is_named(clock, logger, monkeypatch):
    cluster = {"worker": ["localhost:1", "localhost:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}}))
    callback = ExamplesPerSecondCallback(8, 2, metric_logger=logger, clock=clock)
    build_keras_model(create_clock_advancer(clock)).fit(
        *create_arrays(40), 8, callbacks=[callback], verbose=0
    )
    assert {entry["extras"]["worker"] for entry in logger.logged_metric} == {"worker:1"}


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_backend_without_tensorflow(backend, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    command = [sys.executable, Path(__file__).with_name("backend_script.py"), tmp_path]
    output = subprocess.check_output(command, env={**os.environ, "KERAS_BACKEND": backend}, text=True)
    assert json.loads(output.splitlines()[-1]) == [[[10, 70], [4, 27], [4, 27]]] * 2
