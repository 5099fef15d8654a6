"""What a second construction of the reference shows about its constants."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.rounding import Float64Mode
from tierkit.errors import InputError

BuildNet = Callable[[int], nn.Module]
"""Constructs the model again, with a seed."""


def mark_random_constants(model: TorchModel, build_net: BuildNet, seed: int) -> None:
    """A constant is random if another seed changes it. One that is uniform is not worth a construction."""
    constants = {name: weight for name, weight in model.weights.items() if weight.is_constant}
    names = [
        name for name in constants if model.tensors[name].unique().numel() > 1 or constants[name].size == 1
    ]
    rebuilt = _collect_tensors(build_net(seed + 1)) if names else {}
    for name, weight in constants.items():
        weight.is_random = name in rebuilt and not torch.equal(rebuilt[name].cpu(), model.tensors[name].cpu())


@contextmanager
def mark_changed_constants(model: TorchModel) -> Iterator[None]:
    """A constant that a checkpoint changes is data, which the target's constructor cannot compute."""
    before = {
        name: model.tensors[name].clone() for name, weight in model.weights.items() if weight.is_constant
    }
    yield
    for name, tensor in before.items():
        if not torch.equal(tensor, model.tensors[name]):
            model.weights[name].is_random = True


def compute_exact_constants(model: TorchModel, build_net: BuildNet, seed: int) -> dict[str, torch.Tensor]:
    """The deterministic constants as the constructor computes them in float64."""
    names = [
        name for name, weight in model.weights.items() if weight.is_constant and weight.is_random is False
    ]
    if not names:
        return {}
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(Float64Mode())
        try:
            rebuilt = _collect_tensors(build_net(seed))
        except InputError:  # the constructor needs float32
            return {}
    return {name: rebuilt[name].detach().to(model.device) for name in names if name in rebuilt}


def _collect_tensors(net: nn.Module) -> dict[str, torch.Tensor]:
    return dict(net.named_parameters()) | dict(net.named_buffers())
