"""Loss functions."""

from dataclasses import replace
from typing import Any

from ms_pt_compare.layers.kind import LayerKind


def _define_loss(ms_class: str, **parameters: Any) -> LayerKind:
    return LayerKind("loss", ms_class, {"reduction": "mean", **parameters})


KINDS = {
    "crossentropyloss": _define_loss("CrossEntropyLoss", ignore_index=-100, label_smoothing=0.0),
    "nllloss": _define_loss("NLLLoss", ignore_index=-100),
    "mseloss": _define_loss("MSELoss"),
    "l1loss": _define_loss("L1Loss"),
    "smoothl1loss": _define_loss("SmoothL1Loss", beta=1.0),
    "huberloss": _define_loss("HuberLoss", delta=1.0),
    "bceloss": replace(
        _define_loss("BCELoss"),
        known_difference="at 0 and 1, nn.BCELoss clamps differently from PyTorch; BCEWithLogitsLoss does not",
    ),
    "bcewithlogitsloss": _define_loss("BCEWithLogitsLoss"),
    "kldivloss": _define_loss("KLDivLoss"),
}
