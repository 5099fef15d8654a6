"""The PyTorch references of bench_ms_pt_compare.py. ms_nets.py has their ports."""

import torch
from torch import nn


def build_conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, narrow: int, stride: int):
        super().__init__()
        self.reduce = build_conv_norm(inputs, narrow, 1)
        self.spatial = build_conv_norm(narrow, narrow, 3, stride)
        self.expand = build_conv_norm(narrow, 4 * narrow, 1)
        self.project = None if inputs == 4 * narrow else build_conv_norm(inputs, 4 * narrow, 1, stride)
        self.relu = nn.ReLU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.expand(self.relu(self.spatial(self.relu(self.reduce(x)))))
        return self.relu(branch + (x if self.project is None else self.project(x)))


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(build_conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        blocks, channels = [], 64
        for stage, count in enumerate((3, 4, 6, 3)):
            for index in range(count):
                blocks.append(Bottleneck(channels, 64 * 2**stage, 2 if stage and not index else 1))
                channels = 256 * 2**stage
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class EncoderBlock(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.heads = width // 64
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, tokens, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(batch, tokens, 3, self.heads, 64).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2])
        x = x + self.merge(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    """For 224x224 images. The defaults give ViT-B/16's size."""

    def __init__(self, width: int = 768, depth: int = 12, patch: int = 16):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.position = nn.Parameter(0.02 * torch.randn(1, (224 // patch) ** 2, width))
        self.blocks = nn.Sequential(*(EncoderBlock(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.position
        return self.head(self.norm(self.blocks(tokens)).mean(1))


class MLP(nn.Sequential):
    def __init__(self, depth: int = 3):
        super().__init__()
        for _ in range(depth):
            self.extend([nn.Linear(64, 64), nn.LayerNorm(64), nn.LeakyReLU(0.8)])


class WideMaps(nn.Sequential):
    """Large activations and next to no weights."""

    def __init__(self, depth: int):
        super().__init__()
        for _ in range(depth):
            self.extend([nn.Conv2d(16, 16, 1), nn.LeakyReLU(0.8)])


def library(name: str) -> nn.Module:
    # timm imports torchvision, whose compiled operators do not load beside a CPU build of torch.
    for operator in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, operator):
            torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")
    import timm

    return timm.create_model(name)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layer, self.hidden_layer = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        hidden = x[:, 0] * 0
        for step in range(x.shape[1]):
            hidden = torch.tanh(self.input_layer(x[:, step]) + 0.5 * self.hidden_layer(hidden))
        return hidden
