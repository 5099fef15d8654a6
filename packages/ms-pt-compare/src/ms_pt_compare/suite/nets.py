"""Pairs of nets that are equivalent. Each is written once, against a factory that hides the frameworks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LayerFactory:
    nn: Any
    base: type
    method: str
    sequence: Callable[..., Any]
    conv: Callable[[int, int, int, int], Any]
    """Of channels in and out, kernel size and stride; padded to keep the size, and without a bias."""
    linear: Callable[[int, int], Any]
    layer_norm: Callable[[int], Any]
    gelu: Callable[[], Any]
    max_pool: Callable[[], Any]

    def create_cell(self, name: str, forward: Callable[..., Any], **children: Any) -> Any:
        cell = type(name, (self.base,), {self.method: forward})()
        for attribute, child in children.items():
            setattr(cell, attribute, child)
        return cell


def create_mindspore_factory() -> LayerFactory:
    from mindspore import nn

    return LayerFactory(
        nn,
        nn.Cell,
        "construct",
        nn.SequentialCell,
        lambda in_channels, out_channels, size, stride: nn.Conv2d(
            in_channels, out_channels, size, stride, "pad", size // 2
        ),
        nn.Dense,
        lambda width: nn.LayerNorm((width,), epsilon=1e-5),
        lambda: nn.GELU(approximate=False),
        lambda: nn.MaxPool2d(3, 2, "pad", 1),
    )


def create_pytorch_factory() -> LayerFactory:
    from torch import nn

    return LayerFactory(
        nn,
        nn.Module,
        "forward",
        nn.Sequential,
        lambda in_channels, out_channels, size, stride: nn.Conv2d(
            in_channels, out_channels, size, stride, size // 2, bias=False
        ),
        nn.Linear,
        nn.LayerNorm,
        nn.GELU,
        lambda: nn.MaxPool2d(3, 2, 1),
    )


def build_resnet(factory: LayerFactory) -> Any:
    """ResNet-18's structure at a quarter of its width, for inputs of shape (N, 3, H, W)."""

    def build_conv_norm(in_channels: int, out_channels: int, size: int, stride: int) -> Any:
        return factory.sequence(
            factory.conv(in_channels, out_channels, size, stride), factory.nn.BatchNorm2d(out_channels)
        )

    def add_residual(self: Any, x: Any) -> Any:
        return self.relu(self.second(self.relu(self.first(x))) + self.shortcut(x))

    def build_block(in_channels: int, out_channels: int) -> Any:
        stride = out_channels // in_channels
        shortcut = (
            factory.nn.Identity()
            if in_channels == out_channels
            else build_conv_norm(in_channels, out_channels, 1, stride)
        )
        children = {
            "first": build_conv_norm(in_channels, out_channels, 3, stride),
            "second": build_conv_norm(out_channels, out_channels, 3, 1),
            "shortcut": shortcut,
        }
        return factory.create_cell("Block", add_residual, **children, relu=factory.nn.ReLU())

    def classify_image(self: Any, x: Any) -> Any:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))

    widths = (16, 16, 16, 32, 32, 64, 64, 128, 128)
    stem = factory.sequence(build_conv_norm(3, 16, 7, 2), factory.nn.ReLU(), factory.max_pool())
    blocks = factory.sequence(*map(build_block, widths, widths[1:]))
    return factory.create_cell(
        "ResNet", classify_image, stem=stem, blocks=blocks, head=factory.linear(128, 10)
    )


def build_transformer(factory: LayerFactory, width: int = 32, heads: int = 4) -> Any:
    """An encoder for token ids of shape (N, T)."""

    def compute_attention(self: Any, x: Any) -> Any:
        split = (*x.shape[:2], heads, width // heads)
        q, k, v = (part.reshape(split).swapaxes(1, 2) for part in self.qkv(x).chunk(3, -1))
        weights = self.softmax(q @ k.swapaxes(2, 3) * (width // heads) ** -0.5)
        return self.out((weights @ v).swapaxes(1, 2).reshape(x.shape))

    def add_residual(self: Any, x: Any) -> Any:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))

    def build_block() -> Any:
        projections = {"qkv": factory.linear(width, 3 * width), "out": factory.linear(width, width)}
        attention = factory.create_cell(
            "Attention", compute_attention, **projections, softmax=factory.nn.Softmax(-1)
        )
        mlp = factory.sequence(
            factory.linear(width, 4 * width), factory.gelu(), factory.linear(4 * width, width)
        )
        norms = {"norm1": factory.layer_norm(width), "norm2": factory.layer_norm(width)}
        return factory.create_cell("Block", add_residual, **norms, attention=attention, mlp=mlp)

    return factory.sequence(
        factory.nn.Embedding(100, width),
        build_block(),
        build_block(),
        factory.layer_norm(width),
        factory.linear(width, 100),
    )


IMAGE, SEQUENCE = (2, 4, 12, 12), (2, 6, 8)
# Layers that both frameworks make with the same call, or that `LayerFactory` has: how, and the input's shape.
LAYERS: dict[str, tuple[Callable[[LayerFactory], Any], tuple[int, ...]]] = {
    "dense": (lambda factory: factory.linear(8, 5), SEQUENCE),
    "conv": (lambda factory: factory.conv(4, 6, 3, 2), IMAGE),
    "max_pool": (lambda factory: factory.max_pool(), IMAGE),
    "avg_pool": (lambda factory: factory.nn.AvgPool2d(2, 2), IMAGE),
    "adaptive_avg_pool": (lambda factory: factory.nn.AdaptiveAvgPool2d(3), IMAGE),
    "batch_norm": (lambda factory: factory.nn.BatchNorm2d(4), IMAGE),
    "group_norm": (lambda factory: factory.nn.GroupNorm(2, 4), IMAGE),
    "layer_norm": (lambda factory: factory.layer_norm(8), SEQUENCE),
    "gelu": (lambda factory: factory.gelu(), IMAGE),
    "silu": (lambda factory: factory.nn.SiLU(), IMAGE),
    "tanh": (lambda factory: factory.nn.Tanh(), IMAGE),
    "sigmoid": (lambda factory: factory.nn.Sigmoid(), IMAGE),
    "prelu": (lambda factory: factory.nn.PReLU(4), IMAGE),
    "softmax": (lambda factory: factory.nn.Softmax(1), IMAGE),
    "pixel_shuffle": (lambda factory: factory.nn.PixelShuffle(2), IMAGE),
    "lstm": (lambda factory: factory.nn.LSTM(8, 5, 2, bidirectional=True), SEQUENCE),
    "gru": (lambda factory: factory.nn.GRU(8, 16), SEQUENCE),  # Ascend needs a multiple of 16
    "encoder_layer": (lambda factory: factory.nn.TransformerEncoderLayer(8, 2, 16), SEQUENCE),
}
MODELS = {
    "resnet": (build_resnet, (4, 3, 64, 64), "float32"),
    "transformer": (build_transformer, (2, 12), "int32"),
}


def build_net(name: str, factory: LayerFactory) -> Any:
    return (LAYERS[name][0] if name in LAYERS else MODELS[name][0])(factory)


def build_reference(name: str) -> Any:
    """For `-pt ms_pt_compare.suite.nets:build_reference --pt-args "'NAME'"`."""
    return build_net(name, create_pytorch_factory())
