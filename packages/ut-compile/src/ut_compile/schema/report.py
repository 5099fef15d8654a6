"""The result of a check, as plain data."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tierkit.errors import ExitCode, get_exit_code
from tierkit.system.files import write_json, write_text
from ut_compile.schema.text import format_report

FindingKind = Literal[
    "compile_error",
    "run_error",
    "differs",
    "frozen_random",
    "frozen_attribute",
    "recompiles",
    "no_kernel",
    "pynative_error",
    "unclear",
    "crash",
    "timeout",
]
Status = Literal["agree", "differ", "fail", "none", "skipped", "not checked"]
_FAULT_KINDS = ("compile_error", "run_error", "differs", "frozen_random", "frozen_attribute", "recompiles")
SCHEMA = 1


@dataclass
class Finding:
    """A fault, or the reason why a part of the check was not made."""

    kind: FindingKind
    phase: str
    reason: str
    cell: str | None = None
    """The smallest cell that shows it, as `cells_and_names()` calls it: "" is the whole net."""
    cell_type: str | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None
    hint: str | None = None
    full_text: str = field(default="", repr=False)
    full_text_file: str | None = None
    wrong_mode: Literal["graph", "pynative"] | None = None
    """For a gradient, the mode that a finite difference contradicts."""

    @property
    def is_fault(self) -> bool:
        return self.kind in _FAULT_KINDS


@dataclass
class PhaseReport:
    """One phase's results. None means not determined."""

    compiles: bool | None = None
    outputs: Status = "not checked"
    state: Status = "not checked"
    gradients: Status = "not checked"
    same_call_recompiles: bool | None = None
    new_values_recompile: bool | None = None
    other_batch_recompiles: bool | None = None
    compile_seconds: float | None = None
    gradient_compile_seconds: float | None = None
    forward_seconds: dict[str, float] = field(default_factory=dict)
    """A forward call in "graph" and in "pynative" mode."""
    gradient_seconds: dict[str, float] = field(default_factory=dict)
    """A forward and backward call in each mode."""
    notes: list[str] = field(default_factory=list)
    variable_axis_recompiles: bool | None = None

    @property
    def is_passed(self) -> bool:
        parts = (self.outputs, self.state, self.gradients)
        return bool(self.compiles) and all(part in ("agree", "none", "skipped") for part in parts)


@dataclass
class Report:
    """What `check_compile` found. It is true only if the net was checked and is right."""

    net: str
    phases: dict[str, PhaseReport]
    findings: list[Finding] = field(default_factory=list)
    device: str | None = None
    mindspore: str | None = None

    @property
    def verdict(self) -> Literal["right", "wrong", "not checked"]:
        if any(finding.is_fault for finding in self.findings):
            return "wrong"
        complete = self.phases and all(phase.is_passed for phase in self.phases.values())
        return "right" if complete and not self.findings else "not checked"

    @property
    def exit_code(self) -> ExitCode:
        return get_exit_code(has_failure=self.verdict == "wrong", is_complete=self.ok)

    @property
    def ok(self) -> bool:
        return self.verdict == "right"

    @property
    def has_full_texts(self) -> bool:
        return any(finding.full_text for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return format_report(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. MindSpore's full texts stay in their files."""
        document = {"schema": SCHEMA, "verdict": self.verdict, **asdict(self)}
        for finding in document["findings"]:
            del finding["full_text"]
        return document

    def save(self, directory: Path) -> None:
        """Write report.json, and the full text behind each finding."""
        for index, finding in enumerate(self.findings, 1):
            if finding.full_text:
                finding.full_text_file = str(directory / f"{index}-{finding.phase}-{finding.kind}.txt")
                write_text(finding.full_text_file, finding.full_text)
        write_json(directory / "report.json", self.to_dict(), schema=SCHEMA)
