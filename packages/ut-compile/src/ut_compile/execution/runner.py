"""Runs of one cell through a series of calls, in either mode, always from the same state."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import mindspore as ms
from mindspore import nn
from numpy.typing import NDArray

from tierkit.device_precision import measure_device_precision
from tierkit.mindspore_setup import use_execution_mode
from tierkit.mindspore_support import private_api
from tierkit.mindspore_support.cells import disable_jit
from tierkit.mindspore_support.tensors import get_dtype_name, view_tensor, write_tensor
from tierkit.models.pytree import find_leaves
from ut_compile.execution.arguments import (
    Arguments,
    call_with_arguments,
    copy_inputs,
    is_float,
    list_keywords,
    list_tensors,
    list_values,
    to_value,
)
from ut_compile.execution.gradient_cells import (
    GradientCell,
    OutputShapes,
    RandomProjectionLoss,
    list_float_shapes,
)
from ut_compile.execution.snapshot import Snapshot
from ut_compile.execution.watchdog import Watchdog
from ut_compile.numerics.values import TOLERANCES, Value, ValueKey

ArrayTransform = Callable[[NDArray[Any]], NDArray[Any]]
RunModifier = Callable[[list[Arguments]], list[Arguments]]
"""Called before a run with the arguments of its calls. It may change the cell, and returns those to use."""
_MODE_NAMES = {"graph": "graph", "pynative": "PyNative"}


@dataclass
class RunRecord:
    values: dict[ValueKey, Value] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    compiled: list[bool] = field(default_factory=list)
    """For each call, whether it started a compilation."""
    shapes: list[OutputShapes] = field(default_factory=list)
    used_host_generator: bool = False
    """Whether the second call drew from a generator of Python's or NumPy's."""


class CallError(Exception):
    """The net raised an error."""

    def __init__(self, error: BaseException, mode: str, run: RunRecord, *, is_compile_error: bool):
        self.error = error
        self.mode = mode
        self.call = len(run.seconds)
        self.is_compile_error = is_compile_error


class CellRunner:
    """A cell, its calls and its present state. With `shapes`, each call also takes gradients.

    With `is_as_written`, the mode "graph" compiles only the cell's `@jit` functions.
    """

    def __init__(
        self,
        cell: nn.Cell,
        calls_arguments: Sequence[Arguments],
        watchdog: Watchdog,
        seed: int,
        shapes: OutputShapes | None = None,
        start: Snapshot | None = None,
        *,
        is_as_written: bool = False,
    ):
        self.is_as_written = is_as_written
        self.cell = cell
        self.calls_arguments = list(calls_arguments)
        self.watchdog = watchdog
        self.seed = seed
        self.shapes = shapes
        self.start = start or Snapshot(cell, calls_arguments)
        self._target = cell
        self._sources: list[str] = []
        if shapes is not None:
            positions, weights = find_differentiable(cell, self.calls_arguments[0])
            self._sources = [*(f"input {position}" for position in positions), *weights]
            self.loss = RandomProjectionLoss(cell, list_keywords(self.calls_arguments[0]), shapes, seed)
            self._target = GradientCell(self.loss, positions, list(weights.values()))
            self._copy_compile_settings(cell)
        # The graph of a `@jit` method belongs to the method's cell.
        owners = [self._target, *(self.start.cells if is_as_written else ())]
        self._caches = list(map(private_api.GraphCache, dict.fromkeys(owners)))

    def derive_runner(
        self, calls_arguments: Sequence[Arguments], shapes: OutputShapes | None, start: Snapshot | None
    ) -> "CellRunner":
        return CellRunner(
            self.cell,
            calls_arguments,
            self.watchdog,
            self.seed,
            shapes,
            start,
            is_as_written=self.is_as_written,
        )

    @property
    def precision(self) -> str:
        """The narrowest floating-point type in the net, or in the device's products."""
        tensors = (*self.cell.get_parameters(), *list_tensors(self.calls_arguments))
        names = {*map(get_dtype_name, tensors), *map(private_api.get_reduced_precision, self.start.cells)}
        if measure_device_precision().max_tolerance:  # HF32 and TF32 have float16's mantissa
            names.add("float16")
        return max(
            (name for name in TOLERANCES if name in names), key=TOLERANCES.__getitem__, default="float32"
        )

    def __enter__(self) -> "CellRunner":
        return self

    def __exit__(self, *_error: object) -> None:
        for cache in self._caches:
            cache.release_graphs()
        self.start.restore_state()

    @contextlib.contextmanager
    def patch_cells(self, patch: Callable[[list[nn.Cell]], Any]) -> Iterator["CellRunner"]:
        """The same calls, recompiled under a context manager that changes the cells."""
        self.start.restore_state()
        try:
            with (
                patch(self.start.cells),
                self.derive_runner(self.calls_arguments, self.shapes, None) as runner,
            ):
                yield runner
        finally:
            self.start.restore_state()

    def run(
        self,
        mode: str,
        *,
        advance_generators: bool = False,
        perturbation: ArrayTransform | None = None,
        backward_only: bool = False,
        modify_run: RunModifier = list,
    ) -> RunRecord:
        """Make the calls. `advance_generators` leaves the random generators unrestored.

        `perturbation` changes the weights and inputs, or with `backward_only` just the gradients of the
        outputs.
        """
        self.start.restore_state(include_generators=not advance_generators)
        for cache in self._caches:
            cache.attach_to_cell()
        output_weights = self.loss.output_weights if self.shapes is not None else ()
        saved = [view_tensor(output_weight).copy() for output_weight in output_weights]
        calls_arguments = modify_run(self.calls_arguments)
        if perturbation:
            for tensor in output_weights if backward_only else filter(is_float, self.cell.trainable_params()):
                write_tensor(tensor, perturbation(view_tensor(tensor)))
            calls_arguments = calls_arguments if backward_only else copy_inputs(calls_arguments, perturbation)
        try:
            return self._run_calls(mode, calls_arguments)
        finally:
            for output_weight, values in zip(output_weights if perturbation else (), saved, strict=False):
                write_tensor(output_weight, values)

    def align_state(self, *runs: RunRecord) -> None:
        """Give each run the state that only the others have changed, at its initial value."""
        for key in {key for run in runs for key in run.values if key.part == "state"}:
            for run in runs:
                run.values.setdefault(key, self.start.get_initial_value(key.name))

    def _run_calls(self, mode: str, calls_arguments: Sequence[Arguments]) -> RunRecord:
        run = RunRecord()
        what = "the forward pass" if self.shapes is None else "the gradients"
        stage = f"running {what} of {type(self.cell).__name__} in {_MODE_NAMES[mode]} mode"
        with enter_mode(mode, is_as_written=self.is_as_written), private_api.record_compilations() as started:
            for call, arguments in enumerate(calls_arguments):
                inputs = copy_inputs(arguments if self.shapes is None else tuple(list_values(arguments)))
                if call == min(1, len(calls_arguments) - 1):  # the first call compiles, which may draw
                    position = self.start.serialize_generators()
                graphs, compilations = sum(map(len, self._caches)), len(started)
                try:
                    with self.watchdog.guard_call(stage):
                        begin = time.perf_counter()
                        result = call_with_arguments(self._target, inputs)
                        private_api.synchronize_operators()
                        seconds = time.perf_counter() - begin
                        values = self._read_values(result, call)
                except (Exception, SystemExit) as error:
                    private_api.reset_executor()
                    is_compile_error = len(started) > compilations and sum(map(len, self._caches)) == graphs
                    raise CallError(error, mode, run, is_compile_error=is_compile_error) from None
                run.seconds.append(seconds)
                run.values.update(values)
                run.shapes.append(dict(list_float_shapes(result)))
                run.compiled.append(len(started) > compilations)
                if call == min(1, len(calls_arguments) - 1):
                    run.used_host_generator = self.start.serialize_generators() != position
        run.values.update(
            (ValueKey("state", len(calls_arguments), name), now)
            for name, now in self.start.get_changed_state().items()
        )
        return run

    def _read_values(self, result: Any, call: int) -> dict[ValueKey, Value]:
        outputs, gradients = (result, ()) if self.shapes is None else result
        values = {
            ValueKey("outputs", call, location): to_value(item) for location, item in find_leaves(outputs)
        }
        for name, (_, gradient) in zip(self._sources, find_leaves(gradients), strict=True):
            values[ValueKey("gradients", call, name)] = to_value(gradient)
        return values

    def _copy_compile_settings(self, cell: nn.Cell) -> None:
        """The compiler reads these settings from the outermost cell only."""
        self._target.phase = cell.phase
        self._target.add_flags(training=cell.training)
        if cell.get_inputs():
            self._target.set_inputs(*cell.get_inputs())
        private_api.copy_jit_config(cell, self._target)


