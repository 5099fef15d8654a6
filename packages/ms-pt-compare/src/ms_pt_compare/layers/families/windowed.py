"""Convolutions and pooling layers."""

from dataclasses import replace
from typing import Any

from ms_pt_compare.layers.kind import (
    AFFINE_PARAMETERS,
    HAS_BIAS,
    LayerKind,
    Probe,
    broadcast_setting,
    collapse_setting,
)
from ms_pt_compare.schema.fixes import LayerSpec
from ms_pt_compare.schema.trace import Settings, Shape

_PADDING_CLASSES = {"reflect": "ReflectionPad{}d", "replicate": "ReplicationPad{}d"}


def _expand_padding(padding: Any, rank: int) -> tuple[int, ...]:
    """The leading and trailing padding of each axis in turn."""
    sizes = broadcast_setting(0 if padding == "valid" else padding, rank)
    return sizes if len(sizes) == 2 * rank else tuple(size for size in sizes for _ in range(2))


def _split_padding(totals: list[int]) -> tuple[int, ...]:
    return tuple(half for total in totals for half in (total // 2, total - total // 2))


class _Windowed(LayerKind):
    def translate_settings(self, settings: Settings) -> Settings:
        padding = settings.pop("padding")
        arguments = {
            name: collapse_setting(value) if isinstance(value, tuple) else value
            for name, value in settings.items()
        }
        is_pool = self.family == "pool"
        if padding == "same":
            return {**arguments, "pad_mode": "same"}
        needs_pad_mode = arguments.get("ceil_mode") or (is_pool and arguments.get("dilation", 1) != 1)
        if not needs_pad_mode and not any(padding):
            return {**arguments, "pad_mode": "valid"}
        return {
            **arguments,
            "pad_mode": "pad",
            "padding": collapse_setting(padding[::2] if is_pool else padding),
        }

    def generate_probes(self, settings: Settings, input_shape: Shape) -> list[Probe]:
        """The smallest input with two windows; with a stride, also one that the stride does not divide."""
        if len(input_shape) != settings["rank"] + 2:
            return []
        dilations = settings.get("dilation", (1,) * settings["rank"])
        windows = zip(settings["kernel_size"], dilations, settings["stride"], strict=True)
        sizes = [(dilation * (size - 1) // stride + 2) * stride for size, dilation, stride in windows]
        increments = (0, 1) if max(settings["stride"]) > 1 else (0,)
        return [Probe((1, input_shape[1], *(size + increment for size in sizes))) for increment in increments]


class _Convolution(_Windowed):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        weight_shape, groups = arguments["weight"], arguments["groups"]
        settings = {
            "in_channels": weight_shape[1] * groups,
            "out_channels": weight_shape[0],
            "kernel_size": weight_shape[-rank:],
            "stride": broadcast_setting(arguments["stride"], rank),
            "padding": arguments["padding"],
            "dilation": broadcast_setting(arguments["dilation"], rank),
            "groups": groups,
            "bias": arguments["bias"] is not None,
            "rank": rank,
        }
        extents = [
            step * (size - 1)
            for size, step in zip(settings["kernel_size"], settings["dilation"], strict=True)
        ]
        return settings | self._normalize_padding(arguments, settings, extents)

    def _normalize_padding(self, arguments: Settings, settings: Settings, extents: list[int]) -> Settings:
        padding = settings["padding"]
        if padding != "same":
            padding = _expand_padding(padding, settings["rank"])
        elif all(
            stride == 1 or extent == 0 for extent, stride in zip(extents, settings["stride"], strict=True)
        ):
            padding = _split_padding(extents)  # it does not depend on the input's size
        return {"padding": padding, "padding_mode": arguments.get("padding_mode", "zeros")}

    def build_layer_spec(self, settings: Settings) -> LayerSpec | None:
        settings = dict(settings)
        mode, padding, rank = settings.pop("padding_mode", "zeros"), settings["padding"], settings["rank"]
        if mode == "zeros" or not any(padding):
            return super().build_layer_spec(settings)
        spec = super().build_layer_spec({**settings, "padding": (0,)})
        if mode not in _PADDING_CLASSES or spec is None:
            return None
        last_axis_first = tuple(
            size for axis in reversed(range(rank)) for size in padding[2 * axis : 2 * axis + 2]
        )
        padding_layer = LayerSpec(_PADDING_CLASSES[mode].format(rank), {"padding": last_axis_first})
        return replace(spec, preceding_layer=padding_layer)


class _TransposedConvolution(_Convolution):
    def _normalize_padding(self, arguments: Settings, settings: Settings, extents: list[int]) -> Settings:
        """Its padding crops the output, and `output_padding` reduces the trailing crop."""
        padding, rank = settings["padding"], settings["rank"]
        if padding == "same":
            strides = settings["stride"]
            padding = _split_padding(
                [max(extent + 1 - step, 0) for extent, step in zip(extents, strides, strict=True)]
            )
        reductions = [
            end for size in broadcast_setting(arguments["output_padding"], rank) for end in (0, size)
        ]
        crops = zip(_expand_padding(padding, rank), reductions, strict=True)
        return {
            "in_channels": settings["out_channels"],
            "out_channels": settings["in_channels"],
            "padding": tuple(crop - reduction for crop, reduction in crops),
            "appended_zeros": broadcast_setting(arguments.get("appended_zeros", 0), rank),
        }

    def translate_settings(self, settings: Settings) -> Settings:
        appended_zeros, padding = settings.pop("appended_zeros"), settings["padding"]
        if min(padding) < 0:  # beyond the kernel's extent the output is zero
            appended_zeros = tuple(max(-size, 0) for size in padding[1::2])
            settings["padding"] = tuple(max(size, 0) for size in padding)
        if len(appended_zeros) > 1:
            settings["output_padding"] = appended_zeros
        return super().translate_settings(settings)


class _Pool(_Windowed):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        padding = "same" if arguments["padding"] == "same" else _expand_padding(arguments["padding"], rank)
        settings = {
            "kernel_size": broadcast_setting(arguments["kernel_size"], rank),
            "stride": broadcast_setting(arguments["stride"] or arguments["kernel_size"], rank),
            "padding": padding,
            "ceil_mode": bool(arguments["ceil_mode"]),
            "rank": rank,
        }
        if "dilation" in self.parameters:
            settings["dilation"] = broadcast_setting(arguments["dilation"], rank)
        elif padding == "same" or any(padding):
            settings["count_include_pad"] = arguments["count_include_pad"]
        return settings


class _AdaptivePool(LayerKind):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        return {"output_size": broadcast_setting(arguments["output_size"], rank), "rank": rank}

    def translate_settings(self, settings: Settings) -> Settings:
        return {"output_size": collapse_setting(settings["output_size"])}


_CONVOLUTION = {**AFFINE_PARAMETERS, "stride": 1, "padding": 0}
_CONVOLUTION_NAMES = {**HAS_BIAS, "groups": "group"}
_POOL = {"kernel_size": None, "stride": None, "padding": 0}
KINDS = {
    "conv": _Convolution(
        "linear", "Conv{}d", {**_CONVOLUTION, "dilation": 1, "groups": 1}, _CONVOLUTION_NAMES
    ),
    "convtranspose": _TransposedConvolution(
        "linear",
        "Conv{}dTranspose",
        {**_CONVOLUTION, "output_padding": 0, "groups": 1, "dilation": 1},
        _CONVOLUTION_NAMES,
    ),
    "maxpool": _Pool("pool", "MaxPool{}d", {**_POOL, "dilation": 1, "ceil_mode": False}),
    "avgpool": _Pool("pool", "AvgPool{}d", {**_POOL, "ceil_mode": False, "count_include_pad": True}),
    "adaptiveavgpool": _AdaptivePool("pool", "AdaptiveAvgPool{}d", {"output_size": None}),
    "adaptivemaxpool": _AdaptivePool("pool", "AdaptiveMaxPool{}d", {"output_size": None}),
}
