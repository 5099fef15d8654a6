"""The reference's loss, and a few steps of its optimizer."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ms_pt_compare.backends.common import loading
from ms_pt_compare.backends.pytorch.layer_settings import get_kind_and_rank, read_module_settings
from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.tensors import list_tensors, to_array
from ms_pt_compare.backends.pytorch.training import compute_projection_loss, use_training_mode
from ms_pt_compare.protocols.reference import EmitItem
from ms_pt_compare.schema.trace import Call
from tierkit.models.inputs import ModelInputs
from tierkit.models.noise import generate_noise
from tierkit.models.pytree import map_leaves
from tierkit.state import StateSnapshot
from tierkit.system.serialization import serialize_dataclass

_ODD_STEP_SCALE = 0.1  # gradients of constant size would hide a wrong decay of their running averages


def emit_steps(model: TorchModel, inputs: ModelInputs, step_count: int, emit: EmitItem) -> None:
    components = model.training_components
    emit("defined", sorted(components))
    with use_training_mode(model), model.enter_execution_context(inputs, enable_gradients=True):
        compute_loss = _emit_loss(model, inputs, emit) if "loss" in components else compute_projection_loss
        if "optimizer" not in components:
            return
        trainable = {name: tensor for name, tensor in model.tensors.items() if tensor.requires_grad}
        with StateSnapshot(*trainable.values()):
            optimizer = loading.build_optimizer(components["optimizer"], model.net, list(trainable.values()))
            settings = {
                name: value
                for name, value in optimizer.param_groups[0].items()
                if isinstance(value, int | float | tuple)
            }
            emit("optimizer", {"type": type(optimizer).__name__, "settings": settings, "steps": step_count})
            for step in range(step_count):
                model.net.zero_grad()
                loss = compute_loss(inputs.call_model(model.net, model.create_inputs(inputs))).sum()
                (loss * (_ODD_STEP_SCALE if step % 2 else 1)).backward()
                for name, tensor in trainable.items():
                    if tensor.grad is not None:
                        emit(f"gradients/{step}/{name}", to_array(tensor.grad))
                emit(f"step/{step}", True)
                optimizer.step()
            for name, tensor in trainable.items():
                emit(f"weights/{name}", to_array(tensor))


def _emit_loss(model: TorchModel, inputs: ModelInputs, emit: EmitItem) -> Callable[[Any], Any]:
    """Emit the loss's inputs, value and gradients, and return it as a function of the model's result."""
    definition = model.training_components["loss"]
    loss, takes_labels = loading.build_loss(definition)
    with model.enter_execution_context(inputs):
        result = inputs.call_model(model.net, model.create_inputs(inputs))
    result = map_leaves(
        result, torch.Tensor, lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point())
    )
    labels = [_generate_labels(loss, result)] if takes_labels else []
    value = loss(result, *labels)
    value.sum().backward(inputs=[tensor for tensor in list_tensors(result) if tensor.requires_grad])
    call = Call(
        0, -1, "loss", type_name=type(loss).__name__, source=loading.find_component_source(definition)
    )
    if isinstance(loss, nn.Module):
        call.kind, call.settings = get_kind_and_rank(loss)[0], read_module_settings(loss)
    emit("loss/call", serialize_dataclass(call))
    for index, tensor in enumerate(list_tensors(result)):
        emit(f"loss/input/{index}", to_array(tensor))
        if tensor.requires_grad:
            emit(
                f"loss/gradient/{index}",
                to_array(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad),
            )
    for tensor in labels:
        emit("loss/target", to_array(tensor))
    emit("loss/value", to_array(value))
    return lambda output: loss(output, *labels)


class _FunctionLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(function, "__name__", ""))
        return function(*args, **(kwargs or {}))


def _generate_labels(loss: Any, result: Any) -> torch.Tensor:
    """Values between 0 and 1 in the shape of the first output, or class indices if the loss takes those."""
    output = list_tensors(result)[0]
    fractions = output.new_tensor(generate_noise(tuple(output.shape), 1)).sigmoid()
    with suppress(Exception), _FunctionLog() as log:
        loss(result, fractions)
        if log.names.isdisjoint(("cross_entropy", "nll_loss")):
            return fractions
    for axis in (1, -1):
        with suppress(Exception):
            loss(result, fractions.argmax(axis))
            return fractions.argmax(axis)
    return fractions  # calling the loss again raises its own error
