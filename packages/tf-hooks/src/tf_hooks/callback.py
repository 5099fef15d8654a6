"""Throughput in Keras 3's `fit`, `evaluate` and `predict`, on any backend.

Callbacks are told neither the size of a batch nor how many steps an execution really ran. Two of Keras's
own counters know: the weight of the loss's running mean, and the optimizer's iterations.
"""

import math
import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import keras

from tf_hooks import keras_backend
from tf_hooks.inference import InferenceMonitor
from tf_hooks.loggers import Loggers, log
from tf_hooks.monitor import Monitor
from tf_hooks.wall_time import FitSummary, WallTime
from tierkit.errors import InputError
from tierkit.throughput import Clock, Summary

Logs = dict[str, Any] | None
_RATE_KEY = "examples_per_sec"


class ExamplesPerSecondCallback(Monitor, keras.callbacks.Callback):
    """Logs the throughput of `fit`, `evaluate` and `predict`. `Monitor` describes the arguments that it
    shares with its siblings.

    Examples are counted as Keras counts them, by the first axis of the first input, so short batches are
    right. Where that axis is not the batch, `count_examples=False` takes every batch for `batch_size`.
    """

    def __init__(
        self,
        batch_size: int,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        warm_steps: int = 0,
        metric_logger: Loggers | None = None,
        *,
        count_examples: bool = True,
        replicas: int | None = None,
        clock: Clock = time.perf_counter,
    ):
        arguments = batch_size, every_n_steps, every_n_secs, warm_steps, metric_logger
        super().__init__(*arguments, replicas=replicas, clock=clock)
        keras.callbacks.Callback.__init__(self)
        self._count_examples, self._has_example_counter = count_examples, False
        self._wall_time = WallTime()
        self._inference_monitors = {
            method: InferenceMonitor(*arguments, replicas=replicas, clock=clock)
            for method in ("evaluate", "predict")
        }
        for method, monitor in self._inference_monitors.items():
            monitor.name_prefix = f"{method}_"
        self._default_method: str | None = None
        self._fit_params: Any = None  # Keras gives each call of fit, evaluate or predict new `params`
        self._is_in_fit = False

    def summary(self, method: Literal["fit", "evaluate", "predict"] | None = None) -> Summary:
        """The figures of one method's calls so far. The default is `fit` if it ran, else the last other."""
        name = method or self._default_method or "fit"
        if name == "fit":
            return FitSummary(**vars(super().summary()), wall_seconds=dict(self._wall_time.seconds))
        if name not in self._inference_monitors:
            raise InputError(f"method must be 'fit', 'evaluate' or 'predict', not {method!r}")
        return self._inference_monitors[name].summary()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count the block as validation, as when another callback validates within an epoch."""
        activity = self._wall_time.activity
        self._switch_activity("in_validation")
        with super().paused():
            yield
            self._examples = self._read_examples()
        self._switch_activity(activity)

    def on_train_begin(self, logs: Logs = None) -> None:
        distribution = keras_backend.get_distribution(self.model)
        self._begin_training(distribution.replica_count, distribution.worker_name)
        self._replica_count = distribution.replica_count
        self._stride = int(self.model.steps_per_execution)
        self._epoch_steps = (self.params or {}).get("steps") or math.inf
        # A read would wait for the other workers, which synchronize at other steps.
        self._has_example_counter = self._count_examples and not distribution.has_other_workers
        self._largest_batch: float = self._throughput.batch_size
        self._is_first_call = self._is_in_fit = True
        self._default_method, self._fit_params, self._wall_time.activity = "fit", self.params, None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._steps_left_in_epoch = epoch, self._epoch_steps
        self._is_resuming = True
        self._epoch_start_totals = self._throughput.get_totals()
        self._epoch_rate: float | None = None

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # Here and not sooner: other callbacks may restore a checkpoint or validate in the hooks before.
        if self._is_resuming:
            self._resume_timing()
        if self._wall_time.activity:
            self._wall_time.switch_activity("in_steps", self._clock())
        elif self._throughput.is_warm:
            self._wall_time.switch_activity("between_steps", self._throughput.step_start_time or 0.0)
            self._wall_time.switch_activity("in_steps", self._clock())

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not logs:  # otherwise Keras has waited, to turn them into numbers
            keras_backend.wait_for_backend()
        self._steps_left_in_epoch -= self._stride
        must_synchronize = self._record_call(self._stride) or self._steps_left_in_epoch <= 0
        if self._wall_time.activity:
            self._wall_time.switch_activity("between_steps", self._notes[-1][0])
        if must_synchronize:
            self._synchronize_counters()
        if logs is not None and self._epoch_rate:
            logs[_RATE_KEY] = self._epoch_rate

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._end_steps()
        if logs is not None:  # in every epoch, so that History's lists have one length
            logs[_RATE_KEY] = self._epoch_rate or math.nan

    def on_train_end(self, logs: Logs = None) -> None:
        self._switch_activity(None)
        self._is_in_fit = False
        self._end_training()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._is_validating = self._is_in_fit and self.params is self._fit_params
        if self._is_validating:
            self._end_steps()  # validation is about to reset the count of examples
            self._switch_activity("in_validation")
            self._is_resuming = True
        else:
            self._begin_inference("evaluate").begin_evaluation()

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self._is_validating:
            self._inference_monitors["evaluate"].record_batch(logs, has_outputs=False)

    def on_test_end(self, logs: Logs = None) -> None:
        if self._is_validating:
            self._switch_activity("between_epochs")
            return
        self._inference_monitors["evaluate"].end_call()
        if logs is not None and (rate := self.summary("evaluate").examples_per_sec):
            logs[_RATE_KEY] = rate

    def on_predict_begin(self, logs: Logs = None) -> None:
        self._begin_inference("predict")

    def on_predict_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._inference_monitors["predict"].record_batch(logs, has_outputs=True)

    def on_predict_end(self, logs: Logs = None) -> None:
        self._inference_monitors["predict"].end_call()

    def _begin_inference(self, method: str) -> InferenceMonitor:
        monitor, step_count = self._inference_monitors[method], (self.params or {}).get("steps")
        monitor.begin_call(lambda: self.model, step_count, count_examples=self._count_examples)
        self._default_method = "fit" if self._default_method == "fit" else method
        return monitor

    def _switch_activity(self, activity: str | None) -> None:
        if self._wall_time.activity:
            self._wall_time.switch_activity(activity, self._clock())

    def _end_steps(self) -> None:
        """Only now is it known that the time since the last step lies between epochs."""
        self._synchronize_counters()
        if self._wall_time.activity == "between_steps":
            self._wall_time.activity = "between_epochs"

    def _resume_timing(self) -> None:
        self._is_resuming = False
        self._iteration_count, self._examples = (
            keras_backend.read_iteration_count(self.model),
            self._read_examples(),
        )
        if self._is_first_call:
            earlier_steps = self._epoch * self._epoch_steps if self._epoch_steps < math.inf else 0
            self._global_step = self._iteration_count or max(int(earlier_steps), self._global_step)
        self._throughput.start()

    def _synchronize_counters(self) -> None:
        if calls := len(self._notes):
            examples = self._read_new_example_count(calls * self._stride)
            earlier = [self._stride] * (calls - 1)
            self._correct_calls([*earlier, self._count_last_call_steps(sum(earlier), examples)], examples)
            self._is_first_call = False
            self._accumulate_calls()
            _, epoch_examples, seconds = map(
                operator.sub, self._throughput.get_totals(), self._epoch_start_totals
            )
            self._epoch_rate = epoch_examples / seconds if seconds else None

    def _read_examples(self) -> int | None:
        return keras_backend.read_example_count(self.model) if self._has_example_counter else None

    def _read_new_example_count(self, max_step_count: int) -> int | None:
        """The examples since the last read, or None if the counter cannot tell."""
        before, self._examples = self._examples, self._read_examples()
        if before is None or self._examples is None:
            return None
        examples = self._examples - before
        if self._is_first_call:
            self._validate_counter(examples, max_step_count)
        # A callback that calls `evaluate` resets the counter without notice.
        is_plausible = self._has_example_counter and 0 < examples <= max_step_count * self._largest_batch
        return examples if is_plausible else None

    def _validate_counter(self, examples: int, max_step_count: int) -> None:
        batch_size = self._throughput.batch_size
        if getattr(self.model.train_step, "__func__", None) is not keras.Model.train_step:
            # A custom step may count nothing, one for each replica, or tokens.
            if not max_step_count * self._replica_count < examples <= max_step_count * batch_size:
                self._has_example_counter = False
        elif examples > max_step_count * batch_size:
            self._largest_batch = math.inf
            log.warning(
                "batch_size is %d, but Keras counts %d examples in a step; its count is used",
                batch_size,
                examples // max_step_count,
            )

    def _count_last_call_steps(self, earlier_steps: int, examples: int | None) -> int:
        """An execution stops short where the data ends, but runs past `steps_per_epoch` if it can."""
        if self._stride == 1:
            return 1
        before, self._iteration_count = self._iteration_count, keras_backend.read_iteration_count(self.model)
        # Both are lower bounds: an optimizer may skip a step, and a batch may be short.
        at_least = max(self._iteration_count - before, math.ceil((examples or 0) / self._largest_batch))
        if at_least > earlier_steps:
            return min(at_least - earlier_steps, self._stride)
        return max(1, self._stride + int(min(0, self._steps_left_in_epoch)))
