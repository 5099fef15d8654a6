"""Running `Model.fit` under a callback that records what it does."""

import copy
from collections.abc import Sequence
from typing import Any

from st_fit.state import hash_evaluation_weights, list_weight_names, ms, read_state, to_array
from st_fit.trace import Batch, Event, Plan, Step, Trace, Validation, hash_batch, list_changed_names
from tierkit.models.pytree import find_leaves


def record_fit(
    model: Any, train: Sequence[Batch], valid: Sequence[Batch], plan: Plan, callbacks: Sequence[Any] = ()
) -> Trace:
    trace = Trace(
        plan,
        train,
        valid,
        device=ms.get_context("device_target"),
        graph_mode=ms.get_context("mode") == ms.GRAPH_MODE,
        weight_names=list_weight_names(model),
        start=read_state(model),
    )
    model.fit(
        plan.epochs,
        create_dataset(train),
        create_dataset(valid) if valid else None,
        callbacks=[_Recorder(model, trace), *callbacks],
        **plan.fit_options,
    )
    trace.end = read_state(model)
    return trace


def create_dataset(batches: Sequence[Batch]) -> Any:
    """A new data set of these batches, in this order. MindSpore ties each data set to one model."""
    columns = [f"column{number}" for number in range(len(batches[0]))]
    return ms.dataset.GeneratorDataset(list(batches), columns, shuffle=False)


def extract_loss(outputs: Any) -> float | None:
    """The first tensor that a training step returned, as one number."""
    tensors = (value for _, value in find_leaves(outputs) if isinstance(value, ms.Tensor))
    return next((float(to_array(tensor).mean()) for tensor in tensors), None)


def _has_overflowed(outputs: Any) -> bool:
    """A step with loss scaling returns (loss, overflow, scale)."""
    flag = outputs[1] if isinstance(outputs, tuple) and len(outputs) > 2 else None
    return isinstance(flag, ms.Tensor) and flag.dtype == ms.bool_ and bool(flag.asnumpy().all())


class _Recorder(ms.train.Callback):
    def __init__(self, model: Any, trace: Trace):
        super().__init__()
        self._model, self._trace = model, trace
        self._batch: int | None = None
        self._initial_checksum = hash_evaluation_weights(model)

    def _record_event(self, hook: str, context: Any) -> Any:
        arguments = context.original_args()
        epoch = None if hook in ("on_train_begin", "on_train_end") else arguments.cur_epoch_num
        self._trace.events.append(Event(hook, epoch, arguments.cur_step_num if "_step_" in hook else None))
        return arguments

    def _record_batch(self, batch: Sequence[Any]) -> None:
        # Before the step, which may write into its inputs.
        self._batch = hash_batch(tuple(column.asnumpy() for column in batch)) if batch else None

    def on_train_begin(self, context: Any) -> None:
        self._trace.uses_sinking = bool(self._record_event("on_train_begin", context).dataset_sink_mode)

    def on_train_epoch_begin(self, context: Any) -> None:
        self._record_event("on_train_epoch_begin", context)

    def on_train_step_begin(self, context: Any) -> None:
        self._record_batch(self._record_event("on_train_step_begin", context).train_dataset_element)

    def on_train_step_end(self, context: Any) -> None:
        outputs = self._record_event("on_train_step_end", context).net_outputs
        training = self._model.predict_network.training
        self._trace.steps.append(Step(self._batch, training, extract_loss(outputs), _has_overflowed(outputs)))

    def on_train_epoch_end(self, context: Any) -> None:
        arguments = self._record_event("on_train_epoch_end", context)
        if arguments.get("metrics") is not None:
            self._trace.epoch_metrics[arguments.cur_epoch_num] = copy.deepcopy(arguments.metrics)
        if arguments.cur_epoch_num == self._trace.plan.stop_after:
            context.request_stop()

    def on_train_end(self, context: Any) -> None:
        self._record_event("on_train_end", context)

    def on_eval_begin(self, context: Any) -> None:
        arguments = self._record_event("on_eval_begin", context)
        uses_sinking = bool(arguments.dataset_sink_mode)
        self._trace.validations.append(
            Validation(arguments.cur_epoch_num, read_state(self._model), uses_sinking)
        )

    def on_eval_epoch_begin(self, context: Any) -> None:
        self._record_event("on_eval_epoch_begin", context)

    def on_eval_step_begin(self, context: Any) -> None:
        self._record_batch(self._record_event("on_eval_step_begin", context).eval_dataset_element)
        validation = self._trace.validations[-1]
        if not validation.steps and self._initial_checksum is not None:  # a callback may have copied weights
            validation.has_initial_weights = hash_evaluation_weights(self._model) == self._initial_checksum

    def on_eval_step_end(self, context: Any) -> None:
        self._record_event("on_eval_step_end", context)
        self._trace.validations[-1].steps.append(Step(self._batch, self._model.eval_network.training))

    def on_eval_epoch_end(self, context: Any) -> None:
        self._record_event("on_eval_epoch_end", context)

    def on_eval_end(self, context: Any) -> None:
        arguments = self._record_event("on_eval_end", context)
        validation = self._trace.validations[-1]
        validation.changed = list_changed_names(validation.state, read_state(self._model))
        validation.eval_loss = (arguments.get("eval_results") or {}).get("eval_loss")
