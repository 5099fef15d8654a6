"""The results page, and accepting a run as the baseline."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tierkit.doctor import describe_machine
from tierkit.errors import InputError
from tierkit.gates import Metric, update_metrics
from tierkit.reporting.charts import render_chart_url
from tierkit.reporting.pages import render_page
from tierkit.reporting.runs import Run
from tierkit.reporting.summary import format_duration, summarize_verdict
from tierkit.system.files import check_output_path, write_text

_OUTPUT_MARKERS = {"report.html": b"<title>Test results</title>", "summary.md": b"| Package | Tier |"}


def check_report_paths(directory: Path) -> None:
    """Raise `InputError` if the page or the summary would replace a file of another kind."""
    for name in _OUTPUT_MARKERS:
        check_output_path(
            directory / name, is_earlier_output=lambda path: _OUTPUT_MARKERS[path.name] in path.read_bytes()
        )


def write_page(path: Path, runs: Sequence[Run], history: Sequence[Run]) -> None:
    """Show `runs`, with their metrics' trends over `history`."""
    exit_code, sentence = summarize_verdict(runs)
    links = [
        (
            run,
            link["title"],
            "./" + quote(os.path.relpath(run.directory / link["path"], path.resolve().parent)),
        )
        for run in runs
        for link in run.select_records("link")
    ]
    page = render_page(
        "tierkit",
        "results.html",
        runs=runs,
        exit_code=exit_code,
        verdict=sentence,
        duration=format_duration,
        has_many_hosts=len({run.header.host for run in runs}) > 1,
        gates=[(run, gate) for run in runs for gate in run.gates],
        metrics=[(run, metric) for run in runs for metric in run.metrics],
        links=links,
        curves=_render_curves(runs),
        trends=_render_trends(runs, history),
        machines=_describe_machines(runs),
    )
    write_text(path, page)


def accept_baseline(path: Path, runs: Sequence[Run]) -> int:
    """Store the runs' metrics in a baseline file, keeping its other entries. Return how many were stored."""
    accepted: dict[str, Metric] = {}
    for run in runs:
        if run.header.state != "finished" or run.status == "cut short":
            raise InputError(f"{run.directory} is not a whole run ({run.status}), so it cannot be a baseline")
        if run.status in ("failed", "not checked", "dry run"):
            raise InputError(f"{run.directory} has status {run.status!r}, so it cannot be a baseline")
        for metric in run.metrics:
            if not metric.is_measured:
                raise InputError(f"{metric.name} has no value in {run.directory}, so it cannot be a baseline")
            if accepted.setdefault(metric.name, metric) != metric:
                raise InputError(f"{metric.name} is in several runs; name the directory of just one")
    if not accepted:
        raise InputError("these runs recorded no metric")
    check_output_path(path, inputs=[run.directory / "metrics.json" for run in runs], overwrite=True)
    update_metrics(path, accepted.values())
    return len(accepted)


def _render_curves(runs: Sequence[Run]) -> list[tuple[str, str]]:
    charts: dict[tuple[str, str], dict[str, Any]] = {}
    for run in runs:
        for curve in run.select_records("curve"):
            title = f"{curve['chart']}\n{_get_series_name(run)}"
            charts.setdefault((title, curve["x_name"]), {})[curve["label"]] = (curve["x"], curve["y"])
    return [
        (title, render_chart_url(title, lines, x_name=x_name)) for (title, x_name), lines in charts.items()
    ]


def _render_trends(runs: Sequence[Run], history: Sequence[Run]) -> list[tuple[str, str]]:
    values: dict[str, dict[str, list[float | None]]] = {}
    for run in history:
        for metric in run.metrics:
            values.setdefault(metric.name, {}).setdefault(_get_series_name(run), []).append(metric.value)
    charts = []
    for name, unit in {metric.name: metric.unit for run in runs for metric in run.metrics}.items():
        if sum(map(len, values[name].values())) > 1:
            lines = {label: (range(1, len(y) + 1), y) for label, y in values[name].items()}
            charts.append(
                (name, render_chart_url(f"{name} ({unit})" if unit else name, lines, x_name="stored run"))
            )
    return charts


def _describe_machines(runs: Sequence[Run]) -> dict[str, list[tuple[str, str]]]:
    merged: dict[str, dict[str, Any]] = {}
    for run in runs:
        if run.machine:  # each framework's environment knows only its own versions and traps
            before = merged.get(run.header.host, run.machine)
            merged[run.header.host] = {
                **run.machine,
                "versions": {**run.machine["versions"], **before["versions"]},
                "traps": list(dict.fromkeys(before["traps"] + run.machine["traps"])),
            }
    return {host: describe_machine(machine) for host, machine in merged.items()}


def _get_series_name(run: Run) -> str:
    return f"{run.header.tier} {run.level_name} on {run.header.host}"
