"""The reference model: its layers, its weights, and the one context in which its code runs."""

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from ms_pt_compare.backends.common.introspection import (
    DefinitionSources,
    describe_initial_value,
    describe_layer,
    find_assignment,
)
from ms_pt_compare.backends.common.line_coverage import LineCoverage
from ms_pt_compare.backends.pytorch.layer_settings import get_kind_and_rank
from ms_pt_compare.backends.pytorch.tensors import to_array
from ms_pt_compare.layers.registry import get_weight_role
from ms_pt_compare.protocols.channel import ChannelClosedError
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.options import BuiltModel
from ms_pt_compare.schema.trace import RANDOM_VALUES, RUNNING_STATISTICS, Layer, Weight, join_path
from tierkit.errors import InputError
from tierkit.models.inputs import ModelInputs
from tierkit.models.source_locations import describe_error
from tierkit.state import StateSnapshot

CallHandler = Callable[[Any, nn.Module, Layer, Any, Any], Any]
"""Gets a function that makes the call, the module, its layer, and the call's args and kwargs."""
_LEARNED_BUFFERS = ("weight", "bias", *RUNNING_STATISTICS)


class TorchModel:
    def __init__(self, built: BuiltModel, default_device: str, output_keys: list[str] | None = None):
        self.output_keys = output_keys
        self.net, self.training_components = built.net.eval(), built.training_components
        tensors = itertools.chain(self.net.parameters(), self.net.buffers())
        self.device = next(
            (tensor.device for tensor in tensors if tensor.is_floating_point()), torch.device(default_device)
        )
        self.modules = dict(self.net.named_modules())
        self.layers: dict[str, Layer] = {}
        self.weights: dict[str, Weight] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.random_paths: set[str] = set()
        """The layers that are known to be random in training."""
        self.line_coverage = LineCoverage(type(module).forward for module in self.modules.values())

    def inspect_layers(
        self,
        inputs: ModelInputs,
        sources: DefinitionSources,
        random_parameters: IdentityMap[bool],
        *,
        is_new: bool,
    ) -> None:
        """Fill `layers`, `weights` and `tensors`. `random_parameters` were drawn by the constructor.

        Unless the model `is_new`, its values may come from training.
        """
        if any(map(nn.parameter.is_lazy, self.net.parameters())):
            with _attribute_errors(inputs), torch.no_grad():
                inputs.call_model(self.net, self.create_inputs(inputs))
        is_all_frozen = not any(parameter.requires_grad for parameter in self.net.parameters())
        names_by_id: dict[int, str] = {}
        for path, module in self.modules.items():
            parent_path, kind = path.rpartition(".")[0] if path else None, get_kind_and_rank(module)[0]
            parent = self.modules.get(parent_path or "")
            layer = self.layers[path] = describe_layer(
                module, type(module).forward, kind, path, parent_path, parent, sources
            )
            is_builtin = (
                not layer.is_custom
            )  # it then includes its children's weights, as attention does out_proj's
            for attribute, tensor in [
                *module.named_parameters(recurse=is_builtin),
                *module.named_buffers(recurse=is_builtin),
            ]:
                if not tensor.is_floating_point():
                    continue
                name, role = (
                    names_by_id.setdefault(id(tensor), join_path(path, attribute)),
                    get_weight_role(attribute),
                )
                layer.weights[attribute if role in layer.weights else role] = name
                # A frozen parameter is a constant if the constructor has computed its values.
                is_drawn = random_parameters.get(tensor)
                initial_value = describe_initial_value(to_array(tensor)) if tensor.is_cpu else ""
                is_computed = is_new and initial_value == RANDOM_VALUES and not is_all_frozen
                is_learned = (
                    tensor.requires_grad
                    or (is_drawn and not is_computed)
                    or (
                        isinstance(tensor, nn.Parameter) and (is_builtin or is_all_frozen) and not is_computed
                    )
                    or (
                        attribute in _LEARNED_BUFFERS
                        and not isinstance(tensor, nn.Parameter)
                        and (is_builtin or hasattr(module, "running_var"))
                    )
                )
                weight = Weight(name, tuple(tensor.shape), path, role, tensor.requires_grad, not is_learned)
                weight.is_persistent = attribute not in module._non_persistent_buffers_set
                weight.source = None if is_learned else find_assignment(module, attribute)
                if is_new:
                    weight.initial_value = (
                        RANDOM_VALUES if is_drawn and initial_value == "0" else initial_value
                    )
                self.weights.setdefault(name, weight)
                self.tensors[name] = tensor
            if (
                is_builtin
                and "weight" not in layer.weights
                and isinstance(getattr(module, "weight", None), torch.Tensor)
            ):
                name = layer.weights["weight"] = join_path(path, "weight")
                self.tensors[name] = module.weight.detach().clone()
                self.weights[name] = Weight(
                    name, tuple(module.weight.shape), path, "weight", False, is_derived=True
                )

    def update_derived_weights(self) -> None:
        """A port may hold the normalized weight itself. The hook-based API computes it during each call."""
        for name, weight in self.weights.items():
            if weight.is_derived:
                module = self.modules[weight.owner]
                hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm))
                self.tensors[name].copy_(
                    next((hook.compute_weight(module) for hook in hooks), module.weight).detach()
                )

    def create_inputs(self, inputs: ModelInputs) -> list[torch.Tensor]:
        return [torch.tensor(array, device=self.device) for array in inputs.arrays]

    @contextmanager
    def intercept_calls(self, handle_call: CallHandler) -> Iterator[None]:
        """Route this thread's calls of the model's modules to `handle_call`."""
        original_call, thread_id = nn.Module.__call__, threading.get_ident()
        layers_by_id = {id(module): self.layers[path] for path, module in self.modules.items()}

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            layer = layers_by_id.get(id(module))
            if not layer or threading.get_ident() != thread_id:
                return original_call(module, *args, **kwargs)
            return handle_call(functools.partial(original_call, module), module, layer, args, kwargs)

        with mock.patch.object(nn.Module, "__call__", call_module):
            yield

    @contextmanager
    def enter_execution_context(
        self, inputs: ModelInputs, *, enable_gradients: bool = False
    ) -> Iterator[None]:
        """Buffers and attributes are restored on exit, so that every run starts from the same state."""
        constant_ids = {id(self.tensors[name]) for name, weight in self.weights.items() if weight.is_constant}
        snapshot = StateSnapshot(
            self.net,
            is_excluded=lambda tensor: isinstance(tensor, nn.Parameter) and id(tensor) not in constant_ids,
        )
        try:
            with _run_eagerly(), _attribute_errors(inputs), torch.set_grad_enabled(enable_gradients):
                yield
        finally:
            snapshot.restore_state(include_generators=False)


@contextmanager
def _run_eagerly() -> Iterator[None]:
    """Compiled code hides its calls from the tracer, and checkpointed code repeats them in the backward
    pass."""
    with ExitStack() as stack:
        if dynamo := sys.modules.get("torch._dynamo"):
            set_stance = getattr(torch.compiler, "set_stance", None)  # since PyTorch 2.6
            stack.enter_context(
                set_stance("force_eager") if set_stance else dynamo.config.patch(disable=True)
            )
        if checkpointing := sys.modules.get("torch.utils.checkpoint"):
            stack.enter_context(
                mock.patch.object(checkpointing.CheckpointFunction, "apply", _call_checkpointed)
            )
        yield


def _call_checkpointed(function: Any, _preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


@contextmanager
def _attribute_errors(inputs: ModelInputs) -> Iterator[None]:
    try:
        yield
    except (ChannelClosedError, InputError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"the PyTorch net does not run on {inputs}: {describe_error(error)}") from None
