"""Incremental storage of a run, in the form that `tierkit.reporting.runs` reads."""

import json
import os
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from tierkit.doctor import collect_machine_info
from tierkit.errors import InputError
from tierkit.gates import write_metrics
from tierkit.mindspore_setup import DRY_RUN_VARIABLE
from tierkit.plugin.fixtures import RECORD_PROPERTY
from tierkit.plugin.options import get_run_tier
from tierkit.plugin.selection import DESELECTED_KEY
from tierkit.reporting.runs import MACHINE_SCHEMA, Outcome, Run, RunHeader, append_outcome
from tierkit.system.files import check_output_path, create_run_directory, write_json

_OUTPUT_NAMES = ("tests.jsonl", "machine.json", "metrics.json", "junit.xml")
_MAX_OUTPUT_LENGTH = 50_000  # characters kept from each end of a failure's text; junit.xml has all of it


class StoragePlugin:
    def __init__(self, config: pytest.Config):
        self._config = config
        self._start = time.monotonic()
        self._pending: dict[str, Outcome] = {}
        self._rerun_counts: Counter[str] = Counter()
        self._run = _start_run(config)
        self._junit = self._run.directory / "junit.xml"
        if hasattr(config.option, "xmlpath") and not config.option.xmlpath:
            config.option.xmlpath = str(self._junit)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        is_repeat = (
            any(report.nodeid == outcome.test for outcome in self._run.outcomes) if report.longrepr else False
        )
        if not report.passed and not is_repeat:  # each xdist worker collects every file
            self._store_outcome(_update_outcome(Outcome(report.nodeid), report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) == "rerun":  # pytest-rerunfailures repeats the test
            self._rerun_counts[report.nodeid] += 1
            self._pending.pop(report.nodeid, None)
            return
        if report.when == "teardown" and report.nodeid not in self._pending:  # of an attempt that is repeated
            return
        outcome = _update_outcome(self._pending.setdefault(report.nodeid, Outcome(report.nodeid)), report)
        outcome.seconds += report.duration
        if report.when not in ("setup", "call"):  # teardown, or xdist's report that the worker crashed
            stored = (value for name, value in report.user_properties if name == RECORD_PROPERTY)
            outcome.rerun_count = self._rerun_counts[report.nodeid]
            outcome.records = [self._copy_linked_file(json.loads(str(value))) for value in stored]
            self._store_outcome(self._pending.pop(report.nodeid))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        directory, header = self._run.directory, self._run.header
        write_metrics(directory / "metrics.json", self._run.metrics)
        written = Path(getattr(self._config.option, "xmlpath", self._junit))
        if written.is_file() and not self._junit.exists():
            shutil.copyfile(written, self._junit)
        header.state, header.exit_code = "finished", int(session.exitstatus)
        header.seconds = time.monotonic() - self._start
        header.left_out = self._config.stash.get(DESELECTED_KEY, {})
        header.write(directory)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if lines := [*map(str, self._run.gates), *self._run.list_remarks()]:
            terminalreporter.section("gates, and what was not checked")
            terminalreporter.line("\n".join(lines))
        terminalreporter.line(f"results: {self._run.directory}")

    def _store_outcome(self, outcome: Outcome) -> None:
        self._run.outcomes.append(outcome)
        append_outcome(self._run.directory, outcome)

    def _copy_linked_file(self, record: dict[str, Any]) -> dict[str, Any]:
        if record["kind"] != "link":
            return record
        source = Path(record["path"])
        if not source.is_file():
            return {"kind": "note", "text": f"the file for {record['title']!r} was missing: {source}"}
        files = self._run.directory / "files"
        files.mkdir(exist_ok=True)
        copy = files / f"{len(list(files.iterdir()))}-{source.name}"
        shutil.copyfile(source, copy)
        return {**record, "path": f"files/{copy.name}"}


def _start_run(config: pytest.Config) -> Run:
    tier = get_run_tier(config) if config.option.tier else None
    target = config.args[0].partition("::")[0] if config.args else "."
    name = target.partition(".")[0].replace("_", "-") if config.option.pyargs else Path(target).resolve().stem
    header = RunHeader(
        name, tier.name if tier else "any", config.option.level or [], reason=tier.reason if tier else ""
    )
    directory = config.option.tierkit_results or create_run_directory("results") / name
    if (directory / "run.json").exists():
        plan = RunHeader.read(directory)
        if plan.state != "planned":
            raise InputError(f"{directory} already holds a run; pass a new directory to --results")
        header.package, header.reason = plan.package, plan.reason
    else:
        for name in _OUTPUT_NAMES:
            check_output_path(directory / name)
    header.state, header.dry_run = "running", os.environ.get(DRY_RUN_VARIABLE, "")
    options = {
        "-k": "keyword",
        "-m": "markexpr",
        "-n": "numprocesses",
        "--isolate": "isolate",
        "--reruns": "reruns",
    }
    header.settings = {
        flag: str(value) for flag, key in options.items() if (value := getattr(config.option, key, None))
    }
    header.write(directory)
    write_json(directory / "machine.json", collect_machine_info(), schema=MACHINE_SCHEMA)
    return Run(directory, header, [])


def _update_outcome(outcome: Outcome, report: pytest.TestReport | pytest.CollectReport) -> Outcome:
    """Fold one phase's report into the test's outcome. The first failure stands."""
    if outcome.outcome == "failed":
        return outcome
    if report.failed:
        text = "\n\n".join(
            [report.longreprtext, *(f"--- {name} ---\n{body}" for name, body in report.sections)]
        )
        if len(text) > 2 * _MAX_OUTPUT_LENGTH:
            text = f"{text[:_MAX_OUTPUT_LENGTH]}\n[...]\n{text[-_MAX_OUTPUT_LENGTH:]}"
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash else report.longreprtext
        outcome.outcome, outcome.reason, outcome.output = "failed", reason.strip().partition("\n")[0], text
    elif report.skipped and hasattr(report, "wasxfail"):
        outcome.outcome, outcome.reason = "xfailed", report.wasxfail
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple | list) else report.longreprtext
        outcome.outcome, outcome.reason = "skipped", reason.removeprefix("Skipped: ")
    return outcome
