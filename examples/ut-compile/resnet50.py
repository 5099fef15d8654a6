"""ResNet-50: `ut-compile resnet50.py -i "[[2,3,64,64]]"`."""

from mindspore import nn, ops


def conv_norm(inputs, outputs, kernel, stride=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, pad_mode="pad", padding=kernel // 2)
    return nn.SequentialCell(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Cell):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.reduce = conv_norm(inputs, width, 1)
        self.mix = conv_norm(width, width, 3, stride)
        self.expand = conv_norm(width, 4 * width, 1)
        self.shortcut = nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)

    def construct(self, x):
        y = ops.relu(self.mix(ops.relu(self.reduce(x))))
        return ops.relu(self.expand(y) + self.shortcut(x))


class TestNet(nn.Cell):
    def __init__(self, depths=(3, 4, 6, 3), classes=1000):
        super().__init__()
        self.stem = nn.SequentialCell(conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, "same"))
        blocks, channels = [], 64
        for stage, depth in enumerate(depths):
            for index in range(depth):
                blocks.append(Bottleneck(channels, 64 << stage, 2 if stage and not index else 1))
                channels = 256 << stage
        self.blocks = nn.SequentialCell(blocks)
        self.head = nn.Dense(channels, classes)

    def construct(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))
