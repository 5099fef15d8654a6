"""A report as text: a table of the phases, then the findings and notes."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ut_compile.schema.report import Finding, PhaseReport, Report

_TITLES = {
    "compile_error": "does not compile",
    "run_error": "fails in graph mode",
    "differs": "differs from PyNative",
    "frozen_random": "is random only in PyNative mode",
    "frozen_attribute": "has an attribute that graph mode freezes",
    "recompiles": "compiles again at every step",
    "no_kernel": "has no kernel on this device",
    "pynative_error": "fails in PyNative mode",
    "unclear": "cannot be compared",
    "crash": "crashed",
    "timeout": "ran out of time",
}
_WRONG_MODE_TITLES = {
    "graph": "has a wrong gradient in graph mode",
    "pynative": "has a wrong gradient in PyNative mode; graph mode's is right",
}
_VERDICTS = {
    "right": "RIGHT: graph mode agrees with PyNative mode.",
    "wrong": "WRONG: graph mode and PyNative mode do not do the same.",
    "not checked": "NOT CHECKED: no fault was found, but the check is incomplete.",
}
_ROWS: dict[str, Callable[[PhaseReport], str]] = {
    "compiles": lambda phase: _format_boolean(phase.compiles),
    "outputs": lambda phase: phase.outputs,
    "updated state": lambda phase: phase.state,
    "gradients": lambda phase: phase.gradients,
    "an identical call compiles again": lambda phase: _format_boolean(phase.same_call_recompiles),
    "new input values compile again": lambda phase: _format_boolean(phase.new_values_recompile),
    "another batch size compiles again": lambda phase: _format_boolean(phase.other_batch_recompiles),
    "compile time, forward": lambda phase: _format_seconds(phase.compile_seconds),
    "compile time, with gradients": lambda phase: _format_seconds(phase.gradient_compile_seconds),
    "forward step, graph / PyNative": lambda phase: _format_mode_seconds(phase.forward_seconds),
    "step with gradients, graph / PyNative": lambda phase: _format_mode_seconds(phase.gradient_seconds),
}


def format_report(report: Report) -> str:
    where = f" on {report.device}, MindSpore {report.mindspore}" if report.device else ""
    blocks = [
        f"{report.net}{where}",
        _format_table(report),
        *_format_findings(report),
        *_format_notes(report),
    ]
    text = "\n\n".join([*blocks, _VERDICTS[report.verdict]])
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text
    )  # a net's messages must not control the terminal


def _format_table(report: Report) -> str:
    from rich import box  # slow to import, and a worker never needs it
    from rich.console import Console
    from rich.table import Table

    table = Table("", *report.phases, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, cell in _ROWS.items():
        table.add_row(title, *map(cell, report.phases.values()))
    answers = [phase.variable_axis_recompiles for phase in report.phases.values()]
    if any(answer is not None for answer in answers):
        table.add_row("a variable axis compiles again", *map(_format_boolean, answers))
    text = io.StringIO()
    Console(file=text, width=120, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _format_findings(report: Report) -> list[str]:
    """A finding that the phases share is printed once."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in report.findings:
        normalized_reason = re.sub(r"[\d.e+-]*\d", "", finding.reason)
        groups.setdefault(
            (finding.kind, finding.cell, finding.file, finding.line, normalized_reason), []
        ).append(finding)
    return [_format_finding(group[0], [finding.phase for finding in group]) for group in groups.values()]


def _format_finding(finding: Finding, phases: list[str]) -> str:
    subject = f"cell {finding.cell}" if finding.cell else "the net"
    subject += f" ({finding.cell_type})" if finding.cell_type else ""
    heading = "fault" if finding.is_fault else "not checked"
    title = _WRONG_MODE_TITLES.get(finding.wrong_mode or "", _TITLES[finding.kind])
    lines = [f"{heading} in {' and '.join(dict.fromkeys(phases))}: {subject} {title}"]
    fields = {
        "where": finding.file and f"{finding.file}:{finding.line}: {finding.code}",
        "reason": finding.reason,
        "hint": finding.hint,
        "full text": finding.full_text_file,
    }
    return "\n".join([*lines, *(f"  {name + ':':<11}{text}" for name, text in fields.items() if text)])


def _format_notes(report: Report) -> list[str]:
    phases: dict[str, list[str]] = {}
    for name, phase in report.phases.items():
        for note in dict.fromkeys(phase.notes):
            phases.setdefault(note, []).append(name)
    lines = [f"note on {' and '.join(names)}: {note}" for note, names in phases.items()]
    return ["\n".join(lines)] if lines else []


def _format_boolean(answer: bool | None) -> str:
    return "not checked" if answer is None else "yes" if answer else "no"


def _format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _format_mode_seconds(seconds: dict[str, float]) -> str:
    return (
        f"{_format_seconds(seconds.get('graph'))} / {_format_seconds(seconds.get('pynative'))}"
        if seconds
        else "-"
    )
