"""The small regression that most of the suite trains, and the assertions that its tests share."""

from collections.abc import Collection, Sequence
from typing import Any

import pytest

from st_fit import promises
from st_fit.outcomes import (
    Outcome,
    build_metrics_outcome,
    build_training_outcome,
    describe_differences,
    find_differences,
)
from st_fit.recording import record_fit
from st_fit.report import FitReport
from st_fit.state import ms
from st_fit.suite import reference
from st_fit.suite.reference import FEATURES, HIDDEN, Rule
from st_fit.trace import Batch, Plan, State, Trace
from tierkit.device_precision import measure_device_precision

TRAIN = reference.make_batches([8] * 4, seed=1)
VALID = reference.make_batches([8] * 2, seed=2)
MOMENTUM = Rule("Momentum", 0.02, {"momentum": 0.9})
NESTEROV = Rule("Momentum", 0.02, {"momentum": 0.9, "use_nesterov": True})
SGD = Rule("SGD", 0.05)
ADAM = Rule("Adam", 0.05)

_MIN_TOLERANCE = 1e-4
_DEVICE_ERROR_GROWTH = 15  # a product's rounding accumulates over the steps, and weights move little


def create_model(rule: Rule = MOMENTUM) -> Any:
    weights = {name: ms.Tensor(value) for name, value in reference.generate_initial_weights().items()}
    network = ms.nn.SequentialCell(
        ms.nn.Dense(FEATURES, HIDDEN, weights["0.weight"], weights["0.bias"]),
        ms.nn.Tanh(),
        ms.nn.Dense(HIDDEN, 1, weights["2.weight"], weights["2.bias"]),
    )
    return wrap_in_model(network, rule)


def wrap_in_model(network: Any, rule: Rule = MOMENTUM) -> Any:
    optimizer = getattr(ms.nn, rule.optimizer)(network.trainable_params(), rule.learning_rate, **rule.options)
    return ms.train.Model(network, ms.nn.MSELoss(), optimizer, metrics={"mse", "mae"})


def run_checked_fit(
    plan: Plan,
    rule: Rule = MOMENTUM,
    train: Sequence[Batch] = TRAIN,
    valid: Sequence[Batch] = VALID,
    callbacks: Sequence[Any] = (),
) -> Trace:
    """Fit a new model, and assert every general promise and every number."""
    __tracebackhide__ = True
    trace = record_fit(create_model(rule), train, valid, plan, callbacks)
    assert_kept(trace)
    assert_equals_numpy(trace, rule)
    return trace


def assert_kept(trace: Trace, *, apart_from: Collection[str] = ()) -> None:
    __tracebackhide__ = True
    FitReport(
        verdict for verdict in promises.check_trace(trace) if verdict.promise not in apart_from
    ).raise_if_broken()


def assert_equals_numpy(trace: Trace, rule: Rule) -> None:
    __tracebackhide__ = True
    losses, history = reference.train(rule, trace.list_expected_batches())
    at_epoch_end = dict(
        zip(
            trace.plan.epoch_numbers, history[trace.steps_per_epoch - 1 :: trace.steps_per_epoch], strict=True
        )
    )
    metrics = {
        epoch: reference.metrics(at_epoch_end[epoch], trace.valid)
        for epoch in trace.list_expected_validations()
    }
    expected = build_training_outcome(
        trace.select_reported_losses(losses), history[-1], trace.steps_per_callback
    )
    assert_close(get_values(trace), expected | build_metrics_outcome(metrics), "NumPy", trace.start)


def get_values(trace: Trace) -> Outcome:
    """The losses, final weights and metrics."""
    weights = {name: trace.end[name] for name in trace.weight_names}
    return build_training_outcome(trace.losses, weights, trace.steps_per_callback) | build_metrics_outcome(
        trace.epoch_metrics
    )


def assert_close(actual: Outcome, expected: Outcome, source: str, start: State | None = None) -> None:
    __tracebackhide__ = True
    tolerance = max(_MIN_TOLERANCE, _DEVICE_ERROR_GROWTH * measure_device_precision().get_tolerance("matmul"))
    if found := find_differences(actual, expected, tolerance, start):
        raise AssertionError(f"fit differs from {source}: {describe_differences(found)}")


def skip_without_sinking(trace: Trace) -> None:
    """A test of sinking that ran without it has passed its assertions, and still must not pass."""
    verdict = promises.check_sinking(trace)
    if verdict.status == "unchecked":
        pytest.skip(f"sinking was not tested: {verdict.detail}")
