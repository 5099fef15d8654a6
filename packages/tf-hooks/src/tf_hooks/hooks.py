"""Hooks for `tf.compat.v1` monitored sessions."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.loggers import BenchmarkFileLogger, Loggers, as_loggers
from tf_hooks.monitor import Monitor, distribute_evenly
from tierkit.errors import InputError
from tierkit.system.files import StrPath
from tierkit.throughput import Clock, Interval, validate_count, validate_seconds

_train = tf.compat.v1.train
# So many runs in a row must advance the global step alike before it goes unread between synchronizations.
_STEADY_RUNS = 3
_UNKNOWN = object()


class ExamplesPerSecondHook(Monitor, _train.SessionRunHook):  # type: ignore[name-defined]
    """Logs a session's throughput. `Monitor` describes the arguments that it shares with its siblings.

    Steps are counted by the global step, which is read after a run and never within it. Runs with other
    fetches that leave it unchanged are taken for validation and left out, unless `time_every_run` is set.
    """

    def __init__(
        self,
        batch_size: int,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        warm_steps: int = 0,
        metric_logger: Loggers | None = None,
        *,
        time_every_run: bool = False,
        replicas: int | None = None,
        clock: Clock = time.perf_counter,
    ):
        super().__init__(
            batch_size, every_n_steps, every_n_secs, warm_steps, metric_logger, replicas=replicas, clock=clock
        )
        self.current_examples_per_sec_list: list[float] = []
        self._time_every_run = time_every_run
        self._is_running = False
        self._reset_session_state()

    def begin(self) -> None:
        self._step_tensor = _get_global_step_tensor(self)
        self._replicas = tf.distribute.get_strategy().num_replicas_in_sync
        self._reset_session_state()

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._reset_session_state()  # also called on recovery, when the global step goes back to a checkpoint

    def before_run(self, run_context: Any) -> None:
        fetches = run_context.original_args.fetches
        if fetches is not self._single_fetch or self._is_running:
            self._prepare_run(run_context.session, fetches)
        self._is_running = True

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._is_running = False
        if self._record_call(self._stride) or self._steady_runs < _STEADY_RUNS:
            self._synchronize_counters()

    def end(self, session: Any) -> None:
        self._end_training()
        self._reset_session_state()

    def _reset_session_state(self) -> None:
        self._read_step: Callable[[], int] | None = None
        self._single_fetch = _UNKNOWN
        self._fetches: list[Any] = []
        self._training_fetches: list[Any] = []
        self._is_running = False
        self._stride = self._steady_runs = 0
        self._is_irregular = False

    def _prepare_run(self, session: Any, fetches: Any) -> None:
        """Get ready for a run that may differ from the last."""
        if self._read_step is None:
            self._begin_training(self._replicas)
            self._read_step = session.make_callable(self._step_tensor)
            self._global_step = int(self._read_step())
        elif self._is_running:  # the last run raised, perhaps after it had advanced the step
            self._synchronize_counters()
            self._global_step = int(self._read_step())
            self._throughput.start()
        if isinstance(fetches, list | tuple) and _are_the_same(fetches, self._fetches):
            return  # as in most loops; flattening would be most of this hook's cost
        flat = tf.nest.flatten(fetches)
        if not _are_the_same(flat, self._fetches):
            self._synchronize_counters()
            self._fetches, self._steady_runs = flat, 0
            self._single_fetch = _UNKNOWN if tf.nest.is_nested(fetches) else fetches

    def _synchronize_counters(self) -> None:
        if not self._notes or self._read_step is None:
            self._accumulate_calls()
            return
        try:
            step, runs = int(self._read_step()), len(self._notes)
        except tf.errors.OpError:  # an exception has closed the session, and hooks are not told of that
            self._accumulate_calls()
            return
        if self._is_running:  # steps beyond those recorded belong to a run that raised
            step = min(step, self._global_step + runs * self._stride)
        advance = step - self._global_step
        if advance == runs * self._stride > 0:
            self._steady_runs += not self._is_irregular
        else:
            self._is_irregular |= self._steady_runs >= _STEADY_RUNS
            self._stride, self._steady_runs = max(advance, 0) // runs, 0
            self._correct_calls(distribute_evenly(max(advance, 0), runs))
        self._accumulate_calls()
        self._global_step = step
        if advance > 0:
            self._training_fetches = self._fetches
        # Training's own fetches leave the step unchanged while they accumulate gradients.
        elif advance < 0 or not (
            self._time_every_run or _are_the_same(self._fetches, self._training_fetches)
        ):
            self._throughput.start()

    def _log_interval(self, interval: Interval) -> None:
        self.current_examples_per_sec_list.append(interval.current_examples_per_sec)
        super()._log_interval(interval)


class LoggingMetricHook(_train.SessionRunHook):  # type: ignore[name-defined]
    """Logs scalar tensors as metrics: in the first run, and then every so many runs or seconds.

    Args:
        tensors: Tensors or their names, or a dict from metric names to either.
        log_dir: A directory for `metric.log`. Give this or `metric_logger`.
        metric_logger: An object with `log_metric`, or a list of them.
        every_n_iter: The number of runs between logs.
        every_n_secs: The seconds between logs. Give this or `every_n_iter`, or only `at_end`.
        at_end: Evaluate and log the tensors once more when the session ends.
        clock: A monotonic clock in seconds.

    Raises:
        ValueError: An argument is wrong.
    """

    def __init__(
        self,
        tensors: Mapping[str, Any] | Iterable[Any],
        log_dir: StrPath | None = None,
        metric_logger: Loggers | None = None,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        *,
        clock: Clock = time.perf_counter,
    ):
        intervals = (every_n_iter is not None) + (every_n_secs is not None)
        if intervals == 2 or not (intervals or at_end):
            raise InputError("give exactly one of every_n_iter and every_n_secs, or only at_end")
        if (log_dir is None) == (metric_logger is None):
            raise InputError("give exactly one of log_dir and metric_logger")
        self._every_n_iter = None if every_n_iter is None else validate_count("every_n_iter", every_n_iter)
        self._every_n_secs = None if every_n_secs is None else validate_seconds("every_n_secs", every_n_secs)
        self._named = _index_by_name(tensors)
        self._loggers = as_loggers(metric_logger if log_dir is None else BenchmarkFileLogger(log_dir))
        self._at_end = at_end
        self._clock = clock

    def begin(self) -> None:
        self._step_tensor = _get_global_step_tensor(self)
        self._tensors = {name: _find_tensor(tensor) for name, tensor in self._named.items()}
        self._runs = 0
        self._logged_at = 0.0

    def before_run(self, run_context: Any) -> Any:
        if self._every_n_iter:
            is_due = self._runs % self._every_n_iter == 0
        elif self._every_n_secs:
            is_due = self._runs == 0 or self._clock() >= self._logged_at + self._every_n_secs
        else:
            is_due = False
        return _train.SessionRunArgs(self._tensors) if is_due else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._runs += 1
        if run_values.results is not None:
            self._log(run_context.session, run_values.results)

    def end(self, session: Any) -> None:
        if self._at_end:
            self._log(session, session.run(self._tensors))

    def _log(self, session: Any, values: Mapping[str, Any]) -> None:
        self._logged_at = self._clock()
        step = int(session.run(self._step_tensor))  # fetched with the values, it would race with its update
        for name in self._tensors:
            for logger in self._loggers:
                logger.log_metric(name, values[name], global_step=step)


def _get_global_step_tensor(hook: object) -> Any:
    step = _train.get_global_step()
    if step is None:
        raise RuntimeError(
            f"{type(hook).__name__} needs a global step: "
            "call tf.compat.v1.train.get_or_create_global_step() before the session is created"
        )
    return tf.compat.v1.get_default_graph().as_graph_element(step)


def _are_the_same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    # Not ==, which on variables builds an operation.
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _index_by_name(tensors: Any) -> dict[str, Any]:
    if isinstance(tensors, Mapping):
        named = {name: tensors[name] for name in sorted(tensors)}
    else:
        listed = [tensors] if isinstance(tensors, str) or tf.is_tensor(tensors) else tensors or ()
        named = {getattr(tensor, "name", tensor): tensor for tensor in listed}
    if not named:
        raise InputError("tensors is empty, so nothing would be logged")
    return named


def _find_tensor(tensor: Any) -> Any:
    name = f"{tensor}:0" if isinstance(tensor, str) and ":" not in tensor else tensor
    try:
        element = tf.compat.v1.get_default_graph().as_graph_element(name, allow_operation=False)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"cannot log {tensor!r}: the session's graph has no such tensor") from None
    if element.dtype == tf.resource:
        raise InputError(f"cannot log {tensor!r}, which is a variable's handle: give the variable itself")
    return element
