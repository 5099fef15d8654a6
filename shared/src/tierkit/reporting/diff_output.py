"""A diff of runs as tables: for the terminal, in Markdown and as a page. The JSON has the same content."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, get_args

from rich.table import Table
from rich.text import Text

from tierkit.errors import ExitCode
from tierkit.gates import format_value
from tierkit.reporting.diff import DIFF_SCHEMA, Change, MetricDifference, RunDiff
from tierkit.reporting.pages import render_page
from tierkit.reporting.summary import escape_markdown
from tierkit.system.command_line import create_console
from tierkit.system.files import check_output_path, write_json, write_text

_VERDICTS = {
    ExitCode.PASSED: "No regression",
    ExitCode.FAILED: "Regression",
    ExitCode.NOT_CHECKED: "Incomplete: the candidate checked less than the base, or nothing in common",
}
_CLASSES = {
    **dict.fromkeys(("newly failing", "worse"), "bad"),
    **dict.fromkeys(("fixed", "better"), "good"),
    **dict.fromkeys(("newly skipped", "vanished", "flaky", "still failing"), "unsure"),
}
_STYLES = {"bad": "bold red", "good": "green", "unsure": "yellow"}
_OUTPUT_MARKERS = {
    "diff.md": b"tests ran on both sides",
    "diff.json": b'"compared_test_count"',
    "diff.html": b"<title>Run diff",
}


class _Section(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


def summarize_diff(diff: RunDiff) -> str:
    counts = Counter(
        [f"tests {item.change}" for item in diff.tests] + [f"metrics {item.change}" for item in diff.metrics]
    )
    listing = "".join(f" {name.capitalize()}: {count}." for name, count in counts.items())
    return f"{_VERDICTS[diff.exit_code]}. {diff.compared_test_count} tests ran on both sides.{listing}"


def print_diff(diff: RunDiff) -> None:
    console = create_console()
    for title, columns, rows in _build_sections(diff):
        table = Table(title=title, title_justify="left")
        for column in columns:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*(Text(cell, _STYLES.get(_CLASSES.get(cell, ""), "")) for cell in row))
        console.print(table)
    print(summarize_diff(diff))


def write_diff(diff: RunDiff, directory: Path, names: tuple[str, str]) -> None:
    """`names` are those of the base and the candidate."""
    for name in _OUTPUT_MARKERS:
        check_output_path(
            directory / name, is_earlier_output=lambda path: _OUTPUT_MARKERS[path.name] in path.read_bytes()
        )
    sections, summary = _build_sections(diff), summarize_diff(diff)
    lines = [f"**{summary}**"]
    for title, columns, rows in sections:
        table = [columns, ["---"] * len(columns), *(list(map(escape_markdown, row)) for row in rows)]
        lines += ["", f"## {title}", "", *(f"| {' | '.join(row)} |" for row in table)]
    write_text(directory / "diff.md", "\n".join(lines) + "\n")
    document = {"base": names[0], "candidate": names[1], "exit_code": int(diff.exit_code), **asdict(diff)}
    write_json(directory / "diff.json", document, schema=DIFF_SCHEMA)
    values = {"summary": summary, "exit_code": diff.exit_code, "names": names, "classes": _CLASSES}
    write_text(directory / "diff.html", render_page("tierkit", "diff.html", sections=sections, **values))


def _build_sections(diff: RunDiff) -> list[_Section]:
    tests = sorted(diff.tests, key=lambda item: get_args(Change).index(item.change))
    metrics = sorted(diff.metrics, key=lambda item: (item.change != "worse", item.change == "unchanged"))
    sections = [
        _Section(
            "Tests",
            ("Change", "Package", "Test", "Reason"),
            [(item.change, item.package, item.test, item.reason) for item in tests],
        ),
        _Section(
            "Metrics",
            ("Change", "Metric", "Base", "Candidate", "Ratio", "Noise", "Needs"),
            list(map(_format_metric, metrics)),
        ),
        _Section(
            "Machines, builds and settings",
            ("What", "Base", "Candidate"),
            [(item.name, item.base, item.candidate) for item in diff.settings],
        ),
    ]
    return [section for section in sections if section.rows]


def _format_metric(item: MetricDifference) -> tuple[str, ...]:
    ratio = f"{item.candidate / item.base:.2f}" if item.base and item.candidate is not None else ""
    noise = f"± {format_value(item.noise, item.unit)}" if item.noise else ""
    values = (format_value(value, item.unit) for value in (item.base, item.candidate))
    return item.change, item.name, *values, ratio, noise, item.rule.partition(" (baseline")[0]
