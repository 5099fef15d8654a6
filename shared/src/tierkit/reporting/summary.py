"""The verdict on a set of runs, as a table for the terminal and as Markdown for CI."""

import re
from collections import Counter
from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from tierkit.errors import ExitCode, get_exit_code
from tierkit.reporting.runs import Run

_COLUMNS = ("Package", "Tier", "Build", "Result", "Passed", "Failed", "Skipped", "Time", "Why")
_STYLES = {"passed": "green", "failed": "bold red", "not applicable": "dim"}
_MAX_LISTED_FAILURE_COUNT = 5


def summarize_verdict(runs: Sequence[Run]) -> tuple[ExitCode, str]:
    statuses = Counter(run.status for run in runs)
    counts_text = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    is_complete = bool(statuses["passed"]) and statuses.keys() <= {"passed", "not applicable"}
    exit_code = get_exit_code(has_failure=bool(statuses["failed"]), is_complete=is_complete)
    if exit_code == ExitCode.FAILED:
        return exit_code, f"Failed. Packages: {counts_text}."
    if statuses.keys() <= {"dry run", "not applicable"} and statuses["dry run"]:
        return exit_code, f"Dry run on a stub, so nothing was checked on Ascend. Packages: {counts_text}."
    if statuses.keys() <= {"not checked", "not applicable"}:
        return exit_code, f"No test ran, so nothing was checked. Packages: {counts_text}."
    if not is_complete:
        return exit_code, f"Incomplete. Packages: {counts_text}."
    skipped = sum(run.counts["skipped"] for run in runs)
    unchecked = f" Skipped, and so not checked: {skipped} of the tests." if skipped else ""
    return exit_code, f"Passed. Packages: {counts_text}.{unchecked}"


def format_duration(run: Run) -> str:
    return "" if run.header.seconds is None else f"{run.header.seconds:.0f} s"


def build_table(runs: Sequence[Run]) -> Table:
    table = Table(show_lines=True)
    for name in _COLUMNS:
        table.add_column(
            name, no_wrap=name in ("Package", "Passed", "Failed", "Skipped", "Time"), overflow="fold"
        )
    for run, row in zip(runs, _build_rows(runs), strict=True):
        cells = [Text(cell) for cell in row]
        cells[_COLUMNS.index("Result")].stylize(_STYLES.get(run.status, "yellow"))
        table.add_row(*cells)
    return table


def format_markdown(runs: Sequence[Run]) -> str:
    rows = [
        _COLUMNS,
        ["---"] * len(_COLUMNS),
        *([escape_markdown(cell) for cell in row] for row in _build_rows(runs)),
    ]
    lines = [f"**{summarize_verdict(runs)[1]}**", "", *(f"| {' | '.join(row)} |" for row in rows)]
    if gates := [
        f"- {escape_markdown(f'{run.header.package}: {gate}')}" for run in runs for gate in run.gates
    ]:
        lines += ["", "Gates:", "", *gates]
    return "\n".join(lines) + "\n"


def _build_rows(runs: Sequence[Run]) -> list[list[str]]:
    has_many_hosts = len({run.header.host for run in runs}) > 1
    rows = []
    for run in runs:
        failures = [f"failed: {outcome.test}" for outcome in run.outcomes if outcome.outcome == "failed"]
        if len(failures) > _MAX_LISTED_FAILURE_COUNT:
            failures[_MAX_LISTED_FAILURE_COUNT:] = [f"and {len(failures) - _MAX_LISTED_FAILURE_COUNT} more"]
        location = f"{run.header.tier} {run.level_name}" + (
            f" on {run.header.host}" if has_many_hosts else ""
        )
        counts = [str(run.counts[outcome]) for outcome in ("passed", "failed", "skipped")]
        reasons = "\n".join([*failures, *run.list_remarks()])
        rows.append(
            [run.header.package, location, run.build, run.status, *counts, format_duration(run), reasons]
        )
    return rows


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!@#]", r"\\\g<0>", text).replace("\n", "<br>")
