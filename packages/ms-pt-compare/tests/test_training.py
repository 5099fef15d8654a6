import mindspore as ms
import pytest
import torch
from mindspore import nn, ops
from mindspore.experimental import optim
from small_nets import IMAGE, Original, Port, get_only_fault, list_fault_paths, wrap_layers
from torch import nn as tn
from torch.nn import functional as tf

from ms_pt_compare import assert_match, compare


def chain(middle=lambda s, x: s.fc(x), original_middle=lambda s, x: s.fc(x)):
    port = nn.SequentialCell(
        nn.Dense(8, 8), nn.Tanh(), nn.Dense(8, 8), Port(middle, fc=nn.Dense(8, 8)), nn.Dense(8, 3)
    )
    parts = (
        tn.Linear(8, 8),
        tn.Tanh(),
        tn.Linear(8, 8),
        Original(original_middle, fc=tn.Linear(8, 8)),
        tn.Linear(8, 3),
    )
    return port, tn.Sequential(*parts)


def test_dropout_and_gradients_that_are_zero_by_symmetry_raise_no_alarm():
    port = nn.SequentialCell(
        nn.Conv2d(4, 4, 3, has_bias=True), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Dropout(p=0.3)
    )
    original = tn.Sequential(
        tn.Conv2d(4, 4, 3, 1, 1), tn.BatchNorm2d(4), tn.ReLU(True), tn.MaxPool2d(2), tn.Dropout(0.3)
    )
    assert (
        "4 weight gradients, 1 input gradients" in assert_match(port, original, IMAGE, train=True).checks[1]
    )


def test_a_gradient_kernel_that_fails_is_not_the_ports_fault():
    result = wrap_layers(lambda x: x[..., 1::2, ::2], lambda x: x[..., 1::2, ::2], (2, 3, 16, 16), train=True)
    assert result.verdict == "inconclusive"
    assert "StridedSliceGrad" in str(result)


@pytest.mark.parametrize(
    "middle",
    [
        lambda s, x: s.fc(ops.stop_gradient(x)) + x,
        lambda s, x: ops.stop_gradient(s.fc(x)) + x,
        lambda s, x: s.fc(x) + ops.stop_gradient(x),
        lambda s, x: ops.stop_gradient(s.fc(x) + x),
        lambda s, x: ms.Tensor(s.fc(x).asnumpy()) + x,
    ],
)
def test_a_lost_gradient_is_placed_at_its_cell_only(middle):
    nets = chain(middle, lambda s, x: s.fc(x) + x)
    fault = get_only_fault(compare(*nets, (4, 8), train=True), "3")
    assert (fault.kind, fault.confirmed) == ("gradient", "stop_gradient" in middle.__code__.co_names)


def test_a_detach_that_the_port_lacks():
    detached = lambda s, x: s.fc(x.detach()) + x  # noqa: E731
    assert (
        "detaches"
        in get_only_fault(compare(*chain(lambda s, x: s.fc(x) + x, detached), (4, 8), train=True), "3").cause
    )
    assert_match(*chain(lambda s, x: s.fc(ops.stop_gradient(x)) + x, detached), (4, 8), train=True)


def test_a_frozen_parameter():
    port, original = chain()
    port[2].weight.requires_grad = False
    assert [note.kind for note in assert_match(port, original, (4, 8)).findings] == ["frozen"]
    fault = get_only_fault(compare(port, original, (4, 8), train=True), "2")
    assert (fault.fix, fault.confirmed, port[2].weight.requires_grad) == ("requires_grad=True", True, False)


def test_the_padding_row_and_its_fix():
    original = Original(lambda s, ids: s.table(ids), table=tn.Embedding(9, 4, padding_idx=2))
    options = {"input_dtype": "int64", "train": True}
    port = Port(lambda s, ids: s.table(ids), table=nn.Embedding(9, 4, padding_idx=2))
    assert "(ids == 2)" in get_only_fault(compare(port, original, (3, 5), **options), "table").fix
    port.code = lambda s, ids: ops.where((ids == 2)[..., None], ops.stop_gradient(out := s.table(ids)), out)
    assert_match(port, original, (3, 5), **options)


