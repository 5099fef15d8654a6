"""Layers that resize, pad or flatten."""

from ms_pt_compare.layers.kind import LayerKind, broadcast_setting
from ms_pt_compare.schema.trace import Settings, Shape


class _Upsample(LayerKind):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        settings = super().normalize_settings(arguments, rank, input_shape)
        settings["align_corners"] = bool(settings["align_corners"])
        for name in ("size", "scale_factor"):
            settings[name] = settings[name] and broadcast_setting(settings[name], len(input_shape) - 2)
        return settings

    def translate_settings(self, settings: Settings) -> Settings:
        if "nearest" in settings["mode"]:
            settings["align_corners"] = None
        if settings["scale_factor"]:
            settings |= {
                "scale_factor": tuple(map(float, settings["scale_factor"])),
                "recompute_scale_factor": True,
            }
        return settings

    def describe_known_difference(self, settings: Settings) -> str | None:
        if settings["mode"] == "bicubic":
            return "MindSpore's bicubic resize differs from PyTorch's under any settings"
        if any(scale % 1 for scale in settings["scale_factor"] or ()):
            return "a fractional scale_factor is rounded differently from PyTorch; pass size= on both sides"
        return None


class _Padding(LayerKind):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        settings = super().normalize_settings(arguments, rank, input_shape)
        return settings | {"padding": broadcast_setting(settings["padding"], 2 * rank)}


KINDS = {
    "upsample": _Upsample(
        "resize", "Upsample", {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None}
    ),
    "pixelshuffle": LayerKind("resize", "PixelShuffle", {"upscale_factor": None}),
    "pixelunshuffle": LayerKind("resize", "PixelUnshuffle", {"downscale_factor": None}),
    "flatten": LayerKind("flatten", "Flatten", {"start_dim": 1, "end_dim": -1}),
    "zeropad": _Padding("pad", "ZeroPad{}d", {"padding": None}),
    "constantpad": _Padding("pad", "ConstantPad{}d", {"padding": None, "value": 0}),
    "reflectionpad": _Padding("pad", "ReflectionPad{}d", {"padding": None}),
    "replicationpad": _Padding("pad", "ReplicationPad{}d", {"padding": None}),
    "pad": LayerKind("pad"),
}
