"""The metrics that every suite records, each with a tolerance that suits it."""

import resource
import time
from collections.abc import Callable

from tierkit.gates import Metric

_TIME_TOLERANCE = 0.3  # with the noise allowance it stays below a slowdown of 1.5 times
MEMORY_TOLERANCE = 0.15
# Another order of summation changes a rounding error severalfold, and a fault changes it by far more.
_ERROR_TOLERANCE, _ERROR_FLOOR = 3.0, 1e-6


def create_time_metric(name: str, seconds: list[float]) -> Metric:
    """The least of the repeats, since other processes can only add to a time."""
    return Metric(name, 1000 * min(seconds), "ms", "lower", tolerance=_TIME_TOLERANCE)


def measure_time(name: str, function: Callable[[], object], duration: float = 1.0) -> Metric:
    """Repeat `function` for `duration` seconds, after one call that is not timed."""
    function()
    seconds: list[float] = []
    while sum(seconds) < duration or len(seconds) < 3:
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return create_time_metric(name, seconds)


def create_error_metric(name: str, relative_error: float) -> Metric:
    return Metric(
        name, relative_error, "", "lower", tolerance=_ERROR_TOLERANCE, absolute_tolerance=_ERROR_FLOOR
    )


def measure_peak_memory(name: str) -> Metric:
    """Of this process so far, so it compares only between runs of the same tests."""
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return Metric(name, megabytes, "MB", "lower", tolerance=MEMORY_TOLERANCE)