def test_the_rate_of_a_dropout_function():
    def nets(rate):
        return chain(
            lambda s, x: ops.dropout(s.fc(x), rate, s.training),
            lambda s, x: tf.dropout(s.fc(x), 0.1, s.training),
        )

    assert_match(*nets(0.1), (4, 8), train=True)
    assert "90%" in get_only_fault(compare(*nets(0.9), (4, 8), train=True), "3").cause


def test_code_that_differs_in_training_only():
    nets = chain(lambda s, x: s.fc(x) * (2 if s.training else 1))
    assert_match(*nets, (4, 8))
    assert "in training" in get_only_fault(compare(*nets, (4, 8), train=True), "3").cause


def test_running_statistics_are_compared():
    def average(self, x, rate):
        if self.training:
            self.running_mean[:] = self.running_mean + rate * (x.mean(0) - self.running_mean)
        return x + 1

    original = Original(lambda s, x: average(s, x.detach(), 0.1) * 0 + x)
    original.register_buffer("running_mean", torch.zeros(8))
    for rate, faults in ((0.1, []), (0.9, ["part"])):
        mean = ms.Parameter(ops.zeros(8), requires_grad=False)
        port = Port(lambda s, x, rate=rate: average(s, ops.stop_gradient(x), rate) * 0 + x, running_mean=mean)
        assert list_fault_paths(wrap_layers(port, original, (4, 8), train=True)) == faults


LOSSES = {
    "cross entropy": (nn.CrossEntropyLoss, tn.CrossEntropyLoss, None),
    "sparse": (lambda: nn.SoftmaxCrossEntropyWithLogits(True, "mean"), tn.CrossEntropyLoss, None),
    "function": (ops.mse_loss, lambda output, target: tf.mse_loss(output, target), None),
    "not reduced": (nn.SmoothL1Loss, tn.SmoothL1Loss, 'reduction="mean"'),
    "smoothing": (
        nn.CrossEntropyLoss,
        lambda: tn.CrossEntropyLoss(label_smoothing=0.1),
        "label_smoothing=0.1",
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    *losses, fix = LOSSES[name]
    result = compare(*chain(), (4, 8), train=True, loss=losses)
    assert [(fault.ms_layer, fault.fix, fault.confirmed) for fault in result.faults] == [
        ("loss", fix, True)
    ] * bool(fix)
    assert result.verdict == ("mismatch" if fix else "match")


OPTIMIZERS = {
    "adam": (lambda p: nn.Adam(p, 0.01), lambda p: torch.optim.Adam(p, 0.01), True),
    "momentum": (lambda p: nn.Momentum(p, 0.01, 0.9), lambda p: torch.optim.SGD(p, 0.01, 0.9), True),
    "experimental": (lambda p: optim.AdamW(p, 0.01), lambda p: torch.optim.AdamW(p, 0.01), True),
    "no bias correction": (
        lambda p: nn.AdamWeightDecay(p, 0.01),
        lambda p: torch.optim.AdamW(p, 0.01),
        False,
    ),
    "betas": (lambda p: nn.Adam(p, 0.01, 0.8), lambda p: torch.optim.Adam(p, 0.01), False),
    "rmsprop": (lambda p: nn.RMSProp(p, 0.01), lambda p: torch.optim.RMSprop(p, 0.01), False),
    "adagrad": (lambda p: nn.Adagrad(p, learning_rate=0.01), lambda p: torch.optim.Adagrad(p, 0.01), False),
    "default rate": (nn.SGD, lambda p: torch.optim.SGD(p), False),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    *optimizers, is_right = OPTIMIZERS[name]
    result = compare(*chain(), (4, 8), train=True, loss=(nn.MSELoss, tn.MSELoss), optimizer=optimizers)
    assert [(fault.ms_layer, fault.confirmed) for fault in result.faults] == [("optimizer", True)] * (
        not is_right
    ), result
    assert bool(result) == is_right


def test_adam_with_tiny_gradients():
    tiny = (lambda output: (output * output).mean() * 1e-7,) * 2
    result = compare(*chain(), (4, 8), train=True, loss=tiny, optimizer=OPTIMIZERS["adam"][:2])
    assert "tiny" in get_only_fault(result, "optimizer").cause
