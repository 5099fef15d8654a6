"""Runs of the models without ms-pt-compare's engine: to find valid inputs, and to confirm a mismatch."""

import contextlib
from typing import Any

import mindspore as ms
import torch

from ms_pt_compare.backends.mindspore.emulation.patching import get_emulator
from sweep import diffusers_models, nets, transformers_models
from tierkit.mindspore_support.private_api import disable_operator_threads
from tierkit.mindspore_support.tensors import write_tensor
from tierkit.models.arrays import measure_difference
from tierkit.models.pytree import list_leaves

MAX_PARAMETER_COUNT = 30_000_000
WEIGHT_NAMES = {"gamma": "weight", "embedding_table": "weight", "beta": "bias"}
WEIGHT_NAMES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}


def find_arguments(name: str) -> dict[str, Any]:
    """The first input arguments of `compare` on which the reference runs. It raises if there are none."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in nets.build_reference(name).parameters())
    if count > MAX_PARAMETER_COUNT:
        raise ValueError(f"{count:,} parameters")
    reference = nets.build_reference(name).eval()
    *candidates, last = (
        [{"input_shape": diffusers_models.MODELS[name][1]}]
        if name in diffusers_models.MODELS
        else transformers_models.generate_arguments(reference)
    )
    for arguments in candidates:
        with contextlib.suppress(Exception):
            _call_model(reference, arguments, torch.tensor)
            return arguments
    _call_model(reference, last, torch.tensor)
    return last


def _call_model(model: Any, arguments: dict[str, Any], create_tensor: Any) -> Any:
    arrays = arguments.get("inputs") or transformers_models.create_arrays(arguments["input_shape"])
    with torch.no_grad():
        return model(**{name: create_tensor(array) for name, array in arrays.items()})


def compare_outputs(name: str, arguments: dict[str, Any]) -> str:
    """Copy the weights by name, call each model once, and compare the first outputs."""
    disable_operator_threads()
    with get_emulator().set_enabled(True):
        target, reference = nets.build_target(name).set_train(False), nets.build_reference(name).eval()
        for parameter in reference.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        weights = reference.state_dict()
        for path, cell in target.cells_and_names():
            for key, parameter in cell.parameters_and_names(expand=False):
                weight = weights.get(
                    f"{path}.{key}".lstrip("."), weights.get(f"{path}.{WEIGHT_NAMES.get(key)}")
                )
                if weight is not None and weight.numel() != parameter.size:
                    return f"{path}.{key} has another size"
                if weight is not None:
                    write_tensor(parameter, weight.numpy().reshape(parameter.shape))
        expected = list_leaves(_call_model(reference, arguments, torch.tensor), torch.Tensor)[0].numpy()
        actual = list_leaves(_call_model(target, arguments, ms.Tensor), ms.Tensor)[0].asnumpy()
    error = measure_difference(actual, expected).relative_l2
    return "agrees" if error < 1e-4 else f"differs by {error:.1g}"
