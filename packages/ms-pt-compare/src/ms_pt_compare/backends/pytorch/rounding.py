"""The reference's own rounding error at each node, measured against a run in float64."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.tensors import sample_tensor
from ms_pt_compare.backends.pytorch.tracer import TorchTracer
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array
from tierkit.errors import InputError
from tierkit.models.inputs import ModelInputs
from tierkit.models.pytree import map_leaves

_SAMPLE_SIZE = 4096  # an error may be confined to one channel
_CASTS = ("float", "to", "type", "type_as")
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class Float64Mode(TorchFunctionMode):
    """Computes in float64 whatever the model asks for in float32, without changing the model."""

    def __init__(self, exact_values: dict[int, torch.Tensor] | None = None):
        super().__init__()
        self._exact_values = exact_values or {}

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "size", "dim"):
            return function(*args, **(kwargs or {}))
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        wide_args, wide_kwargs = map_leaves(
            (args[is_in_place:], kwargs or {}), torch.Tensor, self._widen_tensor
        )
        result = function(*args[:is_in_place], *wide_args, **wide_kwargs)
        if name in _CASTS and getattr(result, "dtype", None) == torch.float32 and args[0].is_floating_point():
            return wide_args[0]
        return result if is_in_place else map_leaves(result, torch.Tensor, self._widen_tensor)

    def _widen_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return (
            self._exact_values.get(id(tensor), tensor).double() if tensor.dtype == torch.float32 else tensor
        )


def measure_rounding_errors(
    model: TorchModel, inputs: ModelInputs, exact_constants: dict[str, torch.Tensor]
) -> Array:
    """The relative L2 error of each node. It is zero from where the two runs take other steps."""
    samples: list[Array] = []
    tracer = TorchTracer(model, lambda _, tensor: samples.append(sample_tensor(tensor, _SAMPLE_SIZE)))
    with model.enter_execution_context(inputs):
        tracer.run_model(inputs)
    errors = np.zeros(len(samples))

    def measure_node(index: int, tensor: torch.Tensor) -> None:
        nodes = (*tracer.trace.nodes[index : index + 1], exact_tracer.trace.nodes[index])
        if len(nodes) < 2 or (nodes[0].operation, nodes[0].shape) != (nodes[1].operation, nodes[1].shape):
            raise InputError("the run in float64 takes other steps")
        exact = sample_tensor(tensor, _SAMPLE_SIZE)
        is_finite = np.isfinite(exact) & np.isfinite(samples[index])
        errors[index] = np.linalg.norm(samples[index][is_finite] - exact[is_finite]) / (
            np.linalg.norm(exact[is_finite]) or 1
        )

    exact_values = {
        id(model.tensors[name]): value
        for name, value in exact_constants.items()
        if value.shape == model.tensors[name].shape  # and the scenario has not changed it:
        if (value - model.tensors[name]).norm() <= tolerances.MAX_REFERENCE_ROUNDING * value.norm()
    }
    tensors = [item.double() if item.dtype == torch.float32 else item for item in model.create_inputs(inputs)]
    exact_tracer = TorchTracer(model, measure_node)
    # An operator may also lack a float64 kernel.
    with suppress(InputError), model.enter_execution_context(inputs), Float64Mode(exact_values):
        exact_tracer.run_model(inputs, tensors)
    return errors
