"""`initial_epoch` and checkpoints."""

from pathlib import Path

import pytest

from st_fit.outcomes import build_metrics_outcome, build_training_outcome, get_outcome
from st_fit.recording import create_dataset, record_fit
from st_fit.state import ms
from st_fit.suite.problem import (
    ADAM,
    MOMENTUM,
    TRAIN,
    VALID,
    assert_close,
    assert_kept,
    create_model,
    run_checked_fit,
)
from st_fit.suite.reference import Rule
from st_fit.trace import Plan
from tierkit.marks import build_marks, runs_on

pytestmark = pytest.mark.usefixtures("ms_mode")


@runs_on(level=0)
def test_initial_epoch() -> None:
    trace = run_checked_fit(Plan(6, initial_epoch=3, valid_frequency=2))
    assert len(trace.steps) == 3 * len(TRAIN)
    assert list(trace.epoch_metrics) == [4, 6]


@runs_on(level=1)
@pytest.mark.parametrize("initial_epoch", [-1, 2, 3])
def test_initial_epoch_out_of_range(initial_epoch: int) -> None:
    with pytest.raises(ValueError, match=r"initial_epoch|>= 0"):
        create_model().fit(2, create_dataset(TRAIN), initial_epoch=initial_epoch)


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(MOMENTUM, id="momentum", marks=build_marks(level=0)),
        pytest.param(ADAM, id="adam", marks=build_marks(level=1)),
    ],
)
def test_resumed_run_equals_unbroken_run(rule: Rule, tmp_path: Path) -> None:
    halfway = 2 * len(TRAIN)
    config = ms.train.CheckpointConfig(save_checkpoint_steps=halfway)
    unbroken = run_checked_fit(
        Plan(4), rule, callbacks=[ms.train.ModelCheckpoint("fit", str(tmp_path), config)]
    )

    model = create_model(rule)
    checkpoint = ms.load_checkpoint(str(tmp_path / f"fit-2_{len(TRAIN)}.ckpt"))
    not_loaded, _ = ms.load_param_into_net(model.train_network, checkpoint)
    assert not not_loaded
    resumed = record_fit(model, TRAIN, VALID, Plan(4, initial_epoch=2))

    assert_kept(resumed)
    assert_close(
        get_outcome(resumed) | build_metrics_outcome(resumed.epoch_metrics),
        build_training_outcome(unbroken.losses[halfway:], unbroken.end)
        | build_metrics_outcome({epoch: unbroken.epoch_metrics[epoch] for epoch in (3, 4)}),
        "the unbroken run",
        resumed.start,
    )
