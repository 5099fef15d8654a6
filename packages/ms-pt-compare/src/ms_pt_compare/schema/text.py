"""A result as lines of text, for the terminal and for assertion messages."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ms_pt_compare.schema.findings import Finding
from tierkit.models.source_locations import SourceLocation

if TYPE_CHECKING:
    from ms_pt_compare.schema.result import Patch, Result

_VERDICT_COLORS = {"match": "green", "mismatch": "red", "inconclusive": "yellow"}
_MAX_LISTED_LAYER_COUNT, _MAX_LISTED_LINE_COUNT, _MAX_DIFF_LINE_COUNT = 6, 12, 60


class Line(NamedTuple):
    text: str = ""
    style: str = ""


def group_findings(findings: list[Finding]) -> list[list[Finding]]:
    """The findings that one edit removes, together: faults, then what was not checked, then notes."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: (not finding.is_fault, not finding.unchecked)):
        fix = None if finding.kind == "missing-layer" else finding.fix  # it differs by the layer's size
        # Layers that one line builds, with one fix, have causes that differ only in sizes.
        line = finding.ms_source if finding.is_fault else None
        subject = (finding.kind, fix) if line and fix else (finding.cause, fix)
        groups.setdefault((finding.severity, line, subject, finding.confirmed), []).append(finding)
    return list(groups.values())


def format_result(result: Result) -> Iterator[Line]:
    for text, style in _format_sections(result):
        yield Line(escape_text(text), style)


