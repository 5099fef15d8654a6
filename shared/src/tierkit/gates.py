"""Metric records, and the gates that check them against a limit or a stored baseline."""

import math
import operator
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from tierkit.errors import InputError
from tierkit.system.files import StrPath, read_json, write_json
from tierkit.system.suggestions import format_suggestion

Comparison = Literal["<", "<=", ">", ">="]
Better = Literal["higher", "lower"]

METRICS_SCHEMA = 1
_COMPARISONS: dict[str, Any] = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_DIRECTIONS: dict[str, Better] = {"higher": "higher", "lower": "lower"}
_STANDARD_ERRORS = 3
# Noise may widen the tolerance only so far, or a noisy enough run could never fail.
_MAX_NOISE_FRACTION = 0.25
MAX_NOISY_MARGIN = 0.45  # nor so far that a slowdown of 1.5 times passes
_DEFAULT_TOLERANCE = 0.1
_DEFAULT_SCORE_TOLERANCE = 0.02  # absolute: 10% of an accuracy is a different model


@dataclass(frozen=True)
class Metric:
    """One measurement. `samples` are the repeated measurements behind it, and tell a baseline gate its
    noise."""

    name: str
    value: float | None
    unit: str = ""
    better: Better | None = None
    samples: tuple[float, ...] = ()
    tolerance: float | None = None
    """How much worse than its baseline it may be, as a fraction of that."""
    absolute_tolerance: float | None = None
    """The same in its unit. The two add up."""
    test: str | None = None
    """The test that measured it, in a stored run or a baseline."""

    @property
    def is_measured(self) -> bool:
        return self.value is not None and math.isfinite(self.value)


@dataclass(frozen=True)
class GateResult:
    name: str
    value: float | None
    unit: str
    rule: str
    passed: bool

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        return f"{self.name}: {format_value(self.value, self.unit)}, needs {self.rule}: {verdict}"


def format_value(value: float | None, unit: str = "") -> str:
    if value is None:
        return "missing"
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 1000 else f"{value:.4g} {unit}".strip()


def against_limit(metric: Metric, comparison: Comparison, limit: float) -> GateResult:
    """Gate `metric COMPARISON limit`. A missing, NaN or infinite value fails."""
    passed = metric.is_measured and bool(_COMPARISONS[comparison](metric.value, limit))
    rule = f"{comparison} {format_value(limit, metric.unit)}"
    return GateResult(metric.name, metric.value, metric.unit, rule, passed)


def estimate_noise(first: Metric, second: Metric) -> float:
    """Three standard errors of their difference."""
    return _STANDARD_ERRORS * math.hypot(_compute_standard_error(first), _compute_standard_error(second))


def against_baseline(
    metric: Metric, baseline: Mapping[str, Metric], *, tolerance: float | None = None
) -> GateResult:
    """Fail a metric that is worse than its baseline by more than its tolerance, plus the noise.

    The tolerance is `tolerance`, else the baseline's, else the metric's. The default is 0.02 for a score (a
    number from 0 to 1 without a unit, of which more is better), and otherwise 10% of the baseline.
    The noise is three standard errors of the difference, and at most a quarter of the baseline.
    A metric that does not say which way is `better` may move neither way. One that the baseline lacks fails.
    """
    stored = baseline.get(metric.name)
    if stored is None or stored.value is None or not stored.is_measured:
        rule = (
            "a baseline, which has no value for "
            f"it{format_suggestion(metric.name, set(baseline) - {metric.name})}"
        )
        return GateResult(metric.name, metric.value, metric.unit, rule, passed=False)
    if stored.unit and metric.unit.lower() != stored.unit.lower():
        return GateResult(
            metric.name, metric.value, metric.unit, f"the baseline's unit, {stored.unit}", False
        )
    margin, size = _compute_margin(metric, stored, tolerance), abs(stored.value)
    margin += max(
        min(estimate_noise(metric, stored), _MAX_NOISE_FRACTION * size, MAX_NOISY_MARGIN * size - margin), 0
    )
    bounds = []
    if metric.better != "lower":
        bounds.append(against_limit(metric, ">=", stored.value - margin))
    if metric.better != "higher":
        bounds.append(against_limit(metric, "<=", stored.value + margin))
    rule = f"{' and '.join(bound.rule for bound in bounds)} (baseline {format_value(stored.value)})"
    return GateResult(metric.name, metric.value, metric.unit, rule, all(bound.passed for bound in bounds))


