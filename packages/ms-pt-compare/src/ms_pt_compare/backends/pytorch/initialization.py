"""Test weights for the reference, which the target is then given too."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.tensors import to_array
from ms_pt_compare.layers.registry import get_kind
from ms_pt_compare.numerics.sampling import Array, measure_magnitude
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.trace import Call, Layer, Weight
from tierkit.models.weights import WeightRole, fill_test_weight

# One channel of each layer lies around 6, where ReLU6 and other clamps begin: by its bias, or else by its
# row.
_LARGE_CHANNEL, _LARGE_BIAS, _LARGE_ROW_FACTOR = 1, 5.5, 4
# One channel of each BatchNorm has this standard deviation, so that eps shows in its output.
_SMALL_CHANNEL, _SMALL_STD = 2, 2**-5
# Special channels would dominate a layer with fewer.
_MIN_CHANNEL_COUNT, _MIN_ROW_COUNT = 4, 8
_MAX_ROUTER_BIAS = 0.1
_ORDINARY_MAGNITUDES = (0.6, 1.6)
_MAX_CORRECTION = 1e6  # beyond it the input is degenerate, and scaling would only hide that


@contextmanager
def skip_random_initialization(random_parameters: IdentityMap[bool]) -> Iterator[None]:
    """Zero the parameters that a constructor would draw, since they will be replaced, and record them."""

    def fill_zeros(parameter: nn.Parameter, *_args: Any, **_kwargs: Any) -> Any:
        random_parameters[parameter] = True
        return parameter.zero_()

    with mock.patch.multiple(nn.Parameter, uniform_=fill_zeros, normal_=fill_zeros):
        yield


def initialize_weights(model: TorchModel, init_mode: str, seed: int) -> None:
    for name, weight in model.weights.items():
        if weight.is_constant:
            continue
        if init_mode == "random":
            _fill_random_weight(
                weight, model.layers[weight.owner], model.tensors[name], zlib.crc32(f"{seed} {name}".encode())
            )
        else:
            model.tensors[name].detach().fill_(0 if weight.role == "running_mean" else 1)
    for module in model.modules.values():
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.weight.detach()[module.padding_idx] = 0  # as in any trained model


def _get_role(weight: Weight, layer: Layer) -> WeightRole:
    if "bias" in weight.role or weight.role == "running_mean":
        return WeightRole.OFFSET
    if weight.role == "running_var":
        return WeightRole.SCALE
    return WeightRole.UNKNOWN if layer.is_custom else get_kind(layer.kind).weight_role


def _fill_random_weight(weight: Weight, layer: Layer, tensor: torch.Tensor, seed: int) -> None:
    is_in_place = tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    values = tensor.detach().numpy() if is_in_place else np.array(to_array(tensor), np.float32, order="C")
    fill_test_weight(values, _get_role(weight, layer), seed)
    if values.size >= _MIN_CHANNEL_COUNT and weight.role == "bias":
        values.flat[_LARGE_CHANNEL] = _LARGE_BIAS
    if values.size >= _MIN_CHANNEL_COUNT and {"weight", "running_var"} <= layer.weights.keys():
        values.flat[_SMALL_CHANNEL] *= {"weight": _SMALL_STD, "running_var": _SMALL_STD**2}.get(
            weight.role, 1
        )
    if not is_in_place:
        tensor.detach().copy_(torch.from_numpy(values))


def calibrate_weight(call: Call, weight: torch.Tensor, input_sample: Array) -> None:
    """Scale a linear layer by its input's magnitude, so that signals neither vanish nor explode with
    depth."""
    magnitude = measure_magnitude(input_sample)
    is_ordinary = _ORDINARY_MAGNITUDES[0] <= magnitude <= _ORDINARY_MAGNITUDES[1]
    if not is_ordinary and 1 / _MAX_CORRECTION < magnitude < _MAX_CORRECTION:
        weight.detach().mul_(2.0 ** -round(math.log2(magnitude)))
    if call.kind == "linear" and "bias" not in call.weights and len(weight) >= _MIN_ROW_COUNT:
        weight.detach()[_LARGE_CHANNEL].mul_(_LARGE_ROW_FACTOR)


def balance_router(model: TorchModel, call: Call, tokens: torch.Tensor) -> None:
    """Remove all that would send every token to the same expert: the bias, long rows and the tokens' mean."""
    weight = model.tensors[call.weights["weight"]].detach()
    rows = tokens.detach().reshape(-1, weight.shape[1]).to(weight.dtype)
    mean, length = rows.mean(0), weight.norm(dim=1).median()
    if len(rows) > 1 and len(mean) >= _MIN_CHANNEL_COUNT and mean.any():
        weight.sub_(torch.outer(weight @ mean, mean / (mean @ mean)))
    weight.mul_(length / weight.norm(dim=1, keepdim=True))
    if "bias" in call.weights:
        model.tensors[call.weights["bias"]].detach().clamp_(-_MAX_ROUTER_BIAS, _MAX_ROUTER_BIAS)
