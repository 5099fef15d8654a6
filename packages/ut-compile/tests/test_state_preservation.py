"""`check_compile` changes nothing that its caller can see."""

import os
import signal
from collections import OrderedDict

import compile_nets as nets
import mindspore as ms
import numpy as np
import pytest
from compile_nets import X
from mindspore import nn, ops

from tierkit.mindspore_setup import use_execution_mode
from ut_compile import check_compile


def capture_state(net):
    return (
        {name: parameter.asnumpy().tolist() for name, parameter in net.parameters_and_names()},
        [parameter.name for parameter in net.get_parameters()],
        [(cell.training, cell.phase, set(cell.compile_cache)) for _, cell in net.cells_and_names()],
        ms.get_context("mode"),
        dict(os.environ),
        np.random.get_state()[1].tolist(),
        signal.getsignal(signal.SIGALRM),
        (ops.dropout, nets.dropout, nn.Cell.__call__),
    )


@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_cell_context_and_directory(mode, directory):
    net = nn.SequentialCell(nn.BatchNorm1d(4), nn.Dropout(p=0.5), nets.History())
    net.set_train(False)
    net[0].set_train(True)
    x = ms.Tensor(X)
    with use_execution_mode(mode):
        before = capture_state(net)
        assert check_compile(net, x, phases="train", other_batch=False, gradients=False).verdict == "wrong"
        assert capture_state(net) == before
    assert net[2].observed == []
    np.testing.assert_array_equal(x.asnumpy(), X)
    assert not list(directory.iterdir())


def test_the_callers_graphs_are_neither_used_nor_harmed():
    net = nets.Around(nets.Skewed(0.0)).set_train(False)
    with use_execution_mode("graph"):
        before = net(ms.Tensor(X)).asnumpy().copy()
        net.body[1].error = 0.1  # the graph that is cached knows nothing of this
        report = check_compile(net, X, phases="eval", other_batch=False, gradients=False)
        assert report.phases["eval"].compile_seconds > 0
        np.testing.assert_array_equal(net(ms.Tensor(X)).asnumpy(), before)
        assert len(net.compile_cache) == 1


def test_training_continues_as_if_there_had_been_no_check(ms_mode):
    def compute_losses(interruption):
        ms.set_seed(0)
        net = nn.SequentialCell(nn.Dense(4, 4), nn.BatchNorm1d(4))
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer).set_train()
        found = [float(step(ms.Tensor(X), ms.Tensor(X)))]
        interruption(net)
        return [*found, *(float(step(ms.Tensor(X), ms.Tensor(X))) for _ in range(3))]

    plain = compute_losses(lambda net: None)
    assert compute_losses(lambda net: check_compile(net, X, phases="train", other_batch=False)) == plain
    assert plain == sorted(set(plain), reverse=True)


class LazyRegistry(OrderedDict):
    def __getitem__(self, key):
        return super().__getitem__(key)()


ACTIVATIONS = LazyRegistry(relu=nn.ReLU, unavailable=lambda: 1 / 0)


class RegistryNet(nn.Cell):
    def __init__(self):
        super().__init__()
        self.activation = ACTIVATIONS["relu"]

    def construct(self, x):
        return self.activation(x)


def test_a_lazy_registry_keeps_its_classes():
    assert check_compile(RegistryNet(), X, phases="eval", other_batch=False).verdict == "right"
    assert dict.__getitem__(ACTIVATIONS, "relu") is nn.ReLU
