"""Shapes that `set_inputs` leaves open, and shapes that depend on the data."""

import os
from typing import Any

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from tierkit.marks import runs_on
from tierkit.mindspore_setup import DRY_RUN_VARIABLE, use_execution_mode
from tierkit.models.inputs import InputSpec
from ut_compile.suite.cases import VOCABULARY, Case, assert_close, assert_modes_agree, parametrize_cases
from ut_compile.suite.convolution import ConvNet, compute_convolution


class Classifier(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.SequentialCell(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Dense(4 * 4 * 4, 5)

    def construct(self, x: Any) -> Any:
        return self.head(self.features(x).reshape(x.shape[0], 4 * 4 * 4))


class Selection(nn.Cell):
    def construct(self, x: Any) -> Any:
        return x[x > 0] * 2


def dynamic(net: nn.Cell, *shape: int | None, dtype: Any = ms.float32) -> nn.Cell:
    net.set_inputs(ms.Tensor(shape=list(shape), dtype=dtype))
    return net


CASES = [
    Case("batch-of-dense", lambda: dynamic(nn.Dense(4, 3), None, 4), [(2, 4)], level=0),
    Case(
        "batch-of-classifier",
        lambda: dynamic(Classifier(), None, 3, 4, 4),
        [(2, 3, 4, 4)],
        updates_state=True,
    ),
    Case("image-size", lambda: dynamic(ConvNet(3, 2, 3), None, 3, None, None), [(2, 3, 6, 5)]),
    Case("sequence-length", lambda: dynamic(nn.LayerNorm((4,)), None, None, 4), [(2, 3, 4)]),
    Case(
        "tokens",
        lambda: dynamic(nn.Embedding(VOCABULARY, 4), None, None, dtype=ms.int32),
        [InputSpec((2, 5), "int32")],
    ),
]


@parametrize_cases(CASES)
def test_one_graph_serves_every_batch_size(case: Case) -> None:
    report = assert_modes_agree(case, other_batch=True)
    assert [phase.other_batch_recompiles for phase in report.phases.values()] == [False, False]


@runs_on(level=1)
def test_a_static_net_is_compiled_for_each_batch_size() -> None:
    report = assert_modes_agree(Case("static", lambda: nn.Dense(4, 3), [(2, 4)]), other_batch=True)
    assert [phase.other_batch_recompiles for phase in report.phases.values()] == [True, True]


@runs_on(level=1)
@pytest.mark.skipif(DRY_RUN_VARIABLE in os.environ, reason="the stub computes no shape from values")
def test_shape_that_depends_on_the_data() -> None:
    assert_modes_agree(Case("selection", Selection, [(3, 5)]))


@runs_on(level=1)
def test_one_graph_convolves_every_image_size() -> None:
    with use_execution_mode("graph"):
        net = dynamic(ConvNet(3, 2, 3, stride=2, pad_mode="same"), None, 3, None, None)
        for shape in ((1, 3, 8, 8), (2, 3, 7, 10), (1, 3, 5, 4)):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            output = net(ms.Tensor(x)).asnumpy()
            assert_close(
                output,
                compute_convolution(x, net.conv.weight.asnumpy(), stride=2, pad_mode="same"),
            )
    assert len(net.compile_cache) == 1
