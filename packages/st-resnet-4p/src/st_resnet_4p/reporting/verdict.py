"""From the ranks' results to metrics and gates. A figure that any rank lacks is missing for the whole job."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from st_resnet_4p.config.plan import Plan
from tierkit.gates import MAX_NOISY_MARGIN, GateResult, Metric, against_baseline, against_limit
from tierkit.measurements import MEMORY_TOLERANCE, create_error_metric
from tierkit.models.precision import DevicePrecision

FIRST_STEP_TOLERANCE = 1e-3
_DEVICE_ERROR_GROWTH = 25  # a product's rounding passes through every layer, and back
_TIME_TOLERANCE = 0.25  # with samples that show the noise; a time without them gets MAX_NOISY_MARGIN
# Another build rounds differently, and so trains a slightly different model.
_ACCURACY_TOLERANCE, _LOSS_TOLERANCE, _LOSS_FLOOR = 0.04, 0.25, 0.05
Results = Mapping[int, Mapping[str, Any]]
"""Each rank's result, which is empty if it left none."""


@dataclass(frozen=True)
class Verdict:
    metrics: dict[str, Metric]
    gates: list[GateResult]
    slowest: tuple[int, float] | None
    """The slowest rank, and its milliseconds a step."""
    notes: list[str]
    """What was not checked."""


def compute_verdict(
    plan: Plan,
    results: Results,
    *,
    prefix: str = "",
    first_step_errors: Mapping[str, float | None] | None = None,
    precision: DevicePrecision | None = None,
    baseline: Mapping[str, Metric] | None = None,
) -> Verdict:
    prefix += f"{plan.job}."
    metrics = _compute_metrics(plan, results, prefix)

    def check_equal(name: str, value: float | None, expected: int) -> GateResult:
        return GateResult(prefix + name, value, "", f"= {expected}", value == expected)

    digests = {digest for result in results.values() for digest in result.get("digests", ())}
    gates = [
        check_equal("ranks_with_a_result", sum(map(_is_complete, results.values())), len(results)),
        check_equal("distinct_final_weights", len(digests), 1),
        check_equal("unchanged_weights", _reduce_over_ranks(results, "unchanged_weights", max), 0),
        check_equal(
            "held_out_images", _reduce_over_ranks(results, "held_out_images"), plan.source.held_out_count
        ),
    ]
    if first_step_errors is not None:
        errors = [math.inf if error is None else error for error in first_step_errors.values()]
        worst = metrics["first_step_error"] = create_error_metric(
            f"{prefix}first_step_error", max(errors, default=math.inf)
        )
        device_tolerance = _DEVICE_ERROR_GROWTH * precision.max_tolerance if precision else 0
        gates.append(against_limit(worst, "<", max(FIRST_STEP_TOLERANCE, device_tolerance)))
    limits = {name: limit for name, limit in vars(plan.training.gates).items() if limit}
    gates += [against_limit(metrics[name], *limit) for name, limit in limits.items()]
    if baseline is not None:
        names = [name for name in ("accuracy", "loss", "rank_memory") if metrics[name].name in baseline]
        gates += [against_baseline(metrics[name], baseline) for name in ("step_time", *names)]
    notes = [limits_text] if precision and (limits_text := precision.describe_limits()) else []
    if len(results) < plan.profile.run.ranks:
        notes.append(f"Loss and step time are those of this node's ranks, {min(results)} to {max(results)}.")
    if plan.checks_first_step and first_step_errors is None:
        notes.append(
            "The first step was not checked: that needs all ranks on one machine, and a net without dropout."
        )
    times = {rank: result["step_time"] for rank, result in results.items() if result.get("step_time")}
    return Verdict(metrics, gates, max(times.items(), key=lambda pair: pair[1], default=None), notes)


def _compute_metrics(plan: Plan, results: Results, prefix: str) -> dict[str, Metric]:
    step_time = _reduce_over_ranks(results, "step_time")
    by_rank = (result.get("step_times", ()) for result in results.values())
    samples = tuple(map(statistics.fmean, zip(*by_rank, strict=False)))
    rate = 1000 * plan.global_batch / step_time if step_time else None
    metrics = [
        Metric(
            f"{prefix}accuracy",
            _reduce_over_ranks(results, "accuracy"),
            "",
            "higher",
            absolute_tolerance=_ACCURACY_TOLERANCE,
        ),
        Metric(
            f"{prefix}loss",
            _reduce_over_ranks(results, "loss"),
            "",
            "lower",
            (),
            _LOSS_TOLERANCE,
            _LOSS_FLOOR,
        ),
        Metric(f"{prefix}step_time", step_time, "ms", "lower", samples, _TIME_TOLERANCE),
        Metric(
            f"{prefix}examples_per_sec",
            rate,
            "examples/s",
            "higher",
            tolerance=1 - 1 / (1 + MAX_NOISY_MARGIN),
        ),
        Metric(f"{prefix}steps", _reduce_over_ranks(results, "steps"), "", "lower"),
        Metric(
            f"{prefix}rank_memory",
            _reduce_over_ranks(results, "memory", max),
            "MB",
            "lower",
            (),
            MEMORY_TOLERANCE,
        ),
        Metric(
            f"{prefix}compile_time",
            _reduce_over_ranks(results, "compile_time"),
            "ms",
            "lower",
            (),
            MAX_NOISY_MARGIN,
        ),
    ]
    return {metric.name.removeprefix(prefix): metric for metric in metrics}


def _is_complete(result: Mapping[str, Any]) -> bool:
    return all(_is_number(result.get(name)) for name in ("loss", "accuracy"))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _reduce_over_ranks(results: Results, name: str, combine: Any = statistics.mean) -> float | None:
    values: Sequence[Any] = [result.get(name) for result in results.values()]
    return combine(values) if all(map(_is_number, values)) else None
