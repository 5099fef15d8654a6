"""What MindSpore gets wrong. Each test asserts the right behaviour, so a mended build fails its xfail."""

from pathlib import Path

import numpy as np
import pytest

from st_fit.recording import create_dataset, record_fit
from st_fit.state import ms
from st_fit.suite.problem import (
    NESTEROV,
    SGD,
    TRAIN,
    VALID,
    assert_close,
    assert_kept,
    create_model,
    run_checked_fit,
    wrap_in_model,
)
from st_fit.suite.reference import FEATURES, Rule
from st_fit.trace import Plan
from tierkit.marks import runs_on
from tierkit.mindspore_setup import use_execution_mode


def mark_known_bug(reason: str, raises: type[Exception] = AssertionError) -> pytest.MarkDecorator:
    return pytest.mark.xfail(reason=f"MindSpore bug: {reason}", raises=raises, strict=True)


@runs_on(level=0)
@mark_known_bug(
    "eval_loss, which EarlyStopping watches by default, is the last validation batch's loss alone"
)
def test_eval_loss_covers_every_batch() -> None:
    trace = record_fit(create_model(), TRAIN, VALID, Plan(1))
    # The loss is the mean squared error, and the batches are of one size.
    eval_loss, mse = trace.validations[0].eval_loss, trace.epoch_metrics[1]["mse"]
    assert_close({"eval_loss": np.asarray(eval_loss)}, {"eval_loss": np.asarray(mse)}, "the mse")


@runs_on(level=1)
@mark_known_bug(
    "fit cannot validate with an eval_network unless eval_indexes is given, though eval can", TypeError
)
def test_eval_network_without_eval_indexes() -> None:
    class Predictions(ms.nn.Cell):
        def __init__(self, network: object):
            super().__init__(auto_prefix=False)
            self.network = network

        def construct(self, x, y):  # type: ignore[no-untyped-def]
            return self.network(x), y  # type: ignore[operator]

    network = ms.nn.Dense(FEATURES, 1)
    optimizer = ms.nn.Momentum(network.trainable_params(), 0.01, 0.9)
    model = ms.train.Model(network, ms.nn.MSELoss(), optimizer, {"mse"}, eval_network=Predictions(network))
    trace = record_fit(model, TRAIN, VALID, Plan(1))
    assert trace.epoch_metrics == {1: pytest.approx(model.eval(create_dataset(VALID)))}


@runs_on(level=1)
@mark_known_bug(
    "valid_frequency=0 is accepted, and divides by zero after an epoch of training", ZeroDivisionError
)
def test_valid_frequency_of_zero_is_refused() -> None:
    with pytest.raises(ValueError, match="valid_frequency"):
        create_model().fit(1, create_dataset(TRAIN), create_dataset(VALID), valid_frequency=0)


@runs_on(level=1)
@mark_known_bug("EarlyStopping takes min_delta as its baseline, so it stops a run that beats the baseline")
def test_early_stopping_baseline() -> None:
    stopper = ms.train.EarlyStopping("mse", patience=2, mode="min", baseline=1000.0)
    assert list(record_fit(create_model(SGD), TRAIN, VALID, Plan(4), [stopper]).epoch_metrics) == [1, 2, 3, 4]


@runs_on(level=1)
@mark_known_bug("EarlyStopping takes a metric of exactly 0 as missing, and never stops")
def test_early_stopping_on_a_metric_of_zero() -> None:
    zeros = [(np.zeros((8, 1), np.float32), np.zeros((8, 1), np.float32))]
    stopper = ms.train.EarlyStopping("mse", patience=1, mode="min")
    trace = record_fit(wrap_in_model(ms.nn.Dense(1, 1, has_bias=False)), zeros, zeros, Plan(4), [stopper])
    assert list(trace.epoch_metrics) == [1, 2]


@runs_on("cpu", level=1)
@mark_known_bug(
    "CPU ignores sink_size but gives it to callbacks as batch_num, so LossMonitor misnumbers steps"
)
def test_batch_num_when_sinking_is_ignored() -> None:
    observed = []
    callback = ms.train.LambdaCallback(
        on_train_epoch_end=lambda run: observed.append(run.original_args().batch_num)
    )
    trace = record_fit(create_model(), TRAIN, [], Plan(1, dataset_sink_mode=True, sink_size=2), [callback])
    assert observed == [len(trace.steps)]


@runs_on("cpu", level=1)
@mark_known_bug("on CPU, Momentum ignores use_nesterov")
def test_nesterov_momentum() -> None:
    run_checked_fit(Plan(1), NESTEROV)


@runs_on("cpu", level=1)
@mark_known_bug(
    "in PyNative mode, a model that has trained learns nothing more once a checkpoint is loaded into it"
)
def test_training_continues_after_loading_a_checkpoint(tmp_path: Path) -> None:
    checkpoint = str(tmp_path / "fit.ckpt")
    with use_execution_mode("pynative"):
        model = create_model()
        model.fit(1, create_dataset(TRAIN))
        ms.save_checkpoint(model.train_network, checkpoint)
        ms.load_param_into_net(model.train_network, ms.load_checkpoint(checkpoint))
        assert_kept(record_fit(model, TRAIN, [], Plan(2, initial_epoch=1)))


@runs_on("cpu", level=1)
@mark_known_bug("after a PyNative training step raises, AdamWeightDecay updates nothing, even in a new model")
def test_training_continues_after_a_failed_step() -> None:
    too_wide = (np.ones((8, FEATURES + 1), np.float32), TRAIN[0][1])
    with use_execution_mode("pynative"):
        with pytest.raises((RuntimeError, ValueError)):
            record_fit(create_model(), [too_wide], [], Plan(1))
        assert_kept(record_fit(create_model(Rule("AdamWeightDecay", 0.01)), TRAIN, [], Plan(1)))
