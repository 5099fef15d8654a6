"""Layers that are random in training only."""

import math
import re

import numpy as np

from ms_pt_compare.layers.kind import LayerKind, TrainingProbe
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.schema.trace import Settings

_PROBE_SHAPE = (256, 256)


class _Dropout(LayerKind):
    def translate_settings(self, settings: Settings) -> Settings:
        return {"p": settings["p"]}

    def generate_training_probe(self, settings: Settings) -> TrainingProbe:
        rate = settings["p"]
        relative_standard_error = math.sqrt(rate * (1 - rate) / math.prod(_PROBE_SHAPE)) / (rate or 1)
        ones = np.ones((*_PROBE_SHAPE, *(1,) * settings["rank"]), np.float32)
        tolerance = tolerances.DROPOUT_RATE_STANDARD_ERRORS * relative_standard_error
        return TrainingProbe(ones, None, lambda _: np.asarray(float(rate)), tolerance)


def is_stochastic_class(class_name: str) -> bool:
    """Whether the name is that of a dropout layer or a relative, such as DropPath or StochasticDepth."""
    return bool(re.search(r"Drop(out|Path|Block|Connect)\w*$|StochasticDepth|RReLU", class_name))


KINDS = {
    "dropout": _Dropout("dropout", "Dropout", {"p": 0.5}),
    "channeldropout": _Dropout("dropout", "Dropout{}d", {"p": 0.5}),
}
