"""The five cases of MindSpore's own test of fit, with its metrics.

The input is 0 and the layer has no bias, so the prediction stays 0 against a label of 3: mse 9, mae 3. No
weight can move, which is why the other files exist.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest

from st_fit.recording import record_fit
from st_fit.state import ms
from st_fit.suite.problem import assert_kept, skip_without_sinking, wrap_in_model
from st_fit.suite.reference import Rule
from st_fit.trace import Batch, Plan, Trace
from tierkit.marks import build_marks

pytestmark = [*build_marks(level=0), pytest.mark.usefixtures("ms_mode")]

FIGURES = {"mse": 9.0, "mae": 3.0}


def _create_batches(count: int, size: int) -> list[Batch]:
    return [(np.zeros((size, 1), np.float32), np.full((size, 1), 3, np.float32))] * count


def _run_fit(plan: Plan, callbacks: Sequence[Any] = ()) -> Trace:
    model = wrap_in_model(ms.nn.Dense(1, 1, has_bias=False), Rule("Momentum", 0.01, {"momentum": 0.9}))
    trace = record_fit(model, _create_batches(4, 1024), _create_batches(2, 512), plan, callbacks)
    assert_kept(trace, apart_from={"learning"})
    assert set(trace.losses) == {9.0}
    return trace


def test_training_without_sinking() -> None:
    trace = _run_fit(Plan(1, dataset_sink_mode=False))
    assert trace.epoch_metrics == {1: FIGURES}
    assert not trace.uses_sinking


def test_training_with_sinking() -> None:
    trace = _run_fit(Plan(1, dataset_sink_mode=True, sink_size=256))
    assert trace.epoch_metrics == {1: FIGURES}
    skip_without_sinking(trace)


def test_validation_without_sinking() -> None:
    trace = _run_fit(Plan(1, valid_dataset_sink_mode=False))
    assert trace.epoch_metrics == {1: FIGURES}
    assert not trace.validations[0].uses_sinking


def test_validation_with_sinking() -> None:
    trace = _run_fit(Plan(1, valid_dataset_sink_mode=True))
    assert trace.epoch_metrics == {1: FIGURES}
    skip_without_sinking(trace)


def test_valid_frequency() -> None:
    assert _run_fit(Plan(4, valid_frequency=2)).epoch_metrics == {2: FIGURES, 4: FIGURES}


def test_loss_monitor_text(capsys: pytest.CaptureFixture[str]) -> None:
    _run_fit(Plan(4, valid_frequency=2), [ms.train.LossMonitor()])
    lines = capsys.readouterr().out.splitlines()
    steps = [f"epoch: {epoch} step: {step}, loss is 9.0" for epoch in range(1, 5) for step in range(1, 5)]
    assert [line for line in lines if line.startswith("epoch:")] == steps
    results = [line.partition(", metrics: ") for line in lines if line.startswith("Eval result")]
    assert [head for head, _, _ in results] == ["Eval result: epoch 2", "Eval result: epoch 4"]
    for _, _, metrics in results:
        assert set(re.findall(r"'\w+': [^,}]+", metrics)) == {"'mse': 9.0", "'mae': 3.0"}
