"""What the benchmarks share: timing a command beside its baseline, and a table of figures and targets."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from rich.table import Table

from tierkit.gates import Comparison, Metric, against_limit, format_value, write_metrics
from tierkit.system.command_line import create_console
from tierkit.system.processes import Job

ROOT = Path(__file__).resolve().parent.parent
RECORD_PATH = Path(__file__).with_name("recorded.json")
_SAMPLE_SECONDS = 0.1
_REGRESSION_FACTOR = 1.25  # ratios within one run vary by about 10% on a shared host


def find_script(name: str) -> Path:
    """A command of the environment that runs the benchmark."""
    return Path(sys.executable).with_name(name)


@dataclass(frozen=True)
class Run:
    seconds: float
    output: str
    peak_bytes: int
    """The most that all its processes held at once (PSS), if memory was watched."""


def run(command: Sequence[Any], *, exit_code: int = 0, watch_memory: bool = False, **options: Any) -> Run:
    """Run a command to its end. Watching memory costs time, so time it in another run."""
    peak = 0
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with Job(command, stdout=log, stderr=subprocess.STDOUT, **options) as job:
            while watch_memory and job.process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(member.memory_full_info().pss for member in job.list_processes()))
                time.sleep(_SAMPLE_SECONDS)
            code = job.process.wait()
            seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if code != exit_code:
        raise RuntimeError(f"{command} exited with {code}, not {exit_code}:\n{output[-4000:]}")
    return Run(seconds, output, peak)


def measure_alternately(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender's median figure. They take turns, so that the machine's slow spells hit them alike."""
    figures = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in figures) for name in contenders}


class Bench:
    """Collects a script's figures. `quick` asks for a smoke run; `is_selected` narrows a run to some
    sections."""

    def __init__(self, title: str):
        parser = argparse.ArgumentParser(description=title)
        parser.add_argument("sections", nargs="*", help="run only these sections")
        parser.add_argument("--quick", action="store_true", help="small inputs, one round")
        parser.add_argument("--out", type=Path, help="also write the figures to this metrics file")
        parser.add_argument("--record", action="store_true", help=f"store the figures in {RECORD_PATH.name}")
        self._arguments = parser.parse_args()
        self._title = title
        self._records: dict[str, dict[str, float]] = json.loads(RECORD_PATH.read_text("utf-8"))
        self.quick: bool = self._arguments.quick
        self.rounds = 1 if self.quick else 3
        self._table = Table("What", "Measured", "Baseline", "Ratio", "Goal", "", "Recorded", "", title=title)
        self._metrics: list[Metric] = []
        self._has_regression = False

    def is_selected(self, section: str) -> bool:
        return not self._arguments.sections or section in self._arguments.sections

    def add_figure(
        self,
        what: str,
        value: float,
        unit: str,
        *,
        baseline: tuple[str, float] | None = None,
        target: tuple[Comparison, float] | None = None,
    ) -> None:
        """Add a figure. With a `baseline` (name, figure), the target applies to value / figure.

        Only a figure that has a target is judged: it is a regression if it is worse than both that goal and
        the recorded figure, with a margin. Without a record, a missed goal counts as one.
        """
        judged = Metric(what, value / baseline[1]) if baseline else Metric(what, value, unit)
        gate = against_limit(judged, *target) if target else None
        records = self._records.setdefault(self._title, {})
        recorded, is_regression = records.get(what), False
        if gate and judged.value is not None and not self.quick:
            if self._arguments.record:
                recorded = records[what] = float(f"{judged.value:.3g}")
            is_regression = not gate.passed and judged.value > (recorded or 0) * _REGRESSION_FACTOR
        self._has_regression |= is_regression
        self._metrics.append(Metric(what, value, unit, "lower"))
        row = (
            what,
            format_value(value, unit),
            f"{baseline[0]}: {format_value(baseline[1], unit)}" if baseline else "",
            f"{judged.value:.2f}" if baseline else "",
            gate.rule if gate else "",
            ("met" if gate.passed else "missed") if gate else "",
            "" if recorded is None else f"{recorded:g}",
            "REGRESSION" if is_regression else "",
        )
        self._table.add_row(*row)
        print(*row, sep="  ", file=sys.stderr, flush=True)

    def print_table(self) -> int:
        """Print the table. The exit code is 1 for a regression, or if nothing was measured."""
        create_console().print(self._table)
        if self._arguments.out:
            write_metrics(self._arguments.out, self._metrics)
        if self._arguments.record:
            RECORD_PATH.write_text(json.dumps(self._records, indent=1) + "\n", "utf-8")
        return int(self._has_regression or not self._metrics)
