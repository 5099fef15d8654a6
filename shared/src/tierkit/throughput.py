"""The arithmetic of training throughput: total examples over total time, without warm-up and pauses.

throughput = Throughput(batch_size=128, warm_steps=5)
for epoch in range(epochs):
    throughput.start()      # what came before, such as validation, is left out
    for batch in batches:
        train(batch)        # must have finished, on the device too
        throughput.step()
metrics = throughput.summary().metrics("resnet50.")
"""

import bisect
import itertools
import math
import numbers
import operator
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tierkit.errors import InputError
from tierkit.gates import Metric, format_value

Clock = Callable[[], float]
"""Seconds from any origin. It must never go back."""

_MAX_WINDOW_COUNT = 64
# Ten steps of 0.1 s add up to just under a second in floating point.
_ROUNDING = 1e-9


class ManualClock:
    """A clock for tests, which moves only on `advance`."""

    def __init__(self) -> None:
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds


@dataclass(frozen=True)
class Interval:
    """The rates at the end of an interval: over all timed steps so far, and over this interval's."""

    average_examples_per_sec: float
    current_examples_per_sec: float


@dataclass(frozen=True)
class Summary:
    """The timed steps of a run. Where there were none, the rates and the step times are None."""

    steps: int
    examples: int
    seconds: float
    untimed_steps: int
    replicas: int
    median_step_seconds: float | None
    p95_step_seconds: float | None
    stretches: tuple[tuple[int, int, float], ...] = ()
    """The run split into at most 64 windows, as (steps, examples, seconds). Their spread is the run's
    noise."""

    @property
    def examples_per_sec(self) -> float | None:
        return self.examples / self.seconds if self.seconds else None

    @property
    def examples_per_sec_per_replica(self) -> float | None:
        return self.examples / self.seconds / self.replicas if self.seconds else None

    def metrics(self, prefix: str = "") -> list[Metric]:
        """The figures for `tierkit.gates`, throughput first. One that was not measured fails any gate."""
        rates = tuple(examples / seconds for _, examples, seconds in self.stretches if seconds)
        times = tuple(1000 * seconds / steps for steps, _, seconds in self.stretches)
        metrics = [Metric(f"{prefix}examples_per_sec", self.examples_per_sec, "examples/s", "higher", rates)]
        if self.replicas > 1:
            name, shares = f"{prefix}examples_per_sec_per_replica", tuple(r / self.replicas for r in rates)
            metrics.append(Metric(name, self.examples_per_sec_per_replica, "examples/s", "higher", shares))
        for name, value in (("median", self.median_step_seconds), ("p95", self.p95_step_seconds)):
            milliseconds = None if value is None else 1000 * value
            metrics.append(Metric(f"{prefix}{name}_step_time", milliseconds, "ms", "lower", times))
        return metrics

    def __str__(self) -> str:
        if self.examples_per_sec is None:
            reason = "the clock did not advance" if self.steps else "no step was left after warm-up"
            return f"throughput was not measured: {reason} ({self.steps + self.untimed_steps} steps ran)"
        *rates, median, p95 = (format_value(metric.value, metric.unit) for metric in Summary.metrics(self))
        share = f" ({rates[1]} per replica, {self.replicas} replicas)" if self.replicas > 1 else ""
        return (
            f"{rates[0]}{share}; step time: median {median}, 95th percentile {p95}; "
            f"{self.steps} steps timed, {self.untimed_steps} left out"
        )


