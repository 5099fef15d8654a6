import mindspore as ms
import numpy as np
from mindspore import nn, ops


class TestNet(nn.Cell):
    def __init__(self, is_correct=True):
        super().__init__()
        padding = {"pad_mode": "pad", "padding": 1} if is_correct else {}
        self.conv = nn.Conv2d(2, 4, 3, stride=2, has_bias=True, **padding)
        self.bn = nn.BatchNorm2d(4, momentum=0.9 if is_correct else 0.1)
        self.drop = nn.Dropout(p=0.25)
        self.head = nn.Dense(4, 3)
        self.scale = ms.Tensor(np.linspace(1, 2, 4), ms.float32)

    def construct(self, x):
        x = ops.gelu(self.bn(self.conv(x))).mean((2, 3))
        return self.head(self.drop(x * self.scale)), x


loss_fn = lambda output: (output[0] ** 2).mean()  # noqa: E731


def make_optimizer(params):
    return nn.SGD(params, 0.1)