def escape_text(text: str) -> str:
    """A name or a message of the user's must not move the terminal's cursor."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def shorten_path(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)  # noqa: PTH109


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _format_sections(result: Result) -> Iterator[Line]:
    groups, fault_count, coverage = group_findings(result.findings), len(result.faults), result.coverage
    cause_count = sum(group[0].is_fault for group in groups)
    summaries = {
        "match": "the port computes what PyTorch computes",
        "mismatch": _format_count(fault_count, "fault")
        + (f" with {_format_count(cause_count, 'cause')}" if cause_count < fault_count else ""),
        "inconclusive": "no fault was found, but not everything could be checked",
    }
    yield Line(
        f"{result.verdict.upper()}: {summaries[result.verdict]}", f"bold {_VERDICT_COLORS[result.verdict]}"
    )
    for number, group in enumerate(groups, 1):
        yield Line()
        yield from _format_group(number, group)
    if result.patch:
        yield from _format_patch(result.patch, result.folder)
    yield Line()
    if result.output_error:
        fixed = (
            f"; with the fixes, relative {result.fixed_output_error.relative:.2g}"
            if result.fixed_output_error
            else ""
        )
        yield Line(f"Output: {result.output_error}{fixed}.")
    yield from map(Line, result.checks)
    if result.emulated_operators:
        names = ", ".join(result.emulated_operators)
        yield Line(f"Emulated on CPU, so their kernels were not checked: {names}.", "yellow")
    template = "{} paired: {} of {} in MindSpore, {} of {} in PyTorch."
    yield Line(
        template.format(
            "Layers",
            coverage.ms_layers_paired,
            coverage.ms_layers,
            coverage.pt_layers_paired,
            coverage.pt_layers,
        )
    )
    yield Line(
        template.format(
            "Weights",
            coverage.ms_weights_paired,
            coverage.ms_weights,
            coverage.pt_weights_paired,
            coverage.pt_weights,
        )
    )
    yield from _format_unexecuted_lines(coverage.unexecuted_lines)
    if result.folder:
        yield Line(f"Report: {shorten_path(result.folder)}{os.sep}report.html")


def describe_patch(patch: Patch) -> str:
    outcomes = {
        "match": "matches",
        "inconclusive": "has no fault, but is inconclusive",
        "mismatch": f"still has {_format_count(len(patch.remaining_faults), 'fault')}",
    }
    state = (
        f"was applied, and removed {_format_count(len(patch.fixed_faults), 'fault')}"
        if patch.is_applied
        else "was run on a copy"
    )
    obstacle = f" It was not applied: {patch.obstacle}." if patch.obstacle else ""
    return f"This patch {state}; with it the port {outcomes[patch.verdict]}.{obstacle}"


def _format_patch(patch: Patch, run_directory: str | None) -> Iterator[Line]:
    yield Line()
    yield Line(describe_patch(patch), "bold")
    lines = [
        line
        for line in patch.diff.splitlines()
        if line.startswith(("+", "-")) and not line.startswith("--- a/")
    ]
    for line in lines[:_MAX_DIFF_LINE_COUNT]:
        if line.startswith("+++ b/"):
            yield Line(f"  {line.removeprefix('+++ b/')}")
        else:
            yield Line(f"    {line.expandtabs(4)}", "green" if line[0] == "+" else "red")
    if lines[_MAX_DIFF_LINE_COUNT:]:
        yield Line(f"  and {len(lines) - _MAX_DIFF_LINE_COUNT} more lines")
    for group in () if patch.is_applied else group_findings(patch.remaining_faults):
        yield Line(f"  Remains    {_format_layer(group[0].ms_layer, group[0].ms_source)}")
    if run_directory:
        is_current_directory = patch.directory == os.getcwd()  # noqa: PTH109
        path = os.path.join(run_directory, "reverse.patch" if patch.is_applied else "fix.patch")  # noqa: PTH118
        command = (
            ["git", "apply", shorten_path(path)]
            if is_current_directory
            else ["git", "-C", patch.directory, "apply", path]
        )
        yield Line(
            f"{'To undo it' if patch.is_applied else 'To apply it, pass --fix, or'}: {shlex.join(command)}"
        )


def _format_unexecuted_lines(locations: list[SourceLocation]) -> Iterator[Line]:
    for file, group in itertools.groupby(locations, lambda location: location.file):
        lines = [str(location.line) for location in group]
        more = f" and {len(lines) - _MAX_LISTED_LINE_COUNT} more" if lines[_MAX_LISTED_LINE_COUNT:] else ""
        listing = ", ".join(lines[:_MAX_LISTED_LINE_COUNT]) + more
        yield Line(f"Not executed, so not checked: {shorten_path(file)}, line {listing}.", "yellow")


def _format_layer(path: str | None, source: SourceLocation | None = None) -> str:
    name = "(none)" if path is None else path or "(the net)"
    return f"{name}  {shorten_path(str(source))}" if source else name


def _format_group(number: int, group: list[Finding]) -> Iterator[Line]:
    first = group[0]
    heading, color = (
        (f"Fault {number}", "red")
        if first.is_fault
        else ("Not checked", "yellow")
        if first.unchecked
        else ("Note", "cyan")
    )
    yield Line(f"{heading}: {first.cause}", f"bold {color}")
    yield Line(f"  MindSpore  {_format_layer(first.ms_layer, first.ms_source)}")
    if first.ms_source and first.ms_source.code:
        yield Line(f"               {first.ms_source.code}", "dim")
    yield Line(f"  PyTorch    {_format_layer(first.pt_layer, first.pt_source)}")
    if first.kind == "code" and first.pt_source and first.pt_source.code:  # the line to port again
        yield Line(f"               {first.pt_source.code}", "dim")
    if names := [
        _format_layer(other.pt_layer if other.ms_layer is None else other.ms_layer) for other in group[1:]
    ]:
        remaining_count = len(names) - _MAX_LISTED_LAYER_COUNT
        yield Line(
            f"  Also       {', '.join(names[:_MAX_LISTED_LAYER_COUNT])}"
            + (f" and {remaining_count} more" if remaining_count > 0 else "")
        )
    if first.evidence:
        yield Line(f"  Evidence   {first.evidence}")
    if first.fix:
        status, style = ("confirmed by running it", "green") if first.confirmed else ("not confirmed", "")
        yield Line(f"  Fix        {first.fix}  ({status})", style)
    if first.input_file:
        yield Line(f"  Input      {first.input_file}")
    if first.script:
        yield Line(f"  Script     {first.script}")
