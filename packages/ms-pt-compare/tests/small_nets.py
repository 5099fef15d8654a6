"""Short ways to write a pair of nets, and to say what was found."""

import mindspore as ms
import numpy as np
import torch
from mindspore import nn
from torch import nn as tn

from ms_pt_compare import compare

IMAGE = (2, 4, 8, 8)
WIDTH = 8
TOKENS = (2, 5, WIDTH)


class Port(nn.Cell):
    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in parts.items():
            setattr(self, name, part)

    def construct(self, *inputs):
        return self.code(self, *inputs)


class Original(torch.nn.Module):
    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.code(self, *inputs)


def wrap_layers(ms_part, pt_part, shape=IMAGE, **options):
    """Compare a layer, or a function as a cell's code, under the name `part`."""
    ms_part = ms_part if isinstance(ms_part, nn.Cell) else Port(lambda s, x: s.function(x), function=ms_part)
    pt_part = (
        pt_part
        if isinstance(pt_part, torch.nn.Module)
        else Original(lambda s, x: s.function(x), function=pt_part)
    )
    nets = Port(lambda s, x: s.part(x), part=ms_part), Original(lambda s, x: s.part(x), part=pt_part)
    return compare(*nets, shape, **options)


def list_fault_paths(result):
    """The port's layer for each fault, or PyTorch's where the port has none."""
    return sorted(
        f"pt:{fault.pt_layer}" if fault.ms_layer is None else fault.ms_layer for fault in result.faults
    )


def get_only_fault(result, path):
    assert list_fault_paths(result) == [path], result
    return result.faults[0]


def dense(*names, rows=WIDTH, **kwargs):
    return {name: nn.Dense(WIDTH, rows, **kwargs) for name in names}


def linear(*names, rows=WIDTH, **kwargs):
    return {name: tn.Linear(WIDTH, rows, **kwargs) for name in names}


def parameter(*shape):
    return ms.Parameter(ms.Tensor(np.zeros(shape, np.float32)))


def stack(*names):
    """Layers by name, in both frameworks."""
    made = {
        "conv": lambda: (nn.Conv2d(4, 4, 3), tn.Conv2d(4, 4, 3, 1, 1, bias=False)),
        "bn": lambda: (nn.BatchNorm2d(4), tn.BatchNorm2d(4)),
        "relu": lambda: (nn.ReLU(), tn.ReLU()),
        "drop": lambda: (nn.Dropout(p=0.2), tn.Dropout(0.2)),
    }
    target, reference = zip(*(made[name]() for name in names), strict=True)
    return nn.SequentialCell(*target), tn.Sequential(*reference)
