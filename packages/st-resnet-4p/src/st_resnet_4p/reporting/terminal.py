"""The terminal: progress while the ranks train, then the gates."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from st_resnet_4p.launcher.rank_group import RankGroup
from st_resnet_4p.reporting.report import Report
from tierkit.gates import format_value

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def display_progress(console: Console) -> Iterator[Callable[[Sequence[RankGroup]], None]]:
    """Bars on a terminal. A log gets a line at each new stage, and otherwise one at intervals."""
    printed: dict[str, tuple[str, str, float]] = {}

    def print_lines(groups: Sequence[RankGroup]) -> None:
        for group in groups:
            stage, _, text = _describe_progress(group)
            last_stage, last_text, at = printed.get(group.plan.job, ("", "", 0))
            if stage != last_stage or (text != last_text and time.monotonic() - at > _SECONDS_BETWEEN_LINES):
                console.print(f"{group.plan.job}: {text}")
                printed[group.plan.job] = stage, text, time.monotonic()

    def update_bars(groups: Sequence[RankGroup]) -> None:
        grid = Table.grid(padding=(0, 1))
        for group in groups:
            _, step, text = _describe_progress(group)
            grid.add_row(group.plan.job, ProgressBar(group.plan.steps, step, width=16), text)
        live.update(grid, refresh=True)

    if console.is_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield update_bars
    else:
        yield print_lines


def _describe_progress(group: RankGroup) -> tuple[str, int, str]:
    """The stage and step of the rank that is furthest behind, and a line about the job."""
    latest = [progress.latest for progress in group.ranks.values()]
    slowest_event = min(group.ranks.values(), key=lambda progress: len(progress.events)).latest
    step = slowest_event.get("step", 0)
    parts = [slowest_event["stage"], *([f"step {step}/{group.plan.steps}"] if step else [])]
    for name, label in (
        ("loss", "loss {:.3f}"),
        ("step_time", "{:,.0f} ms"),
        ("accuracy", "accuracy {:.3f}"),
    ):
        if all(last_event.get(name) is not None for last_event in latest):
            parts.append(label.format(statistics.fmean(last_event[name] for last_event in latest)))
    return slowest_event["stage"], step, ", ".join(parts)


def print_report(report: Report, console: Console) -> None:
    for job, verdict in report.jobs.items():
        table = Table(job, "Measured", "Needs", "", box=box.SIMPLE_HEAD, show_edge=False)
        for gate in verdict.gates:
            row = _shorten_name(gate.name), format_value(gate.value, gate.unit), gate.rule
            table.add_row(
                *row, "passed" if gate.passed else "FAILED", style=None if gate.passed else "bold red"
            )
        gated = {gate.name for gate in verdict.gates}
        for metric in verdict.metrics.values():
            if metric.name not in gated:
                table.add_row(
                    _shorten_name(metric.name),
                    format_value(metric.value, metric.unit),
                    "",
                    "not gated",
                    style="dim",
                )
        console.print(table)
        if verdict.slowest:
            rank, step_time = verdict.slowest
            console.print(f" Slowest: rank {rank}, at {format_value(step_time, 'ms')} a step.")
        for note in verdict.notes:
            console.print(f" {note}")
        console.print()
    failed = sum(not gate.passed for gate in report.gates)
    if report.error:
        outcome = "The run did not finish."
    else:
        outcome = (
            f"{failed} of {len(report.gates)} gates FAILED."
            if failed
            else f"All {len(report.gates)} gates passed."
        )
    console.print(f"{outcome} Logs and figures: {report.folder}", soft_wrap=True)


def _shorten_name(name: str) -> str:
    return name.rpartition(".")[2].replace("_", " ")
