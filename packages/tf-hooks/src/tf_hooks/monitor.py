"""What the hook, the callback and the meter share. It imports no TensorFlow.

After a training step the processor's caches are cold, and reading one TensorFlow variable costs over 1% of
a 5 ms step. So a step only notes the time. Notes are settled (checked against TensorFlow's counters and
added up) when warm-up or an interval ends, before a pause, and otherwise four times a second.
"""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tf_hooks.loggers import Loggers, as_loggers, log
from tierkit.errors import InputError
from tierkit.throughput import Clock, Interval, Summary, Throughput, validate_count

_SYNC_INTERVAL_SECONDS = 0.25
_MOST_NOTED_STEPS = 4096


class Monitor:
    """Logs examples per second every `every_n_steps` steps or `every_n_secs` seconds, and then a summary.

    Args:
        batch_size: The examples in one step, over all replicas.
        every_n_steps: The length of an interval in steps. Give this or `every_n_secs`.
        every_n_secs: The length of an interval in seconds of training.
        warm_steps: Steps left out at the start of each training call. One more then starts the clock.
        metric_logger: An object with `log_metric`, or a list of them. The default is Python's log.
        replicas: The number that per-replica figures are divided by. The default is the strategy's.
        clock: A monotonic clock in seconds.

    Raises:
        ValueError: An argument is wrong.
    """

    name_prefix = ""

    def __init__(
        self,
        batch_size: int,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        warm_steps: int = 0,
        metric_logger: Loggers | None = None,
        *,
        replicas: int | None = None,
        clock: Clock = time.perf_counter,
    ):
        if (every_n_steps is None) == (every_n_secs is None):
            raise InputError("give exactly one of every_n_steps and every_n_secs")
        self._throughput = Throughput(
            batch_size,
            every_n_steps=every_n_steps,
            every_n_secs=every_n_secs,
            warm_steps=validate_count("warm_steps", warm_steps, minimum=0) + 1,
            replicas=1 if replicas is None else replicas,
            clock=clock,
        )
        self._has_explicit_replicas = replicas is not None
        self._loggers = as_loggers(metric_logger)
        self._clock = clock
        self._global_step = 0
        self._extras: dict[str, str] = {}
        self._notes: list[tuple[float, int, int | None]] = []
        self._steps_until_sync, self._next_sync_time = 0.0, -math.inf

    def summary(self) -> Summary:
        """The figures of all training so far. Its `metrics()` are ready for `tierkit.gates`."""
        self._synchronize_counters()
        return self._throughput.summary()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time spent in the block."""
        self._synchronize_counters()
        with self._throughput.paused():
            yield

    def _begin_training(self, replicas: int, worker_name: str | None = None) -> None:
        worker_name = worker_name or _read_worker_name()
        self._extras = {"worker": worker_name} if worker_name else {}
        self._accumulate_calls()  # an exception may have cut the last call short
        self._throughput.restart_warm_up()
        self._steps_until_sync = 0
        if not self._has_explicit_replicas:
            self._throughput.replicas = replicas

    def _record_call(self, steps: int, examples: int | None = None) -> bool:
        """Record a call that has just finished. True means that it is time to synchronize."""
        now = self._clock()
        self._notes.append((now, steps, examples))
        self._steps_until_sync -= steps
        return self._steps_until_sync <= 0 or now >= self._next_sync_time

    def _synchronize_counters(self) -> None:
        """Subclasses correct the recorded calls from TensorFlow's counters first."""
        self._accumulate_calls()

    def _correct_calls(self, steps: Sequence[int], examples: int | None = None) -> None:
        """Replace each recorded call's steps, and distribute `examples` over the calls."""
        shares = [None] * len(steps) if examples is None else distribute_evenly(examples, len(steps))
        self._notes = list(zip((note[0] for note in self._notes), steps, shares, strict=True))

    def _accumulate_calls(self) -> None:
        notes, self._notes = self._notes, []
        for end, steps, examples in notes:
            self._global_step += steps
            # The time of a call without steps goes to the next call that has some.
            if steps and (interval := self._throughput.step(steps, examples, at=end)):
                self._log_interval(interval)
        if notes:
            steps_left, seconds_left = self._throughput.get_remaining_interval()
            self._steps_until_sync = min(steps_left, _MOST_NOTED_STEPS)
            self._next_sync_time = notes[-1][0] + min(seconds_left, _SYNC_INTERVAL_SECONDS)

    def _log_interval(self, interval: Interval) -> None:
        rates = vars(interval)
        if (replicas := self._throughput.replicas) > 1:
            for name, rate in rates.items():
                self._log(f"{name}_per_replica", rate / replicas)
        for name, rate in rates.items():
            self._log(name, rate)

    def _end_training(self) -> None:
        summary = self.summary()
        if summary.examples_per_sec is None:
            log.warning("%s", summary)
        for metric in summary.metrics():
            if metric.value is not None:
                self._log(metric.name, metric.value, metric.unit)

    def _log(self, name: str, value: float, unit: str | None = None) -> None:
        options = {"extras": self._extras} if self._extras else {}
        for logger in self._loggers:
            logger.log_metric(
                self.name_prefix + name, value, unit=unit, global_step=self._global_step, **options
            )


def _read_worker_name() -> str | None:
    """From TF_CONFIG, if that describes several workers."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        config = json.loads(os.environ["TF_CONFIG"])
        if sum(map(len, config["cluster"].values())) > 1:
            return f"{config['task']['type']}:{config['task'].get('index', 0)}"
    return None


def distribute_evenly(total: int, parts: int) -> list[int]:
    """`parts` integers, as equal as can be, that add up to `total`."""
    return [total * (part + 1) // parts - total * part // parts for part in range(parts)]
