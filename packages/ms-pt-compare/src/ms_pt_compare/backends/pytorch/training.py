"""The reference's forward and backward pass in training mode, with dropout stubbed out."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.random_sites import ATTENTION_DROPOUT_INDEX
from ms_pt_compare.backends.pytorch.tensors import to_array
from ms_pt_compare.backends.pytorch.tracer import TorchTracer
from ms_pt_compare.layers.families.dropout import is_stochastic_class
from ms_pt_compare.pairing.output_matching import is_cache_path
from ms_pt_compare.protocols.reference import EmitItem, KeyFilter
from ms_pt_compare.schema.trace import RUNNING_STATISTICS, get_attribute_name
from tierkit.models.inputs import ModelInputs
from tierkit.models.noise import generate_noise
from tierkit.models.pytree import find_leaves

_NO_GRADIENT = np.zeros(0, np.float32)


class DropoutStubs(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs, name = list(args), dict(kwargs or {}), getattr(function, "__name__", "")
        if name.startswith("dropout") or name.endswith("alpha_dropout"):
            return args[0]
        if name == "scaled_dot_product_attention":
            kwargs.pop("dropout_p", None)
            if len(args) > ATTENTION_DROPOUT_INDEX:
                args[ATTENTION_DROPOUT_INDEX] = 0.0
        return function(*args, **kwargs)


@contextmanager
def use_training_mode(model: TorchModel) -> Iterator[None]:
    net = model.net
    with ExitStack() as stack:
        stack.callback(net.eval)
        net.train()
        for path, module in model.modules.items():
            is_random = path in model.random_paths or is_stochastic_class(type(module).__name__)
            if is_random or isinstance(module, nn.MultiheadAttention):
                module.eval()
            elif isinstance(module, nn.RNNBase):
                stack.enter_context(mock.patch.object(module, "dropout", 0.0))
        stack.enter_context(DropoutStubs())
        yield


def compute_projection_loss(result: Any) -> Any:
    """A random projection of the outputs. Their plain sum has no gradient through a softmax or a norm."""
    outputs = (
        (index, tensor)
        for index, (path, tensor) in enumerate(find_leaves(result, torch.Tensor))
        if tensor.requires_grad and not is_cache_path(path)
    )
    return sum(
        (
            (tensor * tensor.new_tensor(generate_noise(tuple(tensor.shape), index))).sum()
            for index, tensor in outputs
        ),
        torch.zeros(()),
    )


def emit_gradients(model: TorchModel, inputs: ModelInputs, is_requested: KeyFilter, emit: EmitItem) -> None:
    pending_keys: set[str] = set()

    def emit_gradient(key: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            pending_keys.discard(key)
            emit(key, to_array(gradient))

    def emit_node(node: int, tensor: torch.Tensor) -> None:
        key = f"g{node}"
        if is_requested(str(node)):
            emit(str(node), to_array(tensor))
        if is_requested(key) and not tensor.requires_grad:
            emit(key, _NO_GRADIENT)
        elif is_requested(key):
            tensor.register_hook(functools.partial(emit_gradient, key))
            if tensor._base is None:  # a view that is changed in place loses its hook, whatever its gradient
                pending_keys.add(key)

    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in model.create_inputs(inputs)]
    trainable = {name: tensor for name, tensor in model.tensors.items() if tensor.requires_grad}
    constants = {
        name: tensor.clone() for name, tensor in model.tensors.items() if model.weights[name].is_constant
    }
    with use_training_mode(model), model.enter_execution_context(inputs, enable_gradients=True):
        loss = compute_projection_loss(
            TorchTracer(model, emit_node).run_model(inputs, [leaf.clone() for leaf in leaves])
        )
        for name, weight in model.weights.items() if is_requested("statistics") else ():
            current = getattr(model.modules[weight.owner], get_attribute_name(name), model.tensors[name])
            if weight.role in RUNNING_STATISTICS or (
                name in constants and not torch.equal(constants[name], current)
            ):
                emit(f"statistics/{name}", to_array(current))
        sources = [*trainable.values(), *(leaf for leaf in leaves if leaf.requires_grad)]
        gradients = torch.autograd.grad(loss, sources, allow_unused=True) if loss.requires_grad else ()
    for key in sorted(pending_keys):
        emit(key, _NO_GRADIENT)
    for name, gradient in zip(trainable, gradients if is_requested("weight-gradients") else (), strict=False):
        if gradient is not None:
            emit(f"weight-gradients/{name}", to_array(gradient))
