"""Three versions of a small net. All run in PyNative mode; only the first is right in graph mode."""

from mindspore import nn, ops


class Features(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, stride=2)
        self.norm = nn.BatchNorm2d(8)

    def construct(self, x):
        return ops.relu(self.norm(self.conv(x)))


class Pool(nn.Cell):
    def construct(self, x):
        return x.mean((2, 3))


class ForgivingPool(nn.Cell):
    def construct(self, x):
        try:
            return x.mean((2, 3))
        except ValueError:
            return x


class MaskedPool(nn.Cell):
    def mask_first_row(self, x):
        x[:, :, 0] = 0

    def construct(self, x):
        x = x + 1
        self.mask_first_row(x)
        return x.mean((2, 3))


class TestNet(nn.Cell):
    def __init__(self, pool=Pool):
        super().__init__()
        self.features = Features()
        self.pool = pool()
        self.head = nn.Dense(8, 10)

    def construct(self, x):
        return self.head(self.pool(self.features(x)))


def does_not_compile():
    return TestNet(ForgivingPool)


def silently_differs():
    return TestNet(MaskedPool)
