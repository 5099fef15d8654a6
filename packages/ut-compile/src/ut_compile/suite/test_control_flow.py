"""Branches, loops and side effects. The check feeds values of both signs, so both sides of a branch run."""

from typing import Any

import mindspore as ms
from mindspore import nn, ops

from ut_compile.suite.cases import Case, assert_modes_agree, parametrize_cases

SHAPE = (3, 4)


class TwoLayers(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Dense(4, 4)
        self.second = nn.Dense(4, 4)


class IfOnTensor(TwoLayers):
    def construct(self, x: Any) -> Any:
        if x.sum() > 0:
            return self.first(x)
        return self.second(x) * 2


class IfOnTraining(TwoLayers):
    def construct(self, x: Any) -> Any:
        x = self.first(x)
        return (x, self.second(x)) if self.training else x


class WhileOnTensor(TwoLayers):
    def construct(self, x: Any) -> Any:
        y = self.first(x)
        while y.abs().max() < 10:
            y = y * 3
        return y


class BreakAndContinue(TwoLayers):
    def construct(self, x: Any) -> Any:
        for step in range(5):
            if step == 1:
                continue
            if step == 3:
                break
            x = self.first(x) + step
        return x


class BreakOnTensor(TwoLayers):
    def construct(self, x: Any) -> Any:
        y = x
        for _ in range(2):
            y = self.first(y)
            if x.sum() > 0:
                break
        return y


class LoopOverCells(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.CellList([nn.Dense(4, 4) for _ in range(3)])

    def construct(self, x: Any) -> Any:
        features = []
        for layer in self.layers:
            x = layer(x)
            features.append(x)
        return {"last": x, "all": features}


class Recursion(TwoLayers):
    def repeat(self, x: Any, times: int) -> Any:
        return x if times == 0 else self.repeat(self.first(x), times - 1)

    def construct(self, x: Any) -> Any:
        return self.repeat(x, 3)


class AssignInBranch(TwoLayers):
    def __init__(self) -> None:
        super().__init__()
        self.average = ms.Parameter(ops.ones(4), requires_grad=False)

    def construct(self, x: Any) -> Any:
        if self.training and x.sum() > 0:
            ops.assign(self.average, 0.5 * self.average + x.mean(0))
        return self.first(x)


class StopGradient(TwoLayers):
    def construct(self, x: Any) -> Any:
        return self.first(x) * ops.stop_gradient(self.second(x))


CASES = [
    Case("if-on-tensor", IfOnTensor, [SHAPE], level=0),
    Case("if-on-training", IfOnTraining, [SHAPE]),
    Case("while-on-tensor", WhileOnTensor, [SHAPE]),
    Case("break-and-continue", BreakAndContinue, [SHAPE]),
    Case("break-on-tensor", BreakOnTensor, [SHAPE]),
    Case("loop-over-cells", LoopOverCells, [SHAPE], level=0),
    Case("recursion", Recursion, [SHAPE]),
    Case("assign-in-branch", AssignInBranch, [SHAPE], updates_state=True),
    Case("stop-gradient", StopGradient, [SHAPE]),
]


@parametrize_cases(CASES)
def test_modes_agree(case: Case) -> None:
    assert_modes_agree(case)
