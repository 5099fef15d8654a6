"""ResNet v1.5 with bottleneck blocks, and its loss."""

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.training.layers import Dense, Layer, MatmulConv, NativeConv, Shape, list_layers

_EXPANSION = 4
_HEAD_DEVIATION = 0.01


class ConvNorm(nn.Cell):
    def __init__(self, conv: Layer, momentum: float, gamma: float = 1.0):
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.shape.outputs, momentum=momentum, gamma_init=gamma)

    def construct(self, x: Any) -> Any:
        return self.norm(self.conv(x))


class Bottleneck(nn.Cell):
    def __init__(self, reduce: ConvNorm, mix: ConvNorm, expand: ConvNorm, shortcut: ConvNorm | None):
        super().__init__()
        self.reduce, self.mix, self.expand, self.shortcut = reduce, mix, expand, shortcut
        self.relu, self.add = ops.ReLU(), ops.Add()

    def construct(self, x: Any) -> Any:
        branch = self.expand(self.relu(self.mix(self.relu(self.reduce(x)))))
        if self.shortcut is not None:
            x = self.shortcut(x)
        return self.relu(self.add(branch, x))


class ResNet(nn.Cell):
    """The plan's net. One seed gives the same weights on every rank, in either form of convolution."""

    def __init__(self, plan: Plan):
        super().__init__()
        net = plan.profile.net
        self.batch_last = plan.convolutions == "matmul"

        def create_conv_norm(shape: Shape, gamma: float = 1.0) -> ConvNorm:
            conv = MatmulConv(shape, plan.profile.data.batch) if self.batch_last else NativeConv(shape)
            return ConvNorm(conv, net.norm_momentum, gamma)

        stem = Shape(3, net.width, 7, 2, plan.profile.data.image_size)
        self.stem = create_conv_norm(stem)
        self.relu = ops.ReLU()
        self.pool, self.stem_size = ops.MaxPool(3, 2, "same"), stem.output_size
        size, channels, blocks = math.ceil(stem.output_size / 2), net.width, []
        for stage, count in enumerate(net.blocks):
            narrow = net.width * 2**stage
            wide = narrow * _EXPANSION
            for index in range(count):
                mix = Shape(narrow, narrow, 3, 2 if stage and not index else 1, size)
                blocks.append(
                    Bottleneck(
                        create_conv_norm(Shape(channels, narrow, size=size)),
                        create_conv_norm(mix),
                        create_conv_norm(Shape(narrow, wide, size=mix.output_size), net.last_gamma),
                        None if index else create_conv_norm(Shape(channels, wide, 1, mix.stride, size)),
                    )
                )
                size, channels = mix.output_size, wide
        self.body = nn.SequentialCell(blocks)
        self.head = Dense(Shape(channels, plan.classes))
        self._initialize_weights(plan.profile.run.seed)

    def construct(self, images: Any) -> Any:
        if not self.batch_last:
            return self.head(self.body(self.pool(self.relu(self.stem(images)))).mean((2, 3)))
        batch, channels = images.shape[:2]
        x = self.relu(self.stem(images.reshape(batch, -1).T.reshape(1, channels, -1, batch)))
        width, size = x.shape[1], self.stem_size
        x = self.pool(x.reshape(-1, batch).T.reshape(batch, width, size, size))
        x = self.body(x.reshape(batch, -1).T.reshape(1, width, -1, batch))
        return self.head(x.mean((0, 2)).T)

    def _initialize_weights(self, seed: int) -> None:
        generator = np.random.default_rng(seed)
        for layer in list_layers(self):
            shape = layer.shape
            kernel = generator.standard_normal((shape.outputs, shape.inputs, shape.kernel**2), np.float32)
            kernel *= _HEAD_DEVIATION if layer is self.head else math.sqrt(2 / kernel[0].size)
            layer.load(kernel)


class Loss(nn.LossBase):
    """Cross entropy. The right class gets 1 - `smoothing`, and the others share the rest."""

    def __init__(self, plan: Plan):
        super().__init__()
        smoothing, self.classes = plan.profile.data.label_smoothing, plan.classes
        self.on_value = ms.Tensor(1 - smoothing, ms.float32)
        self.off_value = ms.Tensor(smoothing / (self.classes - 1), ms.float32)
        self.one_hot = ops.OneHot()
        self.cross_entropy = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, logits: Any, labels: Any) -> Any:
        return self.cross_entropy(logits, self.one_hot(labels, self.classes, self.on_value, self.off_value))
