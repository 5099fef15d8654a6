"""Findings, which are immutable, and what a check returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ms_pt_compare.schema.fixes import Fix, ReplaceLayer
from tierkit.models.source_locations import SourceLocation
from tierkit.system.serialization import map_field

FindingKind = Literal[
    "setting", "layer", "code", "missing-layer", "extra-layer", "weights", "swapped", "shared", "untied",
    "unregistered", "raises", "outputs", "random", "no-evidence", "no-kernel", "rounding", "free-run",
    "gradient", "frozen", "statistics", "dropout", "padding-row", "loss", "optimizer", "graph-mode",
    "precision", "checkpoint", "inputs", "constant", "initial-values", "unreached", "search-limit",
]  # fmt: skip


@dataclass(frozen=True)
class ErrorMetrics:
    """A tensor's distance from the reference's. A value that is not finite is null in report.json."""

    max_abs: float
    relative: float
    """`max_abs` over the largest magnitude in the reference's tensor."""
    relative_l2: float
    cosine: float

    def __str__(self) -> str:
        return f"max abs {self.max_abs:.2g}, relative {self.relative:.2g}"


@dataclass(frozen=True)
class Finding:
    """One wrong layer, or a note. A path is "" for the root, and None for a side without that layer."""

    severity: Literal["fault", "note"]
    kind: FindingKind
    ms_layer: str | None
    pt_layer: str | None
    cause: str
    fix: str | None = None
    confirmed: bool = False
    """Whether the fix was run and removed the difference."""
    replacement: str | None = None
    """The whole corrected layer as MindSpore code, where `fix` gives only the arguments to change."""
    error: ErrorMetrics | None = None
    evidence: str = ""
    """The size and location of the difference, as text."""
    ms_source: SourceLocation | None = None
    pt_source: SourceLocation | None = None
    training_only: bool = False
    unchecked: bool = False
    """A note about something that could not be checked, which rules out a match."""
    script: str | None = None
    """The reproducer, relative to the run's directory."""
    scenario: str | None = None
    """The input that shows it, if that is not the user's."""
    input_file: str | None = None
    """That input, relative to the run's directory."""
    fix_action: Fix | None = map_field(None, default=None, compare=False, repr=False)
    """What `fix` and `replacement` describe. Set all three with `replace_fix`."""

    @property
    def is_fault(self) -> bool:
        return self.severity == "fault"

    def replace_fix(self, fix: Fix | None) -> Finding:
        replacement = str(fix.spec) if isinstance(fix, ReplaceLayer) else None
        return replace(self, fix_action=fix, fix=str(fix) if fix else None, replacement=replacement)

    def to_note(self) -> Finding:
        return replace(self, severity="note")

    def to_unchecked(self) -> Finding:
        return replace(self, severity="note", unchecked=True)


def create_fault(
    kind: FindingKind,
    ms_layer: str | None,
    pt_layer: str | None,
    cause: str,
    fix: Fix | None = None,
    **details: Any,
) -> Finding:
    return Finding("fault", kind, ms_layer, pt_layer, cause, **details).replace_fix(fix)


def create_note(kind: FindingKind, cause: str, *, unchecked: bool = False) -> Finding:
    """A note about the model as a whole."""
    return Finding("note", kind, "", "", cause, unchecked=unchecked)


@dataclass(frozen=True)
class CheckResult:
    findings: list[Finding] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)
    """What was checked, one sentence each."""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]


def merge_check_results(results: Iterable[CheckResult]) -> CheckResult:
    merged = CheckResult()
    for result in results:
        merged.findings.extend(result.findings)
        merged.summaries.extend(result.summaries)
    return merged
