"""Common layers and blocks, compiled for train and eval and compared with PyNative mode."""

from typing import Any

from mindspore import nn, ops

from tierkit.models.inputs import InputSpec
from ut_compile.suite.cases import VOCABULARY, Case, assert_modes_agree, parametrize_cases

VECTORS, SEQUENCE, IMAGE, VOLUME = (3, 8), (2, 3, 8), (2, 4, 6, 6), (2, 2, 4, 4, 4)
TOKENS = InputSpec((2, 5), "int32")


class Residual(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.SequentialCell(
            nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)
        )

    def construct(self, x: Any) -> Any:
        return ops.relu(x + self.body(x))


class SqueezeExcite(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.SequentialCell(nn.Dense(4, 2), nn.SiLU(), nn.Dense(2, 4), nn.Sigmoid())

    def construct(self, x: Any) -> Any:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


class TiedEmbedding(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)

    def construct(self, tokens: Any) -> Any:
        return ops.matmul(self.embedding(tokens), self.embedding.embedding_table.T)


class SharedNorm(nn.Cell):
    """The two updates of the running statistics must keep their order."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def construct(self, x: Any) -> Any:
        return self.norm(x), self.norm(2 * x + 1)


CASES = [
    Case("Dense", lambda: nn.Dense(8, 5), [VECTORS], level=0),
    Case("Conv1d", lambda: nn.Conv1d(3, 4, 3), [SEQUENCE]),
    Case("Conv3d", lambda: nn.Conv3d(2, 3, 2), [VOLUME]),
    Case("Conv2dTranspose", lambda: nn.Conv2dTranspose(4, 3, 3, 2), [IMAGE]),
    Case("BatchNorm1d", lambda: nn.BatchNorm1d(8), [VECTORS], updates_state=True),
    Case("BatchNorm2d", lambda: nn.BatchNorm2d(4), [IMAGE], updates_state=True, level=0),
    Case("BatchNorm3d", lambda: nn.BatchNorm3d(2), [VOLUME], updates_state=True),
    Case("LayerNorm", lambda: nn.LayerNorm((8,)), [SEQUENCE], level=0),
    Case("GroupNorm", lambda: nn.GroupNorm(2, 4), [IMAGE]),
    Case("MaxPool1d", lambda: nn.MaxPool1d(2, 2), [SEQUENCE]),
    Case("MaxPool2d", lambda: nn.MaxPool2d(3, 2, "same"), [IMAGE], level=0),
    Case("AvgPool1d", lambda: nn.AvgPool1d(2, 2), [SEQUENCE]),
    Case("AvgPool2d", lambda: nn.AvgPool2d(2, 2), [IMAGE]),
    Case("AdaptiveAvgPool2d", lambda: nn.AdaptiveAvgPool2d(2), [IMAGE]),
    Case("AdaptiveMaxPool2d", lambda: nn.AdaptiveMaxPool2d(2), [IMAGE]),
    Case("Dropout", lambda: nn.Dropout(p=0.5), [VECTORS], level=0),
    Case("Dropout2d", lambda: nn.Dropout2d(0.5), [IMAGE]),
    Case("Embedding", lambda: nn.Embedding(VOCABULARY, 8), [TOKENS], level=0),
    Case("ReLU", nn.ReLU, [VECTORS]),
    Case("LeakyReLU", nn.LeakyReLU, [VECTORS]),
    Case("RReLU", nn.RReLU, [VECTORS]),
    Case("PReLU", lambda: nn.PReLU(4), [IMAGE]),
    Case("GELU", nn.GELU, [VECTORS]),
    Case("GELU-exact", lambda: nn.GELU(approximate=False), [VECTORS]),
    Case("HSwish", nn.HSwish, [VECTORS]),
    Case("Tanh", nn.Tanh, [VECTORS]),
    Case("Softmax", nn.Softmax, [VECTORS]),
    Case("LogSoftmax", nn.LogSoftmax, [VECTORS]),
    Case("GLU", nn.GLU, [VECTORS]),
    Case("Flatten", nn.Flatten, [IMAGE]),
    Case("Pad", lambda: nn.Pad(((0, 0), (0, 0), (2, 1), (1, 0))), [IMAGE]),
    Case("ReflectionPad2d", lambda: nn.ReflectionPad2d(1), [IMAGE]),
    Case("PixelShuffle", lambda: nn.PixelShuffle(2), [IMAGE]),
    Case("Upsample", lambda: nn.Upsample((9, 9), mode="bilinear"), [IMAGE]),
    Case("MSELoss", nn.MSELoss, [VECTORS, VECTORS]),
    Case("CrossEntropyLoss", nn.CrossEntropyLoss, [(3, VOCABULARY), InputSpec((3,), "int32")]),
    Case("MultiheadAttention", lambda: nn.MultiheadAttention(8, 2, dropout=0.2), [SEQUENCE] * 3),
    Case("TransformerEncoderLayer", lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), [SEQUENCE]),
    Case("RNN", lambda: nn.RNN(8, 4), [SEQUENCE]),
    Case("GRU", lambda: nn.GRU(8, 16), [SEQUENCE]),  # Ascend needs a multiple of 16
    Case("LSTM", lambda: nn.LSTM(8, 4), [SEQUENCE]),
    Case("LSTM-bidirectional", lambda: nn.LSTM(8, 4, bidirectional=True), [SEQUENCE]),
    Case("GRUCell", lambda: nn.GRUCell(8, 4), [VECTORS, (3, 4)]),
    Case("residual-block", Residual, [IMAGE], updates_state=True, level=0),
    Case("squeeze-excite", SqueezeExcite, [IMAGE]),
    Case("tied-embedding", TiedEmbedding, [TOKENS]),
    Case("shared-norm", SharedNorm, [IMAGE], updates_state=True),
]


@parametrize_cases(CASES)
def test_modes_agree(case: Case) -> None:
    assert_modes_agree(case)
