"""Whether the weights move because of the data. Weight decay moves them without any gradient."""

import numpy as np

from st_fit.promises import format_names
from st_fit.replay import convert_batch
from st_fit.report import Verdict
from st_fit.runner import FitRunner
from st_fit.state import list_optimizer_state_names, read_state
from st_fit.trace import Batch, State, Trace, list_changed_names

_SHORT_STEP_COUNT = 2  # a warm-up can start at a learning rate of 0


def check_gradients(runner: FitRunner, trace: Trace) -> Verdict | None:
    """The broken verdict, if training on other inputs gives the same weights to the bit."""

    # An optimizer that steps by the gradient's sign shows the data only in its own state.
    names = {*trace.weight_names, *list_optimizer_state_names(runner.model)}

    def train_weights(batches: list[Batch]) -> State:
        runner.reset_model()
        network = runner.model.train_network.set_train(True)
        for batch in batches:
            network(*convert_batch(batch))
        return {name: array for name, array in read_state(runner.model).items() if name in names}

    all_batches = trace.list_expected_batches()
    for batches in (all_batches[:_SHORT_STEP_COUNT], all_batches):
        weights = train_weights(batches)
        if list_changed_names(weights, train_weights(list(map(_derive_other_batch, batches)))):
            return None
    moved_names = [name for name in list_changed_names(weights, runner.start) if name in trace.weight_names]
    if not moved_names:  # only a callback makes it learn
        return None
    return Verdict(
        "learning",
        "broken",
        f"{format_names(moved_names)} move alike on any data, "
        "as by weight decay alone, so their gradients are "
        "zero: look for stop_gradient, asnumpy or a rounding operator between the weights and the loss",
    )


def _derive_other_batch(batch: Batch) -> Batch:
    """Valid values, in another pairing: floats shrink towards 0.5, and the first column is rotated."""
    first = np.roll(batch[0], 1, tuple({0, batch[0].ndim - 1})) if batch[0].ndim else batch[0]
    return tuple(
        np.asarray(column * 0.75 + 0.125, column.dtype)
        if column.dtype.kind == "f" and np.any(column % 1)
        else column
        for column in (first, *batch[1:])
    )
