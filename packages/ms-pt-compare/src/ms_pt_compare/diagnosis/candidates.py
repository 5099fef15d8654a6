"""Finding candidates: findings with what is needed to verify their fixes, before duplicates are merged."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.schema.findings import Finding, FindingKind, create_fault
from ms_pt_compare.schema.fixes import Fix
from ms_pt_compare.schema.trace import Call, TensorLocation
from tierkit.models.source_locations import SourceLocation

_MAX_DESCRIBED_LOCATION_COUNT = 4  # more would make one finding unreadable
_CODE_KINDS = ("code", "raises", "random", "outputs")


@dataclass(frozen=True, eq=False)
class FindingCandidate:
    finding: Finding
    locations: tuple[TensorLocation, ...] = ()
    """The divergences that it explains, which its fix must remove."""
    target: Call | None = None
    reference: Call | None = None
    probe_arrays: tuple[Array, Array] | None = None
    """A probe input that shows it, and the reference's output."""
    has_generic_cause: bool = False
    """Whether the cause only lists the reference's operations, so that a better one may replace it."""

    def update_finding(self, **changes: Any) -> FindingCandidate:
        return replace(self, finding=replace(self.finding, **changes))

    def replace_fix(self, fix: Fix | None) -> FindingCandidate:
        return replace(self, finding=self.finding.replace_fix(fix))


def build_layer_finding(
    plan: Plan,
    target: Call,
    reference: Call,
    kind: FindingKind,
    cause: str,
    fix: Fix | None = None,
    **details: Any,
) -> Finding:
    sources = {"ms_source": plan.target.get_source(target), "pt_source": plan.reference.get_source(reference)}
    return create_fault(kind, target.path, reference.path, cause, fix, **(sources | details))


def get_layer_key(finding: Finding) -> tuple[str | None, str | None]:
    """The target's layer, or the reference's where the target has none."""
    return finding.ms_layer, finding.pt_layer if finding.ms_layer is None else None


def merge_candidates(candidates: Iterable[FindingCandidate]) -> list[FindingCandidate]:
    """One candidate for each layer: the first of the most severe ones, with the others' locations."""
    groups: dict[object, list[FindingCandidate]] = {}
    for candidate in candidates:
        group = groups.setdefault((get_layer_key(candidate.finding), candidate.finding.unchecked), [])
        if group and _get_severity(candidate.finding) > _get_severity(group[0].finding):
            group.clear()
        group.append(candidate)
    return list(map(_merge_group, groups.values()))


def _get_severity(finding: Finding) -> tuple[bool, bool]:
    return finding.is_fault, not finding.training_only


def _merge_group(group: list[FindingCandidate]) -> FindingCandidate:
    first, *others = group
    further_faults = [
        other.finding for other in others if other.locations and other.finding.kind in _CODE_KINDS
    ]
    further_faults = further_faults[: _MAX_DESCRIBED_LOCATION_COUNT - len(first.locations)]
    clauses = {first.finding.cause: first.finding.cause}
    for finding in further_faults:
        line = f" at line {finding.ms_source.line}" if finding.ms_source else ""
        clauses.setdefault(finding.cause, f"and{line}, {finding.cause}")
    return replace(
        first, locations=tuple(location for member in group for location in member.locations)
    ).update_finding(
        cause="; ".join(clauses.values()),
        evidence="; also ".join(finding.evidence for finding in (first.finding, *further_faults)),
    )


def build_root_finding(
    plan: Plan, kind: FindingKind, cause: str, source: SourceLocation | None = None, **details: Any
) -> Finding:
    return create_fault(
        kind, "", "", cause, ms_source=source or plan.target.get_source(plan.target.root), **details
    )
