"""The result of a comparison. `Result.to_dict()` is the content of report.json."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ms_pt_compare.schema.findings import ErrorMetrics, Finding
from ms_pt_compare.schema.text import format_result
from tierkit.errors import ExitCode, get_exit_code
from tierkit.models.source_locations import SourceLocation
from tierkit.system.serialization import deserialize_dataclass, serialize_dataclass

REPORT_SCHEMA = 2
Verdict = Literal["match", "mismatch", "inconclusive"]
# "downstream": it differs only because of an earlier fault. "equivalent": it differs, but the difference
# vanishes later. "unchecked": paired, but not compared.
LayerStatus = Literal["ok", "fault", "downstream", "equivalent", "unchecked", "unpaired"]


@dataclass(frozen=True)
class LayerRow:
    """One paired call. Rows are in the order in which the target's calls return, so the root is last."""

    ms_layer: str
    pt_layer: str
    call: int
    """The index among the calls of a layer that is called more than once."""
    type: str
    shape: tuple[int, ...]
    status: LayerStatus
    steered: ErrorMetrics | None = None
    """The output's error in the layerwise run, where the layer gets the reference's input."""
    free: ErrorMetrics | None = None
    """The output's error in the end-to-end run."""


@dataclass(frozen=True)
class TreeLayer:
    """One layer of a model's tree. Parents precede their children."""

    path: str
    type: str
    depth: int
    partner: str | None
    status: LayerStatus


@dataclass(frozen=True)
class Coverage:
    """Counts of the layers that have no children, and of weight tensors."""

    ms_layers: int = 0
    ms_layers_paired: int = 0
    pt_layers: int = 0
    pt_layers_paired: int = 0
    ms_weights: int = 0
    ms_weights_paired: int = 0
    pt_weights: int = 0
    pt_weights_paired: int = 0
    unexecuted_lines: list[SourceLocation] = field(default_factory=list)
    """The statements of the user's `construct` and `forward` methods that no run executed."""


@dataclass(frozen=True)
class Patch:
    """A change of the port's source that was run, and that removed faults."""

    diff: str
    directory: str
    """The diff's paths are relative to it."""
    verdict: Verdict
    """Of the patched source."""
    remaining_faults: list[Finding]
    is_applied: bool = False
    """If so, the rest of the result is about the patched source."""
    obstacle: str = ""
    """Why `--fix` did not apply it."""
    fixed_faults: list[Finding] = field(default_factory=list)
    """The faults that an applied patch removed."""


def get_verdict(findings: Sequence[Finding]) -> Verdict:
    if any(finding.is_fault for finding in findings):
        return "mismatch"
    return "inconclusive" if any(finding.unchecked for finding in findings) else "match"


@dataclass(repr=False)
class Result:
    findings: list[Finding] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    layers: list[LayerRow] = field(default_factory=list)
    ms_tree: list[TreeLayer] = field(default_factory=list)
    pt_tree: list[TreeLayer] = field(default_factory=list)
    weights: dict[str, list[str]] = field(default_factory=dict)
    """For each of the target's weights, the reference's weights that filled it."""
    output_error: ErrorMetrics | None = None
    """The error of the target's output in the end-to-end run."""
    fixed_output_error: ErrorMetrics | None = None
    """The same with the fixes applied, if every fault has a confirmed one."""
    checks: list[str] = field(default_factory=list)
    """What else was checked, one sentence each."""
    emulated_operators: list[str] = field(default_factory=list)
    """The port's logic around these was checked, and their kernels were not."""
    run: dict[str, str] = field(default_factory=dict)
    """What was compared, and on what: models, inputs, seed, device, versions."""
    patch: Patch | None = None
    folder: str | None = None
    """The directory that holds the reports."""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]

    @property
    def verdict(self) -> Verdict:
        return get_verdict(self.findings)

    @property
    def exit_code(self) -> ExitCode:
        return get_exit_code(has_failure=bool(self.faults), is_complete=self.verdict != "inconclusive")

    def __bool__(self) -> bool:
        """True only for a match, so that `assert compare(...)` can fail."""
        return self.verdict == "match"

    def __str__(self) -> str:
        return "\n".join(line.text for line in format_result(self))

    def __repr__(self) -> str:
        return f"<{self}>"

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **serialize_dataclass(self)}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Result:
        derived_keys = ("schema", "verdict")
        return deserialize_dataclass(cls, {key: document[key] for key in document if key not in derived_keys})
