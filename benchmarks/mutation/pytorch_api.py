"""The names that `architectures.py` uses, in PyTorch."""

import torch
from torch import nn

Module, Linear, BatchNorm = nn.Module, nn.Linear, nn.BatchNorm2d
create_conv, create_layer_norm = nn.Conv2d, nn.LayerNorm
cat, softmax = torch.cat, torch.softmax
relu, gelu, sigmoid, tanh = torch.relu, nn.functional.gelu, torch.sigmoid, torch.tanh


def arange(count):
    return torch.arange(count).float()
