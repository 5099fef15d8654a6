"""Faults of MindSpore's. Each is a strict xfail, so the release that mends one says so."""

from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from tierkit.marks import build_marks
from tierkit.mindspore_setup import use_execution_mode
from ut_compile import assert_compiles
from ut_compile.suite.cases import Case, assert_modes_agree

pytestmark = build_marks("cpu", level=1)  # where they have been seen


def mark_known_fault(reason: str) -> pytest.MarkDecorator:
    return pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)


class Pair(NamedTuple):
    first: Any
    second: Any


class ReturnsNamedTuple(nn.Cell):
    def construct(self, x: Any) -> Any:
        return Pair(x * 2, x * 3)


class TwoSoftmaxShapes(nn.Cell):
    def construct(self, x: Any) -> Any:
        return ops.softmax(x), ops.softmax(x[..., :1, :1])


def create_zero_padding() -> nn.Cell:
    return nn.ZeroPad2d((1, 0, 2, 1))


class ClosuresInLoop(nn.Cell):
    def construct(self, x: Any) -> Any:
        scalings = [lambda value: value * factor for factor in (1, 2, 3)]  # noqa: B023
        return scalings[0](x)


@mark_known_fault(
    "a new cell is in eval mode but in the phase 'train', so set_train() finds the eval graph cached"
)
def test_set_train_takes_effect_after_a_first_call() -> None:
    dropout, ones = nn.Dropout(p=0.5), ms.Tensor(np.ones(1000, np.float32))
    with use_execution_mode("graph"):
        dropout(ones)
        assert not dropout.set_train()(ones).asnumpy().all()


@mark_known_fault(
    "in graph mode, the gradient of ops.pad is right at the first call and wrong at every later one"
)
def test_gradient_of_constant_padding() -> None:
    # In a worker, since a dozen more calls of that graph hang the process.
    x = np.random.default_rng(0).standard_normal((2, 4, 6, 6), np.float32)
    assert_compiles(f"{__file__}:create_zero_padding", x, phases="train", other_batch=False, timeout=120)


@mark_known_fault(
    "graph mode binds a loop's variable when a closure is made, not when it is called as Python does"
)
def test_closures_bind_late() -> None:
    assert_modes_agree(Case("closures", ClosuresInLoop, [(3, 8)]))


@mark_known_fault("in graph mode, every gradient that passes through a namedtuple made in construct is zero")
def test_gradient_through_a_namedtuple() -> None:
    assert_modes_agree(Case("namedtuple", ReturnsNamedTuple, [(3, 8)]))


@mark_known_fault(
    "in PyNative mode, softmax's gradient is wrong once one backward pass has had it on (8, 4, 1, 1) too"
)
def test_gradient_of_softmax_on_two_shapes() -> None:
    # In a worker, since the kernel's state outlives the pass.
    x = np.random.default_rng(0).standard_normal((8, 4, 4, 4), np.float32)
    assert_compiles(f"{__file__}:TwoSoftmaxShapes", x, phases="eval", other_batch=False, timeout=120)
