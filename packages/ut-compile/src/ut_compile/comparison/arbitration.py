"""A finite difference that decides which mode's gradient is wrong."""

from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from tierkit.mindspore_support.tensors import view_tensor, write_tensor
from ut_compile.comparison.modes import Arbitration, Outcome
from ut_compile.execution.arguments import Arguments, list_values
from ut_compile.execution.runner import CellRunner, RunRecord
from ut_compile.numerics.values import ValueKey

_RELATIVE_STEPS = (1e-2, 3e-3, 3e-2, 1e-3)  # no one size suits both kinks and rounding
_MIN_AGREEING_STEP_COUNT = 2
_MAX_ERROR_FRACTION = 0.2  # of the distance between the modes


def arbitrate_gradients(
    runner: CellRunner, reference: RunRecord, actual: RunRecord, outcome: Outcome
) -> Outcome:
    """Add the wrong mode to `outcome`, if only gradients differ and the finite difference is clear."""
    keys = [difference.key for difference in outcome.differences]
    if not keys or outcome.is_random or any(key.part != "gradients" for key in keys):
        return outcome
    key = max(outcome.differences, key=lambda difference: difference.size).key
    gradients = {"graph": actual.values[key].array, "pynative": reference.values[key].array}
    direction = gradients["graph"].astype(np.float64) - gradients["pynative"]
    if not 0 < (distance := float(np.linalg.norm(direction))) < np.inf:
        return outcome
    direction /= distance
    derivatives = {mode: float((gradient * direction).sum()) for mode, gradient in gradients.items()}
    votes: list[str] = []
    for step in _RELATIVE_STEPS:
        estimate = _estimate_derivative(runner, key, direction, step)
        votes += [
            mode
            for mode, value in derivatives.items()
            if abs(estimate - value) < _MAX_ERROR_FRACTION * distance
        ]
        if len(votes) == _MIN_AGREEING_STEP_COUNT and len(set(votes)) == 1:
            text = (
                f"the derivative along the difference is {derivatives['graph']:.4g} in graph mode, "
                f"{derivatives['pynative']:.4g} in PyNative mode, and {estimate:.4g} by a finite difference"
            )
            return replace(
                outcome, arbitration=Arbitration("pynative" if "graph" in votes else "graph", text)
            )
    return outcome


def _estimate_derivative(
    runner: CellRunner, key: ValueKey, direction: NDArray[Any], relative_step: float
) -> float:
    runner.start.restore_state()
    parameter = dict(runner.cell.parameters_and_names()).get(key.name)
    position = -1 if parameter is not None else int(key.name.removeprefix("input "))
    tensor = parameter if parameter is not None else list_values(runner.calls_arguments[key.call])[position]
    origin = view_tensor(tensor).astype(np.float64)
    step = relative_step * (float(np.sqrt(np.mean(origin**2))) or 1.0) * min(origin.size**0.5, 10)

    def compute_loss(sign: int) -> float:
        moved = origin + sign * step * direction

        def move_tensor(calls_arguments: list[Arguments]) -> list[Arguments]:
            values = list_values(calls_arguments[key.call])
            if parameter is not None:
                write_tensor(parameter, moved)
            else:
                values[position] = ms.Tensor(moved, tensor.dtype)
            return [*calls_arguments[: key.call], tuple(values)]

        values = runner.run("pynative", modify_run=move_tensor).values
        return runner.loss.compute_on_host(
            [value.array for name, value in values.items() if (name.part, name.call) == ("outputs", key.call)]
        )

    return (compute_loss(1) - compute_loss(-1)) / (2 * step)
