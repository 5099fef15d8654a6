import math
import pickle
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierkit.errors import InputError
from tierkit.gates import against_baseline, against_limit
from tierkit.throughput import Interval, ManualClock, Throughput


class Run:
    """A started Throughput on a manual clock."""

    def __init__(self, batch_size=10, **options):
        self.clock = ManualClock()
        self.throughput = Throughput(batch_size, clock=self.clock, **options)
        self.throughput.start()

    def steps(self, *durations, **counts):
        intervals = []
        for seconds in durations:
            self.clock.advance(seconds)
            intervals.append(self.throughput.step(**counts))
        return intervals

    def get_totals(self):
        summary = self.throughput.summary()
        return summary.steps, summary.examples, summary.seconds


def test_the_average_is_total_examples_over_total_time():
    intervals = Run(every_n_steps=2).steps(1, 1, 4, 4)
    assert intervals == [None, Interval(10, 10), None, Interval(4, 2.5)]


def test_intervals_of_seconds_survive_rounding():
    intervals = Run(every_n_secs=1).steps(*[0.1] * 20)
    assert [index for index, interval in enumerate(intervals, 1) if interval] == [10, 20]


def test_warm_up_is_left_out_even_where_a_call_straddles_its_end():
    run = Run(warm_steps=5)
    run.steps(100, 100, 2, steps=4)
    assert run.get_totals() == (4, 40, 2)
    assert run.throughput.summary().untimed_steps == 8
    assert run.throughput.summary().median_step_seconds == 0.5


def test_another_training_call_warms_up_again_and_keeps_the_figures():
    run = Run(warm_steps=1)
    run.steps(100, 1)
    run.throughput.restart_warm_up()
    run.steps(100, 3)
    assert run.get_totals() == (2, 20, 4)


def test_without_a_start_the_first_step_only_starts_the_clock():
    throughput = Throughput(10)
    throughput.step()
    throughput.step()
    assert (throughput.summary().steps, throughput.summary().untimed_steps) == (1, 1)


def test_steps_can_be_reported_late_until_something_is_due():
    run = Run(every_n_steps=3, warm_steps=1)
    assert run.throughput.get_remaining_interval() == (1, math.inf)
    run.clock.advance(100)
    assert [run.throughput.step(at=end) for end in (50, 52)] == [None, None]
    assert run.throughput.get_remaining_interval() == (2, math.inf)
    assert run.get_totals() == (1, 10, 2)


def test_pauses_are_left_out():
    run = Run()
    run.clock.advance(100)
    run.throughput.start()
    run.clock.advance(1)
    with run.throughput.paused():
        with run.throughput.paused():
            run.clock.advance(100)
        run.clock.advance(100)
    run.steps(1, examples=3)
    assert run.get_totals() == (1, 3, 2)


@pytest.mark.parametrize(("durations", "reason"), [((), "after warm-up"), ((0, 0), "did not advance")])
def test_a_run_that_measured_nothing_says_so_and_fails_every_gate(durations, reason):
    run = Run(every_n_steps=1, warm_steps=1)
    assert not any(run.steps(1, *durations))
    summary = run.throughput.summary()
    assert reason in str(summary)
    assert [against_limit(metric, ">=", 0).passed for metric in summary.metrics()] == [False] * 3


def test_metrics_name_the_share_of_a_replica():
    run = Run(replicas=4)
    run.steps(0.5)
    summary = run.throughput.summary()
    assert {metric.name: (metric.value, metric.better) for metric in summary.metrics("net.")} == {
        "net.examples_per_sec": (20, "higher"),
        "net.examples_per_sec_per_replica": (5, "higher"),
        "net.median_step_time": (500, "lower"),
        "net.p95_step_time": (500, "lower"),
    }
    assert str(summary).startswith("20 examples/s (5 examples/s per replica, 4 replicas)")


def test_a_slower_run_fails_against_the_baseline():
    def metrics(seconds):
        run = Run()
        run.steps(*[seconds, 1.1 * seconds] * 100)
        return run.throughput.summary().metrics()

    baseline = {metric.name: metric for metric in metrics(1)}
    assert [against_baseline(metric, baseline).passed for metric in metrics(1.05)] == [True] * 3
    assert [against_baseline(metric, baseline).passed for metric in metrics(1.25)] == [False] * 3


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(1e-4, 10), st.integers(1, 5)), min_size=1, max_size=200))
def test_the_summary_agrees_with_numpy(calls):
    run = Run()
    for seconds, steps in calls:
        run.steps(seconds, steps=steps)
    times = [seconds / steps for seconds, steps in calls for _ in range(steps)]
    summary = run.throughput.summary()
    assert summary.examples_per_sec == pytest.approx(10 / np.mean(times))
    assert summary.median_step_seconds == pytest.approx(np.median(times), rel=5.1e-4)
    assert summary.p95_step_seconds == pytest.approx(np.percentile(times, 95), rel=5.1e-4)
    assert np.sum(summary.stretches, axis=0) == pytest.approx(run.get_totals())


def test_memory_stops_growing():
    run, generator = Run(), random.Random(0)
    sizes = []
    for _ in range(2):
        run.steps(*(generator.uniform(0.010, 0.012) for _ in range(10_000)))
        sizes.append(len(pickle.dumps(run.throughput)))
    assert sizes[1] < 1.2 * sizes[0]
    assert 32 <= len(run.throughput.summary().stretches) <= 64


def test_a_clock_that_goes_back_is_refused():
    with pytest.raises(InputError, match="went back"):
        Run().steps(-1)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"batch_size": value} for value in (0, -1, 1.5, "8", True, None)),
        *({"every_n_secs": value} for value in (0, float("nan"), float("inf"), "1")),
        {"every_n_steps": 0},
        {"every_n_steps": 1, "every_n_secs": 1},
        {"warm_steps": -1},
        {"replicas": 0},
        {"clock": 1.0},
    ],
    ids=str,
)
def test_wrong_arguments_are_named(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        Throughput(**{"batch_size": np.int64(8), **arguments})