def _compute_margin(metric: Metric, stored: Metric, tolerance: float | None) -> float:
    size = abs(stored.value or 0)
    if tolerance is not None:
        return tolerance * size
    for source in (stored, metric):
        if source.tolerance is not None or source.absolute_tolerance is not None:
            return (source.tolerance or 0) * size + (source.absolute_tolerance or 0)
    is_score = metric.better == "higher" and not metric.unit and size <= 1
    return min(_DEFAULT_SCORE_TOLERANCE, _DEFAULT_TOLERANCE * size) if is_score else _DEFAULT_TOLERANCE * size


def serialize_metric(metric: Metric) -> dict[str, Any]:
    """Without the optional keys that have no value."""
    optional_keys = ("tolerance", "absolute_tolerance", "test")
    return {
        key: value for key, value in asdict(metric).items() if value is not None or key not in optional_keys
    }


def assert_passed(results: Iterable[GateResult]) -> None:
    """Raise AssertionError unless there is a gate and all of them passed."""
    __tracebackhide__ = True
    gates = list(results)
    if not gates:
        raise AssertionError("no gate was checked")
    if failed := [str(gate) for gate in gates if not gate.passed]:
        raise AssertionError("\n".join(failed))


def write_metrics(path: StrPath, metrics: Iterable[Metric]) -> None:
    """Write a metrics file. Any such file can serve as a baseline."""
    write_json(path, {"metrics": list(map(serialize_metric, metrics))}, schema=METRICS_SCHEMA)


def update_metrics(path: Path, metrics: Iterable[Metric]) -> None:
    """Store the metrics in a baseline. Its other entries stay, and so do keys that were written by hand."""
    if not path.exists():
        write_metrics(path, metrics)
        return
    read_metrics(path)  # refuses a file that is not a baseline
    document = read_json(path, schema=METRICS_SCHEMA)
    records = {parse_metric(record).name: record for record in document["metrics"]}
    for metric in metrics:
        old_record = records.get(metric.name, {})
        spellings = {key.strip().lower(): key for key in old_record}
        new_values = {
            key: value
            for key, value in serialize_metric(metric).items()
            if key not in spellings
            or not (value is None or key.endswith("tolerance"))  # which a user may tune
        }
        records[metric.name] = old_record | {
            spellings.get(key, key): value for key, value in new_values.items()
        }
    write_json(path.resolve(), {**document, "metrics": list(records.values())})


def read_metrics(path: StrPath) -> dict[str, Metric]:
    records = read_json(path, schema=METRICS_SCHEMA).get("metrics")
    if not isinstance(records, list):
        raise InputError(f'{path} has no "metrics" list')
    metrics: dict[str, Metric] = {}
    for index, record in enumerate(records, 1):
        try:
            metric = parse_metric(record)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                f'{path}: metric {index} needs a "name" and a number as its "value", but is {record!r}'
            ) from None
        if metrics.setdefault(metric.name, metric) != metric:
            raise InputError(f"{path} has two different values for {metric.name!r}")
    return metrics


def parse_metric(record: Mapping[str, Any]) -> Metric:
    fields = {key.strip().lower(): value for key, value in record.items()}
    return Metric(
        name=fields["name"].strip(),
        value=None if fields["value"] is None else float(fields["value"]),
        unit=(fields.get("unit") or "").strip(),
        better=_DIRECTIONS.get((fields.get("better") or "").strip().lower()),
        samples=tuple(float(sample) for sample in fields.get("samples", ()) if sample is not None),
        tolerance=None if fields.get("tolerance") is None else float(fields["tolerance"]),
        absolute_tolerance=None
        if fields.get("absolute_tolerance") is None
        else float(fields["absolute_tolerance"]),
        test=fields.get("test"),
    )


def _compute_standard_error(metric: Metric) -> float:
    samples = [float(sample) for sample in metric.samples if math.isfinite(sample)]
    return statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else 0.0
