"""Doing again, without `fit`, what a fit did: the plain loops that it is compared with."""

import copy
from collections.abc import Mapping
from typing import Any

from st_fit.outcomes import Outcome, build_metrics_outcome, build_training_outcome
from st_fit.recording import extract_loss
from st_fit.state import ms, read_state, write_state
from st_fit.trace import Batch, Trace
from tierkit.mindspore_support.private_api import get_eval_indexes


def replay_training(model: Any, trace: Trace) -> Outcome:
    """The model must be in the state in which the fit started."""
    network = model.train_network.set_train(True)
    losses: list[Any] = [
        extract_loss(network(*convert_batch(batch))) for batch in trace.list_expected_batches()
    ]
    return build_training_outcome(
        trace.select_reported_losses(losses).astype(float), read_state(model), trace.steps_per_callback
    )


def replay_validation(model: Any, trace: Trace, unused_metrics: Mapping[str, Any]) -> Outcome:
    """Each validation gets new copies of the metrics, so one whose `clear` forgets something is found out."""
    network = model.eval_network.set_train(False)
    network.phase = "eval"  # The name under which fit compiled it.
    indexes, results = get_eval_indexes(model), {}
    for validation in trace.validations:
        write_state(model, validation.state)
        metrics = copy.deepcopy(unused_metrics)
        for metric in metrics.values():
            metric.clear()
        for batch in trace.valid:
            outputs = network(*convert_batch(batch))
            for metric in metrics.values():
                metric.update(*_get_inputs(metric, outputs, indexes))
        results[validation.epoch] = {name: metric.eval() for name, metric in metrics.items()}
    return build_metrics_outcome(results)


def _get_inputs(metric: Any, outputs: Any, indexes: list[int] | None) -> list[Any]:
    if indexes is None:
        return list(outputs) if isinstance(outputs, tuple) else [outputs]
    return [outputs[index] for index in (indexes[:1] if isinstance(metric, ms.train.Loss) else indexes[1:])]


def convert_batch(batch: Batch) -> list[Any]:
    return [ms.Tensor(column.copy()) for column in batch]
