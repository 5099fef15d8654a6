"""The figures by which two builds are compared."""

import keras
import numpy as np
import tensorflow as tf

from tierkit import measurements
from tierkit.gates import against_limit
from tierkit.marks import runs_on
from tierkit.models.arrays import measure_difference
from tierkit.plugin.fixtures import Recorder

_MAX_ERROR = 4e-3  # a GPU multiplies in TF32


@runs_on("cpu", "gpu", level=0)
def test_metrics_of_a_perceptron(record: Recorder) -> None:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((256,)), *(keras.layers.Dense(256, "tanh") for _ in range(4))])
    model.compile("sgd", "mse")
    inputs = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    expected, batch = inputs.astype(np.float64), (tf.constant(inputs), tf.constant(inputs))
    for layer in model.layers:
        expected = np.tanh(expected @ layer.kernel.numpy() + layer.bias.numpy())
    error = measure_difference(model(inputs).numpy(), expected).relative_l2
    error_metric, train_step = (
        measurements.create_error_metric("tf_hooks.output_error", error),
        tf.function(model.train_step),
    )
    record.metric(
        measurements.measure_time("tf_hooks.step_time", lambda: train_step(batch)["loss"].numpy()),
        measurements.measure_time(
            "tf_hooks.compile_time", lambda: tf.function(model.train_step)(batch)["loss"].numpy()
        ),
        error_metric,
        measurements.measure_peak_memory("tf_hooks.peak_memory"),
    )
    record.gates(against_limit(error_metric, "<", _MAX_ERROR))
