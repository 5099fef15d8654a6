"""A stored run: one package's suite on one tier, in a directory of its own.

run.json says what was run and whether it ended. tests.jsonl gains a line as each test ends, so a run that
was interrupted keeps its results so far. machine.json, junit.xml and metrics.json are beside them.
"""

import json
import platform
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from tierkit.errors import InputError
from tierkit.gates import GateResult, Metric, parse_metric
from tierkit.system.files import StrPath, make_directory, read_json, to_json, write_json

Status = Literal["passed", "failed", "cut short", "did not run", "not checked", "not applicable", "dry run"]
RUN_SCHEMA = 1
OUTCOME_SCHEMA = 1
MACHINE_SCHEMA = 1
NOT_RUN_PREFIX = "[NOTRUN]"  # of the reason of an xfail(run=False)
DRY_RUN_REASON = "dry run: MindSpore accepted it, and no value was checked"
_OPTIONAL_KEYS = ("dry_run", "settings", "rerun_count")  # the first release wrote none of them
_FRAMEWORKS = ("mindspore", "torch", "tensorflow", "tensorflow-cpu")
_PYTEST_OK, _PYTEST_INTERRUPTED, _PYTEST_NO_TESTS = 0, 2, 5


@dataclass
class Outcome:
    """One test's result. `records` are what it passed to the `record` fixture."""

    test: str
    outcome: str = "passed"  # or failed, skipped, xfailed
    seconds: float = 0
    reason: str = ""
    output: str = ""
    records: list[dict[str, Any]] = field(default_factory=list)
    rerun_count: int = 0
    """How often it failed before this outcome, under pytest-rerunfailures."""


@dataclass
class RunHeader:
    """The content of run.json."""

    package: str
    tier: str
    levels: list[int] = field(default_factory=list)
    host: str = field(default_factory=platform.node)
    reason: str = ""
    started: str = field(
        default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    )
    state: str = "planned"  # then running, then finished
    seconds: float | None = None
    exit_code: int | None = None
    error: str = ""
    left_out: dict[str, str] = field(default_factory=dict)
    dry_run: str = ""
    """The chip that a stub of CANN pretended to be."""
    settings: dict[str, str] = field(default_factory=dict)
    """The options that can change results, for a diff."""

    def write(self, directory: Path) -> None:
        write_json(make_directory(directory) / "run.json", asdict(self), schema=RUN_SCHEMA)
        (directory / "tests.jsonl").touch()

    @classmethod
    def read(cls, directory: Path) -> "RunHeader":
        stored = read_json(directory / "run.json", schema=RUN_SCHEMA)
        try:
            return cls(**_select_fields(cls, stored))
        except KeyError as missing:
            raise InputError(f"{directory / 'run.json'} has no {missing}") from None


@dataclass
class Run:
    directory: Path
    header: RunHeader
    outcomes: list[Outcome]
    machine: dict[str, Any] | None = None

    @property
    def counts(self) -> Counter[str]:
        return Counter(outcome.outcome for outcome in self.outcomes)

    @property
    def status(self) -> Status:
        header, counts = self.header, self.counts
        if header.error or counts["failed"]:
            return "failed"
        if header.state == "planned":
            return "did not run"
        if header.state != "finished" or header.exit_code == _PYTEST_INTERRUPTED:
            return "cut short"
        if header.exit_code not in (_PYTEST_OK, _PYTEST_NO_TESTS):
            return "failed"
        if header.dry_run and self.outcomes:
            return "dry run"
        if counts["passed"] or any(
            o.outcome == "xfailed" and not o.reason.startswith(NOT_RUN_PREFIX) for o in self.outcomes
        ):
            return "passed"
        return "not checked" if self.outcomes else "not applicable"

    @property
    def level_name(self) -> str:
        return "level" + ",".join(map(str, self.header.levels)) if self.header.levels else "all levels"

    @property
    def build(self) -> str:
        """The frameworks' versions, such as "mindspore 2.10.0"; empty if the run did not record them."""
        versions = (self.machine or {}).get("versions", {})
        return ", ".join(f"{name} {versions[name]}" for name in _FRAMEWORKS if versions.get(name))

    @property
    def environment(self) -> tuple[str, str, str, str]:
        return self.header.host, self.header.tier, self.header.package, self.build

    @property
    def metrics(self) -> list[Metric]:
        metrics = {
            record["name"]: replace(parse_metric(record), test=normalize_test_id(outcome.test))
            for outcome in self.outcomes
            for record in outcome.records
            if record["kind"] == "metric" and not self.header.dry_run
        }
        return list(metrics.values())

    @property
    def gates(self) -> list[GateResult]:
        names = [item.name for item in fields(GateResult)]
        records = [] if self.header.dry_run else self.select_records("gate")
        return [GateResult(*(record[name] for name in names)) for record in records]

    def select_records(self, kind: str) -> list[dict[str, Any]]:
        return [record for outcome in self.outcomes for record in outcome.records if record["kind"] == kind]

    def list_remarks(self) -> list[str]:
        """What was not checked, and why: skips, expected failures, notes and unselectable tests."""
        reasons = Counter((o.outcome, o.reason) for o in self.outcomes if o.outcome in ("skipped", "xfailed"))
        lines = [self.header.error] if self.header.error else []
        lines += (
            [self.header.reason]
            if self.status in ("did not run", "not applicable") and not self.machine
            else []
        )
        lines += (self.machine or {}).get("untested", [])
        lines += [
            f"passed only on a rerun: {o.test}"
            for o in self.outcomes
            if o.rerun_count and o.outcome == "passed"
        ]
        lines += [f"{count} {outcome}: {reason}" for (outcome, reason), count in reasons.items()]
        lines += dict.fromkeys(f"note: {record['text']}" for record in self.select_records("note"))
        if self.header.left_out:
            lines.append(f"{len(self.header.left_out)} left out for their markers")
        return list(filter(None, lines))


