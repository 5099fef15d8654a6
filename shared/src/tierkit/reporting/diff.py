"""What differs between two sets of stored runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tierkit.errors import ExitCode, get_exit_code
from tierkit.gates import Metric, against_baseline, estimate_noise
from tierkit.reporting.runs import NOT_RUN_PREFIX, Outcome, Run, normalize_test_id

DIFF_SCHEMA = 1
Change = Literal[
    "newly failing",
    "still failing",
    "fixed",
    "newly skipped",
    "no longer skipped",
    "new",
    "vanished",
    "flaky",
]
MetricChange = Literal["worse", "better", "unchanged", "new", "vanished"]
_WHOLE_RUN = "(the run)"


@dataclass(frozen=True)
class TestDifference:
    package: str
    test: str
    change: Change
    reason: str


@dataclass(frozen=True)
class MetricDifference:
    name: str
    change: MetricChange
    base: float | None
    candidate: float | None
    unit: str
    noise: float | None
    """Three standard errors of the difference; None without samples."""
    rule: str = ""


@dataclass(frozen=True)
class SettingDifference:
    name: str
    base: str
    candidate: str


@dataclass(frozen=True)
class RunDiff:
    tests: list[TestDifference]
    metrics: list[MetricDifference]
    settings: list[SettingDifference]
    compared_test_count: int
    """The tests that ran on both sides."""

    @property
    def exit_code(self) -> ExitCode:
        changes = {item.change for item in self.tests} | {item.change for item in self.metrics}
        return get_exit_code(
            has_failure=bool(changes & {"newly failing", "worse"}),
            is_complete=bool(self.compared_test_count) and not changes & {"newly skipped", "vanished"},
        )


def compare_runs(base: Sequence[Run], candidate: Sequence[Run]) -> RunDiff:
    """A user's run is named after its directory, so two single runs are compared whatever their names."""
    package = candidate[0].header.package if len(base) == len(candidate) == 1 else None
    old, new = (_index_outcomes(runs, package) for runs in (base, candidate))
    tests = [
        TestDifference(*key, change, (new.get(key) or old[key]).reason)
        for key in dict.fromkeys([*old, *new])
        if (change := _classify_change(old.get(key), new.get(key)))
    ]
    count = sum(
        _has_run(old[key]) and _has_run(new[key]) for key in old.keys() & new.keys() if key[1] != _WHOLE_RUN
    )
    return RunDiff(
        tests, list(_compare_metrics(base, candidate)), list(_compare_settings(base, candidate)), count
    )


def _index_outcomes(runs: Sequence[Run], package: str | None) -> dict[tuple[str, str], Outcome]:
    """Where several runs have a test, a failure stands. A run that crashed or stopped has an entry too."""
    outcomes: dict[tuple[str, str], Outcome] = {}
    for run in runs:
        has_crashed = run.status == "failed" and not run.counts["failed"]
        whole_run = Outcome(
            _WHOLE_RUN, "failed" if has_crashed else "skipped", reason=run.header.error or run.status
        )
        is_unfinished = has_crashed or run.status in ("cut short", "did not run")
        for outcome in [*run.outcomes, *[whole_run] * is_unfinished]:
            key = package or run.header.package, normalize_test_id(outcome.test)
            if key not in outcomes or outcomes[key].outcome != "failed":
                outcomes[key] = outcome
    return outcomes


def _has_run(outcome: Outcome) -> bool:
    return outcome.outcome != "skipped" and not outcome.reason.startswith(NOT_RUN_PREFIX)


def _classify_change(old: Outcome | None, new: Outcome | None) -> Change | None:
    if new is None:
        return "vanished" if old and _has_run(old) and old.test != _WHOLE_RUN else None
    if not _has_run(new):
        return "newly skipped" if (_has_run(old) if old else new.test == _WHOLE_RUN) else None
    # A strict xfail that passes is a failure to pytest, and a fix of the build.
    has_passed = new.outcome == "passed" or new.reason.startswith("[XPASS")
    if old is None or not _has_run(old):
        if new.outcome == "failed" and not has_passed:
            return "newly failing"
        return "no longer skipped" if old else "new"
    if old.outcome == "passed" or old.reason.startswith("[XPASS"):
        return ("flaky" if new.rerun_count else None) if has_passed else "newly failing"
    if has_passed:
        return "fixed"
    if new.outcome == "failed":
        return "still failing" if old.outcome == "failed" else "newly failing"
    return None


def _compare_metrics(base: Sequence[Run], candidate: Sequence[Run]) -> Iterator[MetricDifference]:
    old, new = (
        {metric.name: metric for run in runs for metric in run.metrics if metric.is_measured}
        for runs in (base, candidate)
    )
    for name in dict.fromkeys([*old, *new]):
        if name not in new:
            yield MetricDifference(name, "vanished", old[name].value, None, old[name].unit, None)
        elif name not in old:
            yield MetricDifference(name, "new", None, new[name].value, new[name].unit, None)
        else:
            yield _compare_metric(old[name], new[name])


def _compare_metric(old: Metric, new: Metric) -> MetricDifference:
    gate = against_baseline(new, {old.name: old})
    is_better = not against_baseline(old, {new.name: new}).passed
    change: MetricChange = "worse" if not gate.passed else "better" if is_better else "unchanged"
    return MetricDifference(
        new.name, change, old.value, new.value, new.unit, estimate_noise(old, new) or None, gate.rule
    )


def _compare_settings(base: Sequence[Run], candidate: Sequence[Run]) -> Iterator[SettingDifference]:
    old, new = map(_collect_settings, (base, candidate))
    for name in dict.fromkeys([*old, *new]):
        if old.get(name) != new.get(name):
            yield SettingDifference(name, old.get(name, "none"), new.get(name, "none"))


def _collect_settings(runs: Sequence[Run]) -> dict[str, str]:
    """What is fixed for a machine and a build, as opposed to its load."""
    values: dict[str, set[str]] = {}
    for run in runs:
        machine: dict[str, Any] = run.machine or {}
        cpu, memory = machine.get("cpu", {}), machine.get("memory")
        settings = {
            "host": run.header.host,
            "tier": run.header.tier,
            "level": run.level_name,
            **{name: machine.get(name) for name in ("system", "python")},
            **{f"CPU {name}": cpu.get(name) for name in ("model", "cores", "architecture")},
            "memory": memory and f"{memory['total'] / 2**30:.0f} GiB",
            **{name: tier["reason"] for name, tier in machine.get("devices", {}).items() if tier["cards"]},
            **machine.get("versions", {}),
            **machine.get("toolkits", {}),
            **machine.get("environment", {}),
            **run.header.settings,
        }
        for name, value in settings.items():
            if value is not None:
                values.setdefault(name, set()).add(str(value))
    return {name: ", ".join(sorted(items)) for name, items in values.items()}
