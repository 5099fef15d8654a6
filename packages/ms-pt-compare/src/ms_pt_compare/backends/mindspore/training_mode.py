"""Training mode with dropout stubbed out, in which the uses of stop_gradient are recorded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from mindspore import mint, nn, ops

from ms_pt_compare.backends.mindspore.model import MindSporeModel
from ms_pt_compare.backends.mindspore.tracer import MindSporeTracer
from ms_pt_compare.layers.families.dropout import is_stochastic_class
from ms_pt_compare.protocols.backend import BackwardResult, FunctionUse
from ms_pt_compare.protocols.observer import ModelOverrides
from tierkit.mindspore_support.private_api import get_stop_gradient_class
from tierkit.mindspore_support.random_stubs import DROPOUT_PRIMITIVES, replace_functions
from tierkit.models.source_locations import find_running_location


@contextmanager
def stub_dropout(record_use: Callable[[float, str], None]) -> Iterator[None]:
    """Make dropout operators the identity. `record_use` gets each one's rate and mask."""

    def skip_primitive(primitive: Any, tensor: Any) -> Any:
        record_use(
            round(1 - primitive.keep_prob, 9), "element" if isinstance(primitive, ops.Dropout) else "channel"
        )
        return tensor, tensor

    def skip_function(input: Any, p: float = 0.5, training: bool = True, *_: Any, **__: Any) -> Any:
        record_use(p if training else 0.0, "element")
        return input

    with ExitStack() as stack:
        for primitive in DROPOUT_PRIMITIVES:
            stack.enter_context(mock.patch.object(primitive, "__call__", skip_primitive))
        stack.enter_context(replace_functions({mint.nn.functional.dropout: skip_function}))
        yield


@contextmanager
def use_training_mode(
    model: MindSporeModel, overrides: ModelOverrides, tracer: MindSporeTracer, result: BackwardResult
) -> Iterator[None]:
    stop_gradient_class = get_stop_gradient_class()
    original_stop_gradient = stop_gradient_class.__call__

    def stop_gradient(primitive: Any, value: Any) -> Any:
        if overrides.ignored_stop_gradients and find_running_location() in overrides.ignored_stop_gradients:
            return value
        if call := tracer.running_call:
            result.stop_gradients.append(FunctionUse(call, len(tracer.calls), find_running_location()))
        return original_stop_gradient(primitive, value)

    with ExitStack() as stack:
        stack.callback(model.set_training, False)
        model.set_training(True)
        for cell in overrides.cells:
            stack.callback(cell.set_train, False)
            cell.set_train(not is_stochastic_class(type(cell).__name__))
        for cell in (*model.cells.values(), *overrides.cells):
            if isinstance(cell, nn.MultiheadAttention):  # its dropout is compared as a setting
                cell.set_train(False)
        for name, requires_grad in overrides.requires_grad.items():
            stack.callback(setattr, model.tensors[name], "requires_grad", not requires_grad)
            model.tensors[name].requires_grad = requires_grad
        stack.enter_context(stub_dropout(lambda _rate, _mask: None))
        stack.enter_context(mock.patch.object(stop_gradient_class, "__call__", stop_gradient))
        yield
