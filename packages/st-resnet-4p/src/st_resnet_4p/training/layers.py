"""The layers with weights. A convolution comes in two forms, which give the same result.

`NativeConv` is `nn.Conv2d` on NCHW tensors. MindSpore's CPU kernel for that works image by image, which is
slow on maps of a few pixels. `MatmulConv` keeps a map as (1, channels, pixels, batch), so that a convolution
is one matrix product for the whole batch.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Shape:
    """A convolution with "same" padding, on a square map that is `size` wide."""

    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    size: int = 1

    @property
    def output_size(self) -> int:
        return math.ceil(self.size / self.stride)

    @cached_property
    def sources(self) -> Array:
        """For each tap and output pixel, the input pixel that it meets. Padding is one past the last."""
        pixels = np.arange(self.size**2).reshape(self.size, self.size)
        padded = np.pad(pixels, self.kernel // 2, constant_values=pixels.size)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (self.kernel, self.kernel))
        return windows[:: self.stride, :: self.stride].reshape(-1, self.kernel**2).T


class Layer(nn.Cell):
    """What THOR sees: a product of weights, (outputs, fan-in), with patches of the input."""

    def __init__(self, shape: Shape, taps: list[int]):
        super().__init__()
        self.shape, self.taps = shape, taps
        self.fan_in = shape.inputs * len(taps)
        self.probe: Any = None

    def construct(self, x: Any) -> Any:
        y = self.transform(x)
        return y if self.probe is None else self.probe(x, y)

    def transform(self, x: Any) -> Any:
        return self.inner(x)

    def get_weight(self) -> Any:
        return self.inner.weight

    def to_channel_major(self, x: Array) -> Array:
        """An input or output of this layer as (channels, pixels, batch)."""
        return x.reshape(*x.shape[:2], -1).transpose(1, 2, 0)

    def extract_patches(self, x: Array) -> Array:
        """An input as (fan-in, output pixels x batch)."""
        x = self.to_channel_major(x)
        if self.shape.kernel > 1:
            x = np.pad(x, ((0, 0), (0, 1), (0, 0)))
        return x.take(self.shape.sources[self.taps], axis=1).reshape(self.fan_in, -1)

    def load(self, kernel: Array) -> None:
        """Take the weights from an (outputs, inputs, height, width) kernel."""
        kept = kernel.reshape(*kernel.shape[:2], -1).take(self.taps, axis=2)
        self.get_weight().set_data(ms.Tensor(kept.reshape(self.get_weight().shape)))


def list_layers(net: nn.Cell) -> list[Layer]:
    return [cell for _, cell in net.cells_and_names() if isinstance(cell, Layer)]


class Dense(Layer):
    def __init__(self, shape: Shape):
        super().__init__(shape, [0])
        self.inner = nn.Dense(shape.inputs, shape.outputs, weight_init="zeros", bias_init="zeros")


class NativeConv(Layer):
    def __init__(self, shape: Shape):
        super().__init__(shape, list(range(shape.kernel**2)))
        self.inner = nn.Conv2d(
            shape.inputs,
            shape.outputs,
            shape.kernel,
            shape.stride,
            "pad",
            shape.kernel // 2,
            weight_init="zeros",
        )


class MatmulConv(Layer):
    """A tap that meets only padding, as eight of nine do on a 1x1 map, is left out.

    It changes no output and its gradient is exactly zero, so it need be neither stored nor sent.
    """

    def __init__(self, shape: Shape, batch: int):
        super().__init__(shape, np.flatnonzero((shape.sources < shape.size**2).any(axis=1)).tolist())
        sources = shape.sources[self.taps]
        is_reshape = np.array_equal(sources.ravel(), np.arange(shape.size**2))
        self.unfold = None if is_reshape else _Unfold(sources, shape, batch)
        self.weight = ms.Parameter(np.zeros((shape.outputs, self.fan_in), np.float32), name="weight")
        self.product: Any = ops.MatMul()
        # Bare primitives and ready shapes compile several times quicker than `ops` functions.
        self.reshape = ops.Reshape()
        self.patches_shape = (self.fan_in, -1)
        self.output_shape = (1, shape.outputs, shape.output_size**2, -1)

    def transform(self, x: Any) -> Any:
        if self.unfold is not None:
            x = self.unfold(x)
        return self.reshape(self.product(self.weight, self.reshape(x, self.patches_shape)), self.output_shape)

    def get_weight(self) -> Any:
        return self.weight

    def to_channel_major(self, x: Array) -> Array:
        return x[0]


class _Unfold(nn.Cell):
    """From (1, channels, pixels, batch) to (1, channels, taps x output pixels, batch)."""

    def __init__(self, sources: Array, shape: Shape, batch: int):
        super().__init__()
        # A tap meets each pixel at most once, so the way back is a gather too, and a sum over the taps.
        # That is much quicker than the scatter which MindSpore would derive.
        targets = np.full((len(sources), shape.size**2 + 1), sources.size)
        np.put_along_axis(targets, sources, np.arange(sources.size).reshape(sources.shape), axis=1)
        self.sources = ms.Tensor(sources.ravel(), ms.int32)
        self.targets = ms.Tensor(targets[:, :-1], ms.int32)
        self.padding = ms.Tensor(np.zeros((1, shape.inputs, 1, batch), np.float32))
        # Summing as a product with ones is several times quicker than ReduceSum.
        self.ones = ms.Tensor(np.ones((shape.inputs, 1, len(sources)), np.float32))
        self.by_tap, self.input_shape = (shape.inputs, len(sources), -1), (1, shape.inputs, -1, batch)
        self.concat, self.gather = ops.Concat(2), ops.Gather()
        self.product, self.reshape = ops.BatchMatMul(), ops.Reshape()

    def construct(self, x: Any) -> Any:
        return self.gather(self.concat((x, self.padding)), self.sources, 2)

    def bprop(self, x: Any, out: Any, dout: Any) -> Any:
        terms = self.reshape(self.gather(self.concat((dout, self.padding)), self.targets, 2), self.by_tap)
        return (self.reshape(self.product(self.ones, terms), self.input_shape),)
