"""One Conv2d net, compiled through the graph executor for the phases train and eval."""

from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
import pytest

from tierkit.hardware.devices import Tier
from tierkit.marks import build_marks
from tierkit.mindspore_setup import use_execution_mode
from tierkit.mindspore_support.private_api import graph_executor
from ut_compile import non_graph_engine
from ut_compile.suite.cases import assert_close
from ut_compile.suite.convolution import ConvNet, compute_convolution

pytestmark = [*build_marks(level=0), non_graph_engine]
SHAPE = (1, 3, 32, 32)
CONSTANT = np.full(SHAPE, 0.01, np.float32)
# A constant input cannot show a flipped kernel or a shifted window.
RANDOM = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
DATASET_PHASES = {"train": "dataset", "eval": "eval_dataset"}


@pytest.fixture
def net() -> Iterator[ConvNet]:
    ms.set_seed(0)
    with use_execution_mode("graph"):
        yield ConvNet(3, 1, (3, 3), bias_init="zeros")


def assert_convolves(net: ConvNet, x: Any, phase: str) -> None:
    graph_executor.compile(net, ms.Tensor(x), phase=phase)
    output = graph_executor(net, ms.Tensor(x), phase=phase)
    assert (output.shape, output.dtype) == ((1, 1, 30, 30), ms.float32)
    assert_close(output.asnumpy(), compute_convolution(x, net.conv.weight.asnumpy()))


@pytest.mark.parametrize("x", [CONSTANT, RANDOM], ids=["constant", "random"])
def test_compile_train_eval(net: ConvNet, x: Any) -> None:
    for phase in ("train", "eval"):
        assert_convolves(net, x, phase)


def test_compile_train_eval_after_init_dataset(net: ConvNet, tier: Tier) -> None:
    if tier.name == "cpu":
        pytest.skip("init_dataset needs a device's data queue, and the CPU has none")
    for phase, dataset_phase in DATASET_PHASES.items():
        assert graph_executor.init_dataset(phase, 1, 1, [ms.float32], [list(SHAPE)], (), phase=dataset_phase)
        assert_convolves(net, CONSTANT, phase)


def test_phases_are_compiled_and_cached_separately(net: ConvNet) -> None:
    train, train_is_new = graph_executor.compile(net, ms.Tensor(CONSTANT), phase="train")
    with pytest.raises(KeyError, match="eval"):
        graph_executor(net, ms.Tensor(CONSTANT), phase="eval")
    evaluation, eval_is_new = graph_executor.compile(net, ms.Tensor(CONSTANT), phase="eval")
    assert (train_is_new, eval_is_new) == (True, True)
    assert train != evaluation
    assert net.compile_cache == {train, evaluation}
    assert graph_executor.has_compiled(train)
    assert graph_executor.has_compiled(evaluation)


@pytest.mark.parametrize("phase", ["train", "eval"])
def test_a_second_call_is_not_compiled_again(net: ConvNet, phase: str) -> None:
    graph, _ = graph_executor.compile(net, ms.Tensor(CONSTANT), phase=phase)
    for x in (CONSTANT, RANDOM):
        assert graph_executor.compile(net, ms.Tensor(x), phase=phase) == (graph, False)


def test_another_shape_is_compiled_again(net: ConvNet) -> None:
    first, _ = graph_executor.compile(net, ms.Tensor(CONSTANT), phase="train")
    second, is_new = graph_executor.compile(net, ms.Tensor(CONSTANT.repeat(2, axis=0)), phase="train")
    assert is_new
    assert second != first