@contextlib.contextmanager
def enter_mode(mode: str, *, is_as_written: bool = False) -> Iterator[None]:
    """PyNative mode is the reference, so there even `@jit` functions run eagerly."""
    with (
        use_execution_mode("pynative" if is_as_written else mode),
        mock.patch.dict(os.environ, MS_JIT="1") if mode == "graph" else disable_jit(),
    ):
        yield


def find_differentiable(
    cell: nn.Cell, arguments: Arguments
) -> tuple[tuple[int, ...], dict[str, ms.Parameter]]:
    """The positions of the inputs, and the parameters by name, that have gradients."""
    positions = tuple(
        position
        for position, value in enumerate(list_values(arguments))
        if is_float(value) and not isinstance(value, ms.Parameter) and not value.const_arg
    )
    parameters = cell.parameters_and_names()
    return positions, {name: found for name, found in parameters if found.requires_grad and is_float(found)}


def get_output_shapes(forward: RunRecord, calls: Sequence[int]) -> OutputShapes:
    """The output shapes that these calls of a forward run have in common."""
    first, *others = (forward.shapes[call] for call in calls)
    shared = (output_path for output_path in first if all(output_path in other for other in others))
    return {
        output_path: first[output_path] if all(o[output_path] == first[output_path] for o in others) else None
        for output_path in shared
    }
