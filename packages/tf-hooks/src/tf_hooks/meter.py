"""Throughput in a training loop of one's own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from tf_hooks.devices import has_asynchronous_device, wait_for_devices
from tf_hooks.loggers import Loggers
from tf_hooks.monitor import Monitor
from tierkit.throughput import Clock, validate_count


class ExamplesPerSecondMeter(Monitor):
    """Logs a loop's throughput. `Monitor` describes the arguments that it shares with its siblings.

    Each `with meter:` block is one training call, and ends with a summary. Call `step` after each step.
    `initial_step` is the global step that a resumed run starts from.
    """

    def __init__(
        self,
        batch_size: int,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        warm_steps: int = 0,
        metric_logger: Loggers | None = None,
        *,
        initial_step: int = 0,
        replicas: int | None = None,
        clock: Clock = time.perf_counter,
    ):
        super().__init__(
            batch_size, every_n_steps, every_n_secs, warm_steps, metric_logger, replicas=replicas, clock=clock
        )
        self._global_step = validate_count("initial_step", initial_step, minimum=0)
        self._replicas_at_creation = tf.distribute.get_strategy().num_replicas_in_sync
        self._is_open = self._must_wait = False

    def __enter__(self) -> "ExamplesPerSecondMeter":
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        self._begin_training(max(replicas, self._replicas_at_creation))
        self._is_open, self._must_wait = True, has_asynchronous_device()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        self._end_training()

    def step(self, *, steps: int = 1, examples: int | None = None) -> None:
        """Wait for the devices, then count `steps` steps with `examples` in all (default: full batches)."""
        if not self._is_open:
            raise RuntimeError("call meter.step() inside a `with meter:` block")
        if not tf.executing_eagerly():
            raise RuntimeError("call meter.step() outside tf.function, where it would run only when traced")
        if self._must_wait:
            wait_for_devices()
        if type(steps) is not int or steps < 1:
            steps = validate_count("steps", steps)
        if examples is not None and (type(examples) is not int or examples < 0):
            examples = validate_count("examples", examples, minimum=0)
        if self._record_call(steps, examples):
            self._synchronize_counters()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time spent in the block, and in the work that it queued."""
        with super().paused():
            yield
            if self._must_wait:
                wait_for_devices()
