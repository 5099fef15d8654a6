"""Normalization layers."""

from typing import Any

from ms_pt_compare.layers.kind import AFFINE_PARAMETERS, LayerKind, Probe, TrainingProbe, broadcast_setting
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.schema.fixes import LayerSpec
from ms_pt_compare.schema.trace import Settings, Shape
from tierkit.models.noise import generate_noise
from tierkit.models.weights import WeightRole

_PROBE_SCALES = (1, 0.001)  # at the second the variance is comparable to eps
_PROBE_AXIS_SIZE = 3
_PROBE_BATCH_SIZE = 4
_PROBE_MEAN = 10  # far from any running mean, so that the update is large


class _Normalization(LayerKind):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        settings = {
            "eps": arguments["eps"],
            "affine": arguments.get("affine", arguments["weight"] is not None),
        }
        if "normalized_shape" in arguments:
            normalized_shape = broadcast_setting(arguments["normalized_shape"], 1)
            return {"normalized_shape": normalized_shape, **settings, "rank": len(input_shape)}
        channel_count = (arguments["weight"] or arguments.get("running_mean") or input_shape[1:2] or (0,))[0]
        if "num_groups" in arguments:
            return {"num_groups": arguments["num_groups"], "num_channels": channel_count, **settings}
        return {"num_features": channel_count, **settings, "rank": max(len(input_shape) - 2, 1)}

    def generate_probes(self, settings: Settings, input_shape: Shape) -> list[Probe]:
        if settings.get("statistics") == "running":  # the test weights show its eps
            return []
        rank = len(input_shape)
        fixed_axes = (
            range(rank - len(settings["normalized_shape"]), rank) if "normalized_shape" in settings else (1,)
        )
        shape = tuple(
            size if axis in fixed_axes else min(size, _PROBE_AXIS_SIZE)
            for axis, size in enumerate(input_shape)
        )
        return [Probe(shape, scale) for scale in _PROBE_SCALES]


class _BatchNorm(_Normalization):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        settings = super().normalize_settings(arguments, rank, input_shape)
        settings["statistics"] = arguments.get("statistics") or (
            "running" if arguments["running_mean"] else "batch"
        )
        if settings["statistics"] == "running":
            settings["momentum"] = arguments["momentum"]
        return settings

    def translate_settings(self, settings: Settings) -> Settings | None:
        settings["use_batch_statistics"] = {"batch": True, "frozen": False}.get(settings.pop("statistics"))
        if "momentum" in settings:
            if settings["momentum"] is None:  # a cumulative average
                return None
            settings["momentum"] = round(1.0 - settings["momentum"], 9)
        return settings

    def generate_training_probe(self, settings: Settings) -> TrainingProbe | None:
        momentum = settings.get("momentum")
        if momentum is None:
            return None
        batch = (
            generate_noise((_PROBE_BATCH_SIZE, settings["num_features"], *(2,) * settings["rank"]))
            + _PROBE_MEAN
        )
        batch_mean = batch.mean((0, *range(2, batch.ndim)))
        return TrainingProbe(
            batch,
            "running_mean",
            lambda mean: (1 - momentum) * mean + momentum * batch_mean,
            tolerances.MOMENTUM_PROBE,
        )


class _LayerNorm(_Normalization):
    def translate_settings(self, settings: Settings) -> Settings | None:
        if not settings.pop("affine", True):
            return None
        if len(settings["normalized_shape"]) > 1:
            axis = settings["rank"] - len(settings["normalized_shape"])
            settings |= {"begin_norm_axis": axis, "begin_params_axis": axis}
        return settings


def _to_group_norm(settings: Settings) -> LayerSpec:
    """nn.InstanceNorm has a GPU kernel only."""
    sizes = dict.fromkeys(("num_groups", "num_channels"), settings["num_features"])
    return LayerSpec("GroupNorm", {**sizes, "eps": settings["eps"], "affine": settings.get("affine", True)})


_STATISTICS = {"running_mean": None, "running_var": None, **AFFINE_PARAMETERS}
_DEFAULTS = {"momentum": 0.1, "eps": 1e-5}
_SCALE: dict[str, Any] = {"weight_role": WeightRole.SCALE}
KINDS = {
    "batchnorm": _BatchNorm(
        "norm", "BatchNorm{}d", {**_STATISTICS, "training": False, **_DEFAULTS}, **_SCALE
    ),
    "instancenorm": _Normalization(
        "norm",
        "InstanceNorm{}d",
        {**_STATISTICS, "use_input_stats": True, **_DEFAULTS},
        replacement=_to_group_norm,
        **_SCALE,
    ),
    "layernorm": _LayerNorm(
        "norm",
        "LayerNorm",
        {"normalized_shape": None, **AFFINE_PARAMETERS, "eps": 1e-5},
        {"eps": "epsilon"},
        **_SCALE,
    ),
    "groupnorm": _Normalization(
        "norm", "GroupNorm", {"num_groups": None, **AFFINE_PARAMETERS, "eps": 1e-5}, **_SCALE
    ),
    "rmsnorm": _Normalization("norm", "", {"normalized_shape": None, "weight": None, "eps": None}, **_SCALE),
}
