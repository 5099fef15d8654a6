"""Fits and plain loops of one model that all start from the same state."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from st_fit.recording import record_fit
from st_fit.state import (
    PythonState,
    list_changed_numbers,
    list_model_cells,
    ms,
    read_checkpoint,
    read_state,
    write_state,
)
from st_fit.trace import Batch, Plan, Trace
from tierkit.errors import NotCheckedError
from tierkit.mindspore_setup import find_missing_kernel
from tierkit.mindspore_support import private_api
from tierkit.mindspore_support.fixed_randomness import fix_random_operators


class FitError(Exception):
    """`Model.fit` raised its `__cause__`."""


class FitRunner:
    def __init__(self, model: Any, train: list[Batch], valid: list[Batch], plan: Plan, directory: Path):
        self.model, self.train, self.valid, self.plan = model, train, valid, plan
        self.start = read_state(model)
        self._directory = directory
        self._checkpoint = directory / "resume.ckpt"
        self._python_start = PythonState(model)
        self._python_at_checkpoint: PythonState | None = None
        self.unsaved_names: list[str] = []
        """The Python numbers that had changed when the last checkpoint was saved."""

    def reset_model(self) -> None:
        write_state(self.model, self.start)
        self._python_start.restore_state()

    @contextlib.contextmanager
    def fix_randomness(self) -> Iterator["FitRunner"]:
        """A runner in which dropout and the other random operators are deterministic."""
        self.reset_model()
        cells = list_model_cells(self.model)
        with fix_random_operators(cells), private_api.use_separate_graphs(cells):
            yield FitRunner(self.model, self.train, self.valid, self.plan, self._directory)

    def fit_from_start(self, callbacks: Sequence[Any] = ()) -> Trace:
        """It saves a checkpoint before the last epoch."""
        originals = [dict(vars(callback)) for callback in callbacks]

        def save_checkpoint(context: Any) -> None:
            if context.original_args().cur_epoch_num == self.plan.epochs - 1:
                ms.save_checkpoint(self.model.train_network, str(self._checkpoint))
                self._python_at_checkpoint = PythonState(self.model)
                changes = self._python_start.list_changes()
                self.unsaved_names = changes + list_changed_numbers(zip(callbacks, originals, strict=True))

        self.reset_model()
        self._python_at_checkpoint = None
        saver = ms.train.LambdaCallback(on_train_epoch_end=save_checkpoint)
        return self._run_fit(self.train, self.plan, [*callbacks, saver])

    def resume_fit(self, trace: Trace, callbacks: Sequence[Any] = ()) -> Trace:
        """Run the last epoch again from the checkpoint, in a fit that would go on unless told to stop."""
        assert self._python_at_checkpoint
        # What the checkpoint lacks goes back to its start, as in a new process. Random streams go on.
        write_state(self.model, self.start | read_checkpoint(str(self._checkpoint)))
        self._python_at_checkpoint.restore_state()
        self._python_start.restore_state(include_generators=False)
        last = self.plan.epochs
        batch_index = (last - 1) * trace.steps_per_epoch % len(self.train)
        frequency = self.plan.valid_frequency if callbacks else []  # only a callback can act on metrics
        plan = replace(
            self.plan, epochs=last + 1, initial_epoch=last - 1, stop_after=last, valid_frequency=frequency
        )
        return self._run_fit(self.train[batch_index:] + self.train[:batch_index], plan, callbacks)

    @property
    def has_checkpoint(self) -> bool:
        return self._python_at_checkpoint is not None

    def _run_fit(self, train: list[Batch], plan: Plan, callbacks: Sequence[Any]) -> Trace:
        with contextlib.ExitStack() as stack:
            for callback in callbacks:
                stack.enter_context(mock.patch.dict(vars(callback)))
                private_api.redirect_checkpoints(callback, self._directory)
            try:
                return record_fit(private_api.copy_model(self.model), train, self.valid, plan, callbacks)
            except Exception as error:
                if kernel := find_missing_kernel(error):
                    device = ms.get_context("device_target")
                    raise NotCheckedError(f"{device} has no kernel for {kernel}") from error
                first_line = str(error).strip().partition("\n")[0]
                raise FitError(f"{type(error).__name__}: {first_line}") from error
