"""Keras models on the real clock."""

import itertools
import time

import keras
import pytest
import tensorflow as tf

from tf_hooks import ExamplesPerSecondCallback
from tf_hooks.suite.workloads import build_keras_model, create_arrays
from tf_hooks.testing import MockBenchmarkLogger
from tierkit.gates import against_limit
from tierkit.marks import runs_on
from tierkit.plugin.fixtures import Recorder


@runs_on("cpu", "gpu", level=0)
def test_the_true_rate_is_found(logger: MockBenchmarkLogger) -> None:
    step_seconds, warm_steps, began = 0.04, 2, 0.0
    numbers = itertools.count(-warm_steps)

    def keep_pace(examples: int, is_training: bool) -> None:
        # Steps end on a timetable, so Keras's own time and a busy machine's delays do not add up.
        nonlocal began
        if (number := next(numbers)) <= 0:
            time.sleep(0.1)
            began = time.perf_counter()
        else:
            time.sleep(max(0, began + number * step_seconds - time.perf_counter()))

    model = build_keras_model(keep_pace)
    callback = ExamplesPerSecondCallback(32, every_n_steps=10, warm_steps=warm_steps, metric_logger=logger)
    model.fit(*create_arrays(32 * 43), 32, callbacks=[callback], verbose=0)
    assert callback.summary().examples_per_sec == pytest.approx(32 / step_seconds, rel=0.05)
    assert callback.summary().median_step_seconds == pytest.approx(step_seconds, rel=0.1)


@runs_on("cpu", "gpu", level=1)
def test_throughput_of_a_small_convnet(device: str, logger: MockBenchmarkLogger, record: Recorder) -> None:
    """The figure that `--baseline` guards."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    convolutions = [layers.Conv2D(width, 3, strides=2, activation="relu") for width in (32, 64)]
    model = keras.Sequential([keras.Input((32, 32, 3)), *convolutions, layers.Flatten(), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = tf.data.Dataset.from_tensors((tf.random.normal((64, 32, 32, 3)), tf.range(64) % 10)).repeat(60)
    callback = ExamplesPerSecondCallback(64, every_n_steps=50, warm_steps=9, metric_logger=logger)
    first, last = model.fit(data, epochs=2, callbacks=[callback], shuffle=False, verbose=0).history["loss"]
    assert last < first
    assert model.weights[0].value.device.endswith(device)
    assert callback.summary().examples == 110 * 64
    throughput = callback.summary().metrics("tf_hooks.convnet.")[0]
    record.gates(against_limit(throughput, ">", 0))
    record.metric(throughput)
