"""Activation functions."""

from dataclasses import replace
from typing import Any

from ms_pt_compare.layers.kind import LayerKind, Probe, broadcast_setting
from ms_pt_compare.schema.fixes import LayerSpec
from ms_pt_compare.schema.trace import Settings, Shape
from tierkit.models.weights import WeightRole

OVERFLOW_PROBE_SCALE = 60  # exp overflows float32 at 89
_PROBE_SCALES = (1, 8, OVERFLOW_PROBE_SCALE)  # the second passes the bounds of ReLU6 and Hardswish
_PROBE_AXIS_SIZE = 8


class _Activation(LayerKind):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        settings = super().normalize_settings(arguments, rank, input_shape)
        if "dim" in settings and input_shape:
            implicit_axis = 0 if len(input_shape) in (1, 3) else 1  # PyTorch's rule for dim=None
            axis = implicit_axis if settings["dim"] is None else broadcast_setting(settings["dim"], 1)[0]
            axis %= len(input_shape)
            settings["dim"] = -1 if axis == len(input_shape) - 1 else axis
        return settings

    def generate_probes(self, settings: Settings, input_shape: Shape) -> list[Probe]:
        return [Probe(self._get_probe_shape(input_shape), scale) for scale in _PROBE_SCALES]

    def _get_probe_shape(self, input_shape: Shape) -> Shape:
        return tuple(min(size, _PROBE_AXIS_SIZE) for size in input_shape)


class _PReLU(_Activation):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        return {"num_parameters": arguments["weight"][0]}

    def _get_probe_shape(self, input_shape: Shape) -> Shape:
        shape = super()._get_probe_shape(input_shape)
        return (*shape[:1], *input_shape[1:2], *shape[2:])


class _GLU(_Activation):
    def _get_probe_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class _GELU(_Activation):
    def translate_settings(self, settings: Settings) -> Settings:
        return {"approximate": settings["approximate"] == "tanh"}


def _define_activation(ms_class: str, ms_names: dict[str, str] | None = None, **parameters: Any) -> LayerKind:
    return _Activation("activation", ms_class, parameters, ms_names or {})


def _to_mean_slope(settings: Settings) -> LayerSpec:
    return LayerSpec("LeakyReLU", {"alpha": (settings.get("lower", 0) + settings.get("upper", 0)) / 2})


_AXIS = {"dim": "axis"}
KINDS = {
    "relu": _define_activation("ReLU"),
    "relu6": _define_activation("ReLU6"),
    "leakyrelu": _define_activation("LeakyReLU", {"negative_slope": "alpha"}, negative_slope=0.01),
    "prelu": _PReLU("activation", "PReLU", {"weight": None}, {"num_parameters": "channel"}, WeightRole.SLOPE),
    "rrelu": replace(
        _define_activation("RReLU", lower=1 / 8, upper=1 / 3),
        known_difference="nn.RReLU draws random slopes in eval mode too, where PyTorch uses their mean",
        replacement=_to_mean_slope,
    ),
    "elu": _define_activation("ELU", alpha=1.0),
    "celu": _define_activation("CELU", alpha=1.0),
    "selu": _define_activation("SeLU"),
    "gelu": _GELU("activation", "GELU", {"approximate": "none"}),
    "fastgelu": _define_activation("FastGelu"),
    "silu": _define_activation("SiLU"),
    "mish": _define_activation("Mish"),
    "sigmoid": _define_activation("Sigmoid"),
    "logsigmoid": replace(
        _define_activation("LogSigmoid"),
        known_difference="nn.LogSigmoid overflows for large negative inputs",
        replacement=lambda _: LayerSpec("", expression="-ops.softplus(-x)"),
    ),
    "tanh": _define_activation("Tanh"),
    "tanhshrink": _define_activation("Tanhshrink"),
    "softplus": replace(
        _define_activation(""), replacement=lambda _: LayerSpec("", expression="ops.softplus(x)")
    ),
    "softsign": _define_activation("Softsign"),
    "hardsigmoid": _define_activation("HSigmoid"),
    "hardswish": _define_activation("HSwish"),
    "hardtanh": _define_activation("Hardtanh", min_val=-1.0, max_val=1.0),
    "hardshrink": _define_activation("HShrink", lambd=0.5),
    "softshrink": _define_activation("SoftShrink", lambd=0.5),
    "threshold": _define_activation("Threshold", threshold=None, value=None),
    "glu": _GLU("activation", "GLU", {"dim": -1}, _AXIS),
    "softmax": _define_activation("Softmax", _AXIS, dim=None),
    "logsoftmax": _define_activation("LogSoftmax", _AXIS, dim=None),
    "softmin": _define_activation("Softmin", _AXIS, dim=None),
}
