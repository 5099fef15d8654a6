"""Throughput in Keras's `evaluate` and `predict`, which the callback delegates here."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras

from tf_hooks import keras_backend
from tf_hooks.monitor import Monitor


class InferenceMonitor(Monitor):
    def begin_call(
        self, get_model: Callable[[], Any], step_count: int | None, *, count_examples: bool
    ) -> None:
        """On JAX the model's variables are current only right after `get_model`."""
        model = get_model()
        distribution = keras_backend.get_distribution(model)
        self._begin_training(distribution.replica_count, distribution.worker_name)
        self._get_model, self._stride = get_model, int(getattr(model, "steps_per_execution", 1))
        self._steps_left = step_count or math.inf
        self._count_examples = count_examples and not distribution.has_other_workers
        self._last_count: int | None = None

    def begin_evaluation(self) -> None:
        """Follows `begin_call`. A custom `test_step` may count something other than examples."""
        is_default = getattr(self._get_model().test_step, "__func__", None) is keras.Model.test_step
        self._last_count = 0 if is_default and self._count_examples else None

    def record_batch(self, logs: Mapping[str, Any] | None, *, has_outputs: bool) -> None:
        examples = None
        if has_outputs or not logs:  # Keras has waited only if it turned the logs into numbers
            keras_backend.wait_for_backend()
        if has_outputs and logs and self._count_examples:
            shape = getattr(keras.tree.flatten(dict(logs))[0], "shape", ())
            examples = shape[0] if shape else 1  # Keras turns an output of one element into a float
        steps = int(max(1, min(self._stride, self._steps_left)))
        self._steps_left -= steps
        if self._record_call(steps, examples) or self._steps_left <= 0:
            self._synchronize_counters()

    def end_call(self) -> None:
        self._end_training()

    def _synchronize_counters(self) -> None:
        if self._notes and (before := self._last_count) is not None:
            self._last_count = keras_backend.read_example_count(self._get_model())
            if self._last_count is not None and self._last_count > before:
                self._correct_calls([steps for _, steps, _ in self._notes], self._last_count - before)
        self._accumulate_calls()
