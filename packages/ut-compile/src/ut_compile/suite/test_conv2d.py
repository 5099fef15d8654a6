"""Conv2d's arguments: against NumPy, against PyNative mode, and the errors that wrong ones must raise."""

import math
from dataclasses import dataclass, field
from typing import Any

import mindspore as ms
import numpy as np
import pytest

from tierkit.marks import runs_on
from tierkit.mindspore_setup import use_execution_mode
from ut_compile.suite.cases import Case, assert_close, assert_modes_agree, parametrize_cases
from ut_compile.suite.convolution import ConvNet, compute_convolution

SHAPE = (2, 4, 9, 8)  # one odd side and one even: "same" pads them differently


@dataclass(frozen=True)
class Conv:
    name: str
    geometry: dict[str, Any] = field(default_factory=dict)
    kernel: int | tuple[int, int] = 3
    has_bias: bool = False
    level: int = 1
    tiers: tuple[str, ...] = ()

    def build(self) -> ConvNet:
        bias = {"has_bias": True, "bias_init": "normal"} if self.has_bias else {}
        return ConvNet(4, 8, self.kernel, **self.geometry, **bias)


CONVOLUTIONS = [
    Conv("valid", {"pad_mode": "valid"}),
    Conv("same", {"pad_mode": "same"}),
    Conv("same-even-kernel", {"pad_mode": "same"}, kernel=2),
    Conv("same-stride-2", {"pad_mode": "same", "stride": 2}, level=0),
    Conv("same-dilation-2", {"pad_mode": "same", "dilation": 2}),
    Conv("pad-1", {"padding": 1}),
    Conv("pad-each-side", {"padding": (0, 1, 2, 3)}),
    Conv("stride-2-by-3", {"padding": 1, "stride": (2, 3)}),
    Conv("dilation-2-by-1", {"dilation": (2, 1)}),
    Conv("kernel-1", kernel=1),
    Conv("kernel-1-by-5", kernel=(1, 5)),
    Conv("groups-2", {"group": 2}),
    Conv("depthwise", {"group": 4, "padding": 1}),
    Conv("bias", has_bias=True),
    Conv("all-at-once", {"padding": 2, "stride": 2, "dilation": 2, "group": 2}, has_bias=True, level=0),
]
FAN_IN, FAN_OUT = 16 * 9, 32 * 9
INITIALISERS = {  # the weights' mean and standard deviation
    "zeros": (0, 0),
    "ones": (1, 0),
    0.25: (0.25, 0),
    "normal": (0, 0.01),
    "uniform": (0, 0.07 / math.sqrt(3)),
    "he_normal": (0, math.sqrt(2 / FAN_IN)),
    "he_uniform": (0, math.sqrt(2 / FAN_IN)),
    "xavier_uniform": (0, math.sqrt(2 / (FAN_IN + FAN_OUT))),
    None: (0, math.sqrt(1 / (3 * FAN_IN))),
}
WRONG_ARGUMENTS = {
    "no-channels": ({"in_channels": 0}, ValueError, "in_channels"),
    "zero-kernel": ({"kernel_size": 0}, ValueError, "kernel_size"),
    "float-kernel": ({"kernel_size": 3.0}, TypeError, "integer or tuple"),
    "zero-stride": ({"stride": 0}, ValueError, "stride"),
    "zero-dilation": ({"dilation": 0}, ValueError, "dilation"),
    "unknown-pad-mode": ({"pad_mode": "reflect"}, ValueError, "pad_mode"),
    "negative-padding": ({"padding": -1}, ValueError, "padding"),
    "two-paddings": ({"padding": (1, 2)}, ValueError, "pad"),
    "padding-with-same": ({"pad_mode": "same", "padding": 1}, ValueError, "pad"),
    "groups-do-not-divide": ({"group": 3}, ValueError, "group"),
    "bias-is-not-bool": ({"has_bias": "yes"}, TypeError, "has_bias"),
    "unknown-initialiser": ({"weight_init": "nothing"}, ValueError, "nothing"),
}
WRONG_INPUTS = {
    "channels": ((2, 5, 9, 8), "C_in"),
    "rank": ((9, 8), "rank|dim|shape"),
    "smaller-than-kernel": ((2, 4, 2, 2), "shape|size"),
}


@parametrize_cases(CONVOLUTIONS)
def test_graph_mode_matches_numpy(case: Conv) -> None:
    ms.set_seed(0)
    net, x = case.build(), np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    bias = net.conv.bias.asnumpy() if case.has_bias else None
    expected = compute_convolution(x, net.conv.weight.asnumpy(), bias, **case.geometry)
    with use_execution_mode("graph"):
        for training in (True, False):
            assert_close(net.set_train(training)(ms.Tensor(x)).asnumpy(), expected)


@parametrize_cases(CONVOLUTIONS)
def test_modes_agree(case: Conv) -> None:
    assert_modes_agree(Case(case.name, case.build, [SHAPE]))


@runs_on(level=1)
@pytest.mark.parametrize("initialiser", INITIALISERS)
def test_compiled_net_uses_the_initialiser(initialiser: Any) -> None:
    ms.set_seed(0)
    net = ConvNet(16, 32, 3, weight_init=initialiser, has_bias=True, bias_init="ones")
    x = np.random.default_rng(0).standard_normal((1, 16, 4, 4), np.float32)
    with use_execution_mode("graph"):  # the weights get their values as the net is first compiled
        outputs = [net.set_train(training)(ms.Tensor(x)).asnumpy() for training in (True, False)]
    weight, (mean, deviation) = net.conv.weight.asnumpy(), INITIALISERS[initialiser]
    assert weight.mean() == pytest.approx(mean, abs=deviation / 10)
    assert weight.std() == pytest.approx(deviation, rel=0.05)
    for output in outputs:
        assert_close(output, compute_convolution(x, weight, np.ones(32)))


@runs_on(level=0)
@pytest.mark.parametrize(("wrong", "error", "message"), WRONG_ARGUMENTS.values(), ids=WRONG_ARGUMENTS)
def test_wrong_argument_is_refused(wrong: dict[str, Any], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        ConvNet(**{"in_channels": 4, "out_channels": 8, "kernel_size": 3, **wrong})


@runs_on(level=1)
@pytest.mark.parametrize(("shape", "message"), WRONG_INPUTS.values(), ids=WRONG_INPUTS)
def test_wrong_input_is_refused_while_compiling(shape: tuple[int, ...], message: str) -> None:
    with use_execution_mode("graph"), pytest.raises((RuntimeError, ValueError), match=message):
        ConvNet(4, 8, 3).compile(ms.Tensor(np.ones(shape, np.float32)))