def _select_fields(record_type: Any, stored: dict[str, Any]) -> dict[str, Any]:
    names = [item.name for item in fields(record_type)]
    return {name: stored[name] for name in names if name in stored or name not in _OPTIONAL_KEYS}


def normalize_test_id(test: str) -> str:
    """A shipped suite's test has one id, wherever its package is installed."""
    path, separator, names = test.partition("::")
    return re.sub(r"^(.*/)?suite/", "", path) + separator + names


def append_outcome(directory: Path, outcome: Outcome) -> None:
    with (directory / "tests.jsonl").open("a", encoding="utf-8") as file:
        file.write(to_json({"schema": OUTCOME_SCHEMA, **asdict(outcome)}) + "\n")


def find_runs(roots: Iterable[StrPath]) -> list[Run]:
    """Every run stored under these directories, oldest first. One that cannot be read counts as failed."""
    directories: dict[Path, None] = {}
    for root in map(Path, roots):
        if not root.is_dir():
            raise InputError(f"no such directory: {root}")
        directories |= dict.fromkeys(path.parent.resolve() for path in sorted(root.rglob("run.json")))
    return sorted(map(_read_run, directories), key=lambda run: run.header.started)


def select_current_runs(runs: Sequence[Run]) -> list[Run]:
    """From `runs`, oldest first: the last run of each package, level, machine and build, and each earlier
    one with a failure that no later run of that package, machine and build has resolved."""
    last_runs = {(run.environment, run.level_name): run for run in runs}
    return [
        run
        for index, run in enumerate(runs)
        if not _is_superseded(run, last_runs[run.environment, run.level_name], runs[index + 1 :])
    ]


def _is_superseded(run: Run, last_run: Run, later_runs: Sequence[Run]) -> bool:
    if run.machine is None:  # it ended before its build was known, so any later complete run replaces it
        return any(
            later.environment[:-1] == run.environment[:-1] and later.level_name == run.level_name
            and (later.status == "passed" or run.status != "failed")
            for later in later_runs
        )  # fmt: skip
    reruns = [later for later in later_runs if later.environment == run.environment]
    passed_tests = {
        outcome.test for rerun in reruns for outcome in rerun.outcomes if outcome.outcome == "passed"
    }
    # A file or class that failed at collection is resolved by any test in it that passes.
    passed_tests |= {test[: match.start()] for test in passed_tests for match in re.finditer("::", test)}
    if any(outcome.outcome == "failed" and outcome.test not in passed_tests for outcome in run.outcomes):
        return False
    if run.status == "failed" and not run.counts["failed"]:
        # pytest itself died, in a test that has no outcome. A passing run must get further.
        finished_tests = {outcome.test for outcome in run.outcomes}
        return any(
            rerun.status == "passed" and finished_tests < {outcome.test for outcome in rerun.outcomes}
            for rerun in reruns
        )
    return run is not last_run


def _read_run(directory: Path) -> Run:
    try:
        run = Run(directory, RunHeader.read(directory), [])
    except InputError as error:
        return Run(directory, RunHeader(directory.name, "unknown", started="", error=str(error)), [])
    try:
        if (directory / "machine.json").exists():
            run.machine = read_json(directory / "machine.json", schema=MACHINE_SCHEMA)
        _read_outcomes(run)
    except (InputError, OSError) as error:
        run.header.error = str(error)
    return run


def _read_outcomes(run: Run) -> None:
    path = run.directory / "tests.jsonl"
    for index, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        try:
            stored = json.loads(line)
            run.outcomes.append(Outcome(**_select_fields(Outcome, stored)))
        except (ValueError, KeyError, TypeError):
            if run.header.state == "finished":  # otherwise, the kill truncated the last line
                raise InputError(f"line {index} of {path} is damaged") from None
