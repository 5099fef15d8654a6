"""Dropout that stays on in evaluation. Other randomness there, such as a sampler's, can be intended."""

from collections.abc import Callable
from typing import Any

import numpy as np

from st_fit.replay import convert_batch
from st_fit.runner import FitRunner
from st_fit.state import ms, to_array
from st_fit.trace import Array
from tierkit.mindspore_setup import use_execution_mode
from tierkit.mindspore_support.cells import disable_jit, intercept_cell_calls, list_cells
from tierkit.mindspore_support.fixed_randomness import fix_random_operators
from tierkit.models.pytree import list_leaves

_REPEAT_COUNT = 4  # a path that is rarely dropped can be kept in two calls


def find_dropout_in_evaluation(runner: FitRunner) -> str | None:
    runner.reset_model()
    network = runner.model.eval_network.set_train(False)
    network.phase = "eval"  # the name under which fit compiled it
    if not _is_random(lambda: network(*convert_batch(runner.valid[0]))):
        return None
    random_cells: list[Any] = []
    dropout_cells: list[Any] = []
    is_probing = False

    def handle_call(
        call: Callable[..., Any], cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        nonlocal is_probing

        def call_cell() -> Any:
            return call(cell, *args, **kwargs)

        count, result = len(random_cells), call_cell()
        if count == len(random_cells) and not is_probing:  # only the innermost random cells
            is_probing = True
            if _is_random(call_cell):
                random_cells.append(cell)
                dropout_cells.extend([cell] if _is_dropout(cell, args, call_cell) else [])
            is_probing = False
        return result

    with use_execution_mode("pynative"), disable_jit(), intercept_cell_calls(handle_call):
        network(*convert_batch(runner.valid[0]))
    if not dropout_cells:
        return None
    paths = {entry.cell: entry.path for entry in list_cells(runner.model.predict_network)}
    location = f"{paths.get(dropout_cells[0]) or 'the network'} ({type(dropout_cells[0]).__name__})"
    return f"dropout stays on during validation, in {location}; make it depend on self.training"


def _read_outputs(call_cell: Callable[[], Any]) -> list[Array]:
    return list(map(to_array, list_leaves(call_cell(), ms.Tensor)))


def _is_random(call_cell: Callable[[], Any]) -> bool:
    first = [array.tobytes() for array in _read_outputs(call_cell)]
    return any(
        [array.tobytes() for array in _read_outputs(call_cell)] != first for _ in range(_REPEAT_COUNT - 1)
    )


def _is_dropout(cell: Any, args: tuple[Any, ...], call_cell: Callable[[], Any]) -> bool:
    """Whether a dropout operator is its only randomness, or it gives its scaled input with zeros."""
    with fix_random_operators([cell], only_dropout=True):
        if not _is_random(call_cell):
            return True
    inputs, outputs = list(map(to_array, list_leaves(args, ms.Tensor))), _read_outputs(call_cell)
    if not inputs or len(outputs) != 1 or inputs[0].shape != outputs[0].shape:
        return False
    is_kept = outputs[0] != 0
    with np.errstate(all="ignore"):
        ratios = outputs[0][is_kept] / inputs[0][is_kept]
    return bool(np.isfinite(ratios).all() and np.allclose(ratios, ratios[:1], rtol=1e-2))