class Throughput:
    """Accumulates the steps that it records. Its memory does not grow with the length of the run.

    `batch_size` is the number of examples in a step, over all replicas. The first `warm_steps` steps are
    not timed. With `every_n_steps` or `every_n_secs`, `step` returns an `Interval` whenever that many timed
    steps or seconds have elapsed.
    """

    def __init__(
        self,
        batch_size: int,
        *,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        warm_steps: int = 0,
        replicas: int = 1,
        clock: Clock = time.perf_counter,
    ):
        if every_n_steps is not None and every_n_secs is not None:
            raise InputError("give every_n_steps or every_n_secs, not both")
        if not callable(clock):
            raise InputError(f"clock must be a function that returns seconds, but is {clock!r}")
        self.batch_size = validate_count("batch_size", batch_size)
        self.replicas = validate_count("replicas", replicas)
        self._interval_steps = (
            math.inf if every_n_steps is None else validate_count("every_n_steps", every_n_steps)
        )
        self._interval_seconds = (
            math.inf if every_n_secs is None else validate_seconds("every_n_secs", every_n_secs) - _ROUNDING
        )
        self._warm_steps = self._warm_steps_left = validate_count("warm_steps", warm_steps, minimum=0)
        self._clock = clock
        self.step_start_time: float | None = None
        self._untimed_steps = 0
        self._steps, self._examples, self._seconds = 0, 0, 0.0
        self._interval_start = (0, 0, 0.0)
        self._step_times: Counter[float] = Counter()
        # The totals after every `_calls_per_window` timed calls, a number that doubles as the run grows.
        self._window_ends = [(0, 0, 0.0)]
        self._calls, self._calls_per_window = 0, 1

    def start(self) -> None:
        """Time the next step from now, leaving out the time since the last one."""
        self.step_start_time = self._clock()

    def restart_warm_up(self) -> None:
        """Begin another training call: the figures so far are kept, and the clock waits for a start."""
        self._warm_steps_left = self._warm_steps
        self.step_start_time = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time spent in the block, and no more."""
        step_start_time, paused_at = self.step_start_time, self._clock()
        try:
            yield
        finally:
            if step_start_time is not None:
                self.step_start_time = step_start_time + (self._clock() - paused_at)

    def step(
        self, steps: int = 1, examples: int | None = None, *, at: float | None = None
    ) -> Interval | None:
        """Count `steps` steps that have just finished, with `examples` in all (default: full batches).

        They are not timed if any of them is warm-up, or if neither a step nor `start` came before.
        A caller that reports steps late gives the clock's reading at their end as `at`.
        """
        now = self._clock() if at is None else at
        began, self.step_start_time = self.step_start_time, now
        if began is None or self._warm_steps_left > 0:
            self._warm_steps_left -= steps
            self._untimed_steps += steps
            return None
        if now < began:
            raise InputError(f"the clock went back by {began - now:g} s; use a monotonic one")
        self._steps += steps
        self._examples += steps * self.batch_size if examples is None else examples
        self._seconds += now - began
        # Four significant digits bound the number of distinct times, at an error of at most 0.05%.
        self._step_times[float(f"{(now - began) / steps:.3e}")] += steps
        self._calls += 1
        if self._calls % self._calls_per_window == 0:
            self._end_window()
        first_step, first_example, first_second = self._interval_start
        seconds = self._seconds - first_second
        if seconds > 0 and (
            self._steps - first_step >= self._interval_steps or seconds >= self._interval_seconds
        ):
            self._interval_start = self.get_totals()
            return Interval(self._examples / self._seconds, (self._examples - first_example) / seconds)
        return None

    def get_remaining_interval(self) -> tuple[float, float]:
        """The steps and the seconds after which, whichever comes first, warm-up or the interval is over."""
        if self._warm_steps_left > 0:
            return self._warm_steps_left, math.inf
        first_step, _, first_second = self._interval_start
        return (
            self._interval_steps - self._steps + first_step,
            self._interval_seconds - self._seconds + first_second,
        )

    def summary(self) -> Summary:
        ends = dict.fromkeys([*self._window_ends, self.get_totals()])
        return Summary(
            *self.get_totals(),
            untimed_steps=self._untimed_steps,
            replicas=self.replicas,
            median_step_seconds=_compute_quantile(self._step_times, 0.5) if self._seconds else None,
            p95_step_seconds=_compute_quantile(self._step_times, 0.95) if self._seconds else None,
            stretches=tuple((b[0] - a[0], b[1] - a[1], b[2] - a[2]) for a, b in itertools.pairwise(ends)),
        )

    @property
    def is_warm(self) -> bool:
        return self._warm_steps_left <= 0

    def get_totals(self) -> tuple[int, int, float]:
        """The timed steps, their examples and their seconds."""
        return self._steps, self._examples, self._seconds

    def _end_window(self) -> None:
        self._window_ends.append(self.get_totals())
        if len(self._window_ends) > _MAX_WINDOW_COUNT:
            del self._window_ends[1::2]
            self._calls_per_window *= 2


def validate_count(name: str, value: Any, *, minimum: int = 1) -> int:
    """`value` as an int, or an InputError that names the argument."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= minimum:
            return operator.index(value)
    except TypeError:
        pass
    raise InputError(f"{name} must be an integer of at least {minimum}, but is {value!r}")


def validate_seconds(name: str, value: Any) -> float:
    """`value` as a float, or an InputError that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a number of seconds above zero, but is {value!r}")
    return float(value)


def _compute_quantile(counts: Mapping[float, int], fraction: float) -> float:
    """Interpolated between the two nearest values, as NumPy does."""
    values = sorted(counts)
    ranks = list(itertools.accumulate(counts[value] for value in values))
    rank = fraction * (ranks[-1] - 1)
    low, high = (values[bisect.bisect_right(ranks, total(rank))] for total in (math.floor, math.ceil))
    return low + (high - low) * (rank % 1)
