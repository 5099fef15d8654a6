"""The command's output: progress on standard error, and the result on standard output."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ms_pt_compare.execution.progress import ProgressCallback
from ms_pt_compare.reporting.writers import COLUMNS, list_cells
from ms_pt_compare.schema.result import Result
from ms_pt_compare.schema.text import format_result
from tierkit.system.command_line import create_console

_LOG_INTERVAL_SECONDS = 15
_NEAR_ONE = 0.99  # a cosine above it needs more digits


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """A live line on a terminal, and otherwise an occasional line. A heartbeat has no stage."""
    if sys.stderr.isatty():
        from rich.progress import Progress

        with Progress(console=create_console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("starting both frameworks", total=None)
            yield (
                lambda stage, count, total: (
                    bar.update(task, description=stage, completed=count, total=total or None)
                    if stage
                    else None
                )
            )
        return
    last_log_time = time.monotonic()

    def log_progress(stage: str, count: int, total: int) -> None:
        nonlocal last_log_time
        if stage and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print(
                f"ms-pt-compare: {stage}" + (f" ({count} of {total})" if total else ""),
                file=sys.stderr,
                flush=True,
            )

    yield log_progress


def print_result(result: Result) -> None:
    if not sys.stdout.isatty():
        print(result)
        return
    console = create_console()
    for text, style in format_result(result):
        console.print(text, style=style or None, soft_wrap=True)


def print_layer_table(result: Result) -> None:
    """Without rich, which takes seconds for thousands of rows."""
    rows = [COLUMNS, *(list(map(_format_cell, list_cells(row))) for row in result.layers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n", end="\n\n")


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7f}" if _NEAR_ONE < value <= 1 else f"{value:.2g}"
    return "-" if value is None else repr(str(value))[1:-1] or "."
