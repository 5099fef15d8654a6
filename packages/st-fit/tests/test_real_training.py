"""check_fit on the defects and the randomness of real training code."""

import random

import fit_breakages
import numpy as np
import pytest

from st_fit import BrokenPromiseError, UncheckedWarning, check_fit
from st_fit.recording import create_dataset
from st_fit.state import ms
from st_fit.suite.problem import TRAIN, VALID, wrap_in_model

pytestmark = pytest.mark.filterwarnings("error::st_fit.UncheckedWarning")
nn, ops = ms.nn, ms.ops


def build_network(*layers):
    return nn.SequentialCell(nn.Dense(3, 8), *layers, nn.Dense(8, 1))


def run_check(model, valid=VALID, **options):
    try:
        return check_fit(model, create_dataset(TRAIN), create_dataset(valid), **options)
    except BrokenPromiseError as error:
        return error.report


def build_model(network, weights=None, rate=0.01, **options):
    optimizer = nn.Momentum(weights or network.trainable_params(), rate, 0.9, weight_decay=1e-3)
    return ms.train.Model(network, nn.MSELoss(), optimizer, {"mse"}, **options)


class Detached(nn.Dense):
    def construct(self, x):
        return ops.stop_gradient(super().construct(x))


def test_weight_decay_alone_is_not_learning():
    assert list(run_check(build_model(Detached(3, 1))).broken) == ["learning"]


def test_training_some_layers_on_purpose_is_no_fault():
    network = build_network()
    report = run_check(build_model(network, network[1].trainable_params()))
    assert report
    assert (len(report.losses), list(report.metrics)) == (2 * len(TRAIN), [1, 2])


def test_a_nan_metric():
    x, y = VALID[0]
    assert (
        run_check(build_model(build_network()), [(x * np.nan, y)]).broken["finite"]
        == "mse after epoch 1 is nan"
    )


def test_validation_on_another_network():
    evaluation = nn.WithEvalCell(build_network(), nn.MSELoss())
    report = run_check(build_model(build_network(), eval_network=evaluation, eval_indexes=[0, 1, 2]))
    assert "never updates" in report.broken["metrics"]


def test_an_optimizer_of_another_network():
    report = run_check(build_model(build_network(), build_network().trainable_params()))
    assert "built on another network" in report.broken["learning"]


class DropPath(nn.Cell):
    def __init__(self, is_always_on=False):
        super().__init__()
        self.is_always_on = is_always_on

    def construct(self, x):
        return x * ops.floor(ops.rand((x.shape[0], 1)) + 0.5) * 2 if self.training or self.is_always_on else x


class NumpyDropPath(nn.Cell):
    def construct(self, x):
        return x * float(np.random.rand() < 0.8) if self.training else x


@pytest.mark.parametrize("layer", [DropPath, NumpyDropPath])
def test_drop_path_is_checked(layer):
    assert run_check(wrap_in_model(build_network(layer())))


def test_dropout_hides_no_wrong_update(monkeypatch):
    fit_breakages.momentum_lost_between_epochs(monkeypatch)
    assert list(run_check(wrap_in_model(build_network(nn.Dropout(p=0.5)))).broken) == ["updates"]


class InlineDropout(nn.Cell):
    def construct(self, x):
        return x + ops.dropout(ops.tanh(x), 0.5)


class Sampler(nn.Cell):
    def construct(self, x):
        return x + ops.randn_like(x)


@pytest.mark.parametrize("layer", [InlineDropout, lambda: DropPath(is_always_on=True)])
def test_dropout_in_evaluation(layer):
    report = run_check(wrap_in_model(build_network(layer())))
    assert list(report.broken) == ["modes"]
    assert "dropout stays on during validation, in 1 (" in report.broken["modes"]


def test_sampling_in_evaluation_is_no_fault():
    assert run_check(wrap_in_model(build_network(Sampler())))


class SystemNoise(nn.Cell):
    def construct(self, x):
        return x * random.SystemRandom().random() if self.training else x


def test_randomness_without_a_stub_is_unchecked():
    with pytest.warns(UncheckedWarning, match="does not repeat itself"):
        report = run_check(wrap_in_model(build_network(SystemNoise())))
    assert (bool(report), list(report.unchecked)) == (False, ["updates", "resume"])


class WarmUpStep(nn.TrainOneStepCell):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.step_count = 0

    def construct(self, *inputs):
        self.step_count += 1
        loss, gradients = ms.value_and_grad(self.network, None, self.weights)(*inputs)
        self.optimizer(tuple(gradient * self.step_count / 50 for gradient in gradients))
        return loss


def test_a_counter_that_a_resume_loses():
    network = build_network(nn.Dropout(p=0.1))
    step = WarmUpStep(nn.WithLossCell(network, nn.MSELoss()), nn.SGD(network.trainable_params(), 0.1))
    evaluation = nn.WithEvalCell(network, nn.MSELoss())
    report = run_check(ms.train.Model(step, eval_network=evaluation, eval_indexes=[0, 1, 2], metrics={"mse"}))
    assert list(report.broken) == ["resume"]
    assert "no checkpoint holds WarmUpStep.step_count" in report.broken["resume"]
    assert step.step_count == 0


class WarmUp(ms.train.Callback):
    def __init__(self, is_resumable):
        self.is_resumable, self.epoch_count = is_resumable, 0

    def on_train_epoch_begin(self, context):
        arguments = context.original_args()
        self.epoch_count += 1
        epoch = arguments.cur_epoch_num if self.is_resumable else self.epoch_count
        ops.assign(arguments.optimizer.learning_rate, ms.Tensor(0.01 * epoch, ms.float32))


def test_callbacks_that_set_the_learning_rate():
    model, callback = build_model(build_network(), rate=0.0), WarmUp(is_resumable=False)
    assert run_check(model, callbacks=WarmUp(is_resumable=True))
    assert "WarmUp.epoch_count" in run_check(model, callbacks=[callback]).broken["resume"]
    assert callback.epoch_count == 0


def test_built_in_callbacks_run_and_leave_no_checkpoint(tmp_path, capsys):
    stopper = ms.train.EarlyStopping("mse", min_delta=1e9, mode="min", baseline=0)
    callbacks = [ms.train.LossMonitor(), ms.train.ModelCheckpoint(directory=str(tmp_path)), stopper]
    assert run_check(build_model(build_network()), callbacks=callbacks, epochs=3)
    assert "loss is" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


class SignMomentum(nn.Optimizer):
    def __init__(self, weights):
        super().__init__(0.01, weights)
        self.moments = self.parameters.clone("moments", "zeros")

    def construct(self, gradients):
        for weight, moment, gradient in zip(self.parameters, self.moments, gradients, strict=True):
            ops.assign(moment, moment + gradient)
            ops.assign(weight, weight - 0.01 * ops.sign(moment))


def test_steps_by_the_sign_of_the_gradient_are_learning():
    network, batches = nn.Dense(3, 1), [(np.abs(x), np.abs(y) + 100) for x, y in TRAIN]
    model = ms.train.Model(network, nn.MSELoss(), SignMomentum(network.trainable_params()), {"mse"})
    assert check_fit(model, create_dataset(batches), create_dataset(VALID))
