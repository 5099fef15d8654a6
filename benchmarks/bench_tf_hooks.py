"""What the hook, the callback and the meter add to a 5 ms training step.

The step itself varies by far more than the 50 microseconds that must be resolved. So each loop also times
the step, and the target is judged on the rest: everything from the end of one step to the start of the
next. Blocks of steps run in turns with and without the monitor. Within a block the mean is taken, so that
work done only now and then (reading counters, writing metric.log) counts; across blocks, the median.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from harness import Bench

import tf_hooks

STEP_SECONDS = 0.005
INTERVAL, WARM_STEPS, BLOCK_STEPS = 100, 5, 108
WIDTH = 256
v1 = tf.compat.v1
Loop = Callable[[bool], None]
"""Runs one block of steps, with the monitor or without."""


class Stopwatch:
    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def around(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def time_call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = step(*args, **kwargs)
            self._spans.append((start, time.perf_counter()))
            return result

        return time_call

    def block(self, loop: Loop, monitored: bool) -> tuple[float, float]:
        """The mean seconds of a whole turn of the loop, and of its part outside the step."""
        self._spans.clear()
        loop(monitored)
        starts, ends = np.array(self._spans[WARM_STEPS + 1 :]).T
        return float(np.diff(starts).mean()), float((starts[1:] - ends[:-1]).mean())


def create_session_loop(rows: int, watch: Stopwatch, options: dict[str, Any]) -> Loop:
    with tf.Graph().as_default() as graph:
        outputs = tf.random.stateless_normal((rows, WIDTH), (0, 0))
        for _ in range(2):
            outputs = tf.tanh(outputs @ tf.Variable(tf.random.normal((WIDTH, WIDTH), stddev=0.05)))
        step = v1.train.get_or_create_global_step()
        train_op = v1.train.GradientDescentOptimizer(1e-3).minimize(tf.reduce_mean(outputs**2), step)
        initialize = v1.global_variables_initializer()

    class Creator(v1.train.SessionCreator):
        def create_session(self) -> Any:
            session = v1.Session(graph=graph)
            session.run(initialize)
            session.run = watch.around(session.run)
            return session

    def loop(monitored: bool) -> None:
        hooks = [tf_hooks.ExamplesPerSecondHook(rows, **options)] if monitored else []
        with graph.as_default(), v1.train.MonitoredSession(Creator(), hooks) as session:
            for _ in range(BLOCK_STEPS):
                session.run([train_op])

    return loop


def create_model() -> Any:
    model = keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH, "tanh") for _ in range(2))])
    model.compile("sgd", "mse", jit_compile=False)
    return model


def create_keras_loop(rows: int, watch: Stopwatch, options: dict[str, Any]) -> Loop:
    model = create_model()
    data = tf.data.Dataset.from_tensors((tf.random.normal((rows, WIDTH)),) * 2).repeat(BLOCK_STEPS)
    model.make_train_function()
    model.train_function = watch.around(model.train_function)

    def loop(monitored: bool) -> None:
        callbacks = [tf_hooks.ExamplesPerSecondCallback(rows, **options)] if monitored else []
        model.fit(data, callbacks=callbacks, shuffle=False, verbose=0)

    return loop


def create_function_loop(rows: int, watch: Stopwatch, options: dict[str, Any]) -> Loop:
    batch = (tf.random.normal((rows, WIDTH)),) * 2
    train_step = watch.around(tf.function(create_model().train_step))

    def loop(monitored: bool) -> None:
        if not monitored:
            for _ in range(BLOCK_STEPS):
                train_step(batch)
            return
        with tf_hooks.ExamplesPerSecondMeter(rows, **options) as meter:
            for _ in range(BLOCK_STEPS):
                train_step(batch)
                meter.step()

    return loop


def main() -> int:
    bench = Bench("tf-hooks: overhead on a 5 ms step")
    for name, build in {
        "hook": create_session_loop,
        "callback": create_keras_loop,
        "meter": create_function_loop,
    }.items():
        if not bench.is_selected(name):
            continue
        with tempfile.TemporaryDirectory() as directory:
            logger = tf_hooks.BenchmarkFileLogger(directory)
            options = {"every_n_steps": INTERVAL, "warm_steps": WARM_STEPS, "metric_logger": logger}
            watch, rows = Stopwatch(), 512
            for _ in range(1 if bench.quick else 3):  # size the batch so that a step takes 5 ms
                seconds, _ = watch.block(build(rows, watch, options), monitored=False)
                rows = max(1, round(rows * STEP_SECONDS / seconds))
            loop = build(rows, watch, options)
            orders = [(True, False), (False, True)] * (1 if bench.quick else 15)
            pairs = [{monitored: watch.block(loop, monitored) for monitored in order} for order in orders]
        bare = statistics.median(pair[False][0] for pair in pairs)
        ratio = statistics.median(pair[True][0] / pair[False][0] for pair in pairs)
        added = statistics.median(pair[True][1] - pair[False][1] for pair in pairs)
        bench.add_figure(f"{name}: whole step", 1e3 * bare * ratio, "ms", baseline=("without", 1e3 * bare))
        bench.add_figure(
            f"{name}: added to a step", 1e6 * added, "us", target=("<", 1e6 * STEP_SECONDS / 100)
        )
    return bench.print_table()


if __name__ == "__main__":
    sys.exit(main())
