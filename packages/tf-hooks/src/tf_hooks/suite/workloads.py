"""Real TensorFlow work whose duration the tests decide, and the figures that they compare."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.monitor import Monitor
from tf_hooks.testing import ManualClock

AVERAGE, CURRENT = "average_examples_per_sec", "current_examples_per_sec"
v1 = tf.compat.v1


def get_totals(monitor: Monitor) -> tuple[int, int, float]:
    """The timed steps, examples and seconds."""
    summary = monitor.summary()
    return summary.steps, summary.examples, summary.seconds


def create_monitored_session(*hooks: Any, **options: Any) -> Any:
    config = v1.ConfigProto(allow_soft_placement=True)
    return v1.train.MonitoredTrainingSession(hooks=hooks, config=config, **options)


class SessionWork:
    """Operations of the default graph that move a clock from inside the run."""

    def __init__(self, clock: ManualClock):
        self._seconds = v1.placeholder(tf.float64, ())
        self._steps = v1.placeholder(tf.int64, ())
        self.validate_op = tf.numpy_function(
            lambda seconds: clock.advance(float(seconds)), [self._seconds], []
        )
        # Nothing orders the update against a hook's fetches, as in a real training operation.
        self.train_op = tf.group(self.validate_op, v1.train.get_global_step().assign_add(self._steps))

    def train(self, session: Any, *durations: float, steps: int = 1) -> None:
        for seconds in durations:
            session.run(self.train_op, {self._seconds: seconds, self._steps: steps})

    def validate(self, session: Any, seconds: float) -> None:
        session.run([self.validate_op], {self._seconds: seconds})


class _Spend(keras.layers.Layer):
    def __init__(self, advance_clock: Callable[[int, bool], None]):
        super().__init__()
        self._spend = advance_clock

    def call(self, inputs: Any, training: bool = False) -> Any:
        done = tf.numpy_function(lambda size: self._spend(int(size), training), [tf.shape(inputs)[0]], [])
        with tf.control_dependencies([] if tf.executing_eagerly() else [done]):
            return tf.identity(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


def build_keras_model(
    advance_clock: Callable[[int, bool], None], model_type: Any = keras.Model, **options: Any
) -> Any:
    """A compiled regression model that calls `advance_clock(examples, is_training)` within each step."""
    inputs = keras.Input((2,))
    model = model_type(inputs, keras.layers.Dense(1)(_Spend(advance_clock)(inputs)))
    model.compile(**{"optimizer": "sgd", "loss": "mse", "jit_compile": False, **options})
    return model


def create_clock_advancer(clock: ManualClock, seconds: float = 1 / 1024) -> Callable[[int, bool], None]:
    """A `advance_clock` under which an example takes `seconds` to train, and a batch 1000 s to validate."""
    return lambda examples, is_training: clock.advance(examples * seconds if is_training else 1000)


def create_arrays(examples: int) -> tuple[Any, Any]:
    inputs = np.random.default_rng(0).standard_normal((examples, 2), dtype=np.float32)
    return inputs, inputs.sum(axis=1, keepdims=True)


def create_batches(examples: int, batch_size: int) -> Any:
    return tf.data.Dataset.from_tensor_slices(create_arrays(examples)).batch(batch_size)
