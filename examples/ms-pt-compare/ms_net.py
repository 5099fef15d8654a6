"""A port of pt_net.py that reads well and is wrong in four places."""

from mindspore import nn, ops


class Block(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm((width,))
        self.fc1 = nn.Dense(width, 4 * width)
        self.act = nn.GELU(approximate=False)
        self.fc2 = nn.Dense(4 * width, width)

    def construct(self, x):
        return self.fc2(self.act(self.fc1(self.norm(x))))


class TestNet(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 32, 3, stride=2)
        self.bn = nn.BatchNorm2d(32, momentum=0.1)
        self.block = Block(32)
        self.head = nn.Dense(32, 10)

    def construct(self, x):
        x = ops.relu(self.bn(self.conv(x)))
        x = self.block(x.flatten(start_dim=2).swapaxes(1, 2))
        return self.head(x.mean(1))
