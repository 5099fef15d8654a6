"""The MindSpore ports of pt_nets.py."""

from mindspore import Parameter, Tensor, nn, ops


def build_conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Cell:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, "pad", kernel // 2)
    return nn.SequentialCell(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Cell):
    def __init__(self, inputs: int, narrow: int, stride: int):
        super().__init__()
        self.reduce = build_conv_norm(inputs, narrow, 1)
        self.spatial = build_conv_norm(narrow, narrow, 3, stride)
        self.expand = build_conv_norm(narrow, 4 * narrow, 1)
        self.project = None if inputs == 4 * narrow else build_conv_norm(inputs, 4 * narrow, 1, stride)
        self.relu = nn.ReLU()

    def construct(self, x: Tensor) -> Tensor:
        branch = self.expand(self.relu(self.spatial(self.relu(self.reduce(x)))))
        return self.relu(branch + (x if self.project is None else self.project(x)))


class ResNet50(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.SequentialCell(build_conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, "pad", 1))
        blocks, channels = [], 64
        for stage, count in enumerate((3, 4, 6, 3)):
            for index in range(count):
                blocks.append(Bottleneck(channels, 64 * 2**stage, 2 if stage and not index else 1))
                channels = 256 * 2**stage
        self.blocks = nn.SequentialCell(blocks)
        self.head = nn.Dense(channels, 1000)

    def construct(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class WrongResNet50(ResNet50):
    """Three faults: in stem.2, blocks.7.spatial.0 and blocks.10.expand.1."""

    def __init__(self) -> None:
        super().__init__()
        self.stem[2] = nn.MaxPool2d(3, 2, "same")
        self.blocks[7].spatial[0] = nn.Conv2d(256, 256, 3, 2)
        self.blocks[10].expand[1] = nn.BatchNorm2d(1024, eps=1e-3)


class EncoderBlock(nn.Cell):
    def __init__(self, width: int):
        super().__init__()
        self.heads = width // 64
        self.norm1 = nn.LayerNorm((width,), epsilon=1e-5)
        self.qkv = nn.Dense(width, 3 * width)
        self.merge = nn.Dense(width, width)
        self.norm2 = nn.LayerNorm((width,), epsilon=1e-5)
        self.mlp = nn.SequentialCell(
            nn.Dense(width, 4 * width), nn.GELU(approximate=False), nn.Dense(4 * width, width)
        )

    def construct(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(batch, tokens, 3, self.heads, 64).permute(2, 0, 3, 1, 4)
        weights = ops.softmax(ops.matmul(qkv[0], qkv[1].swapaxes(2, 3)) / 8, -1)
        x = x + self.merge(ops.matmul(weights, qkv[2]).swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(self.norm2(x))


class ViT(nn.Cell):
    def __init__(self, width: int = 768, depth: int = 12, patch: int = 16):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch, "valid", has_bias=True)
        self.position = Parameter(ops.zeros((1, (224 // patch) ** 2, width)))
        self.blocks = nn.SequentialCell([EncoderBlock(width) for _ in range(depth)])
        self.norm = nn.LayerNorm((width,), epsilon=1e-5)
        self.head = nn.Dense(width, 1000)

    def construct(self, x: Tensor) -> Tensor:
        tokens = self.patches(x).flatten(start_dim=2).swapaxes(1, 2) + self.position
        return self.head(self.norm(self.blocks(tokens)).mean(1))


class MLP(nn.SequentialCell):
    def __init__(self, depth: int = 3):
        layers = []
        for _ in range(depth):
            layers += [nn.Dense(64, 64), nn.LayerNorm((64,), epsilon=1e-5), nn.LeakyReLU(0.8)]
        super().__init__(layers)


class WideMaps(nn.SequentialCell):
    def __init__(self, depth: int):
        layers = []
        for _ in range(depth):
            layers += [nn.Conv2d(16, 16, 1, has_bias=True), nn.LeakyReLU(0.8)]
        super().__init__(layers)


def library(name: str) -> nn.Cell:
    import mindcv

    return mindcv.create_model(name)


class Recurrent(nn.Cell):
    def __init__(self):
        super().__init__()
        self.input_layer, self.hidden_layer = nn.Dense(16, 16), nn.Dense(16, 16)

    def construct(self, x):
        hidden = x[:, 0] * 0
        for step in range(x.shape[1]):
            hidden = ops.tanh(self.input_layer(x[:, step]) + 0.5 * self.hidden_layer(hidden))
        return hidden


class WrongRecurrent(nn.Cell):
    def __init__(self):
        super().__init__()
        self.input_layer, self.hidden_layer = nn.Dense(16, 16), nn.Dense(16, 16)

    def construct(self, x):
        hidden = x[:, 0] * 0
        for step in range(x.shape[1]):
            hidden = ops.tanh(self.input_layer(x[:, step]) + 0.25 * self.hidden_layer(hidden))
        return hidden
