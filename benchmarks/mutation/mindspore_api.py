"""The names that `architectures.py` uses, in MindSpore."""

from mindspore import nn, ops

Module, Linear, BatchNorm = nn.Cell, nn.Dense, nn.BatchNorm2d
cat, softmax = ops.cat, ops.softmax
relu, gelu, sigmoid, tanh = ops.relu, ops.gelu, ops.sigmoid, ops.tanh


def create_conv(in_channels, out_channels, size, stride, padding):
    return nn.Conv2d(in_channels, out_channels, size, stride, "pad", padding, has_bias=True)


def create_layer_norm(width, eps):
    return nn.LayerNorm((width,), epsilon=eps)


def arange(count):
    return ops.arange(count).float()
