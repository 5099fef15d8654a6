"""Verification of the proposed fixes: one run with all of them applied."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ms_pt_compare.diagnosis.candidates import FindingCandidate
from ms_pt_compare.diagnosis.probe_runner import run_probes
from ms_pt_compare.execution.run_config import ComparisonState, RunResult
from ms_pt_compare.execution.session import Session
from ms_pt_compare.layers.registry import get_kind
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.pairing.weight_mapping import WeightMapping
from ms_pt_compare.protocols.observer import NO_OVERRIDES, Cell, ModelOverrides, TargetError
from ms_pt_compare.schema.fixes import InsertLayer, RemoveLayer, ReplaceLayer, SetAttributes
from ms_pt_compare.schema.trace import TensorLocation

_SPECULATIVE_FIXES = (SetAttributes, RemoveLayer)  # withdrawn unless they are confirmed


@dataclass(frozen=True)
class Verification:
    candidates: list[FindingCandidate]
    overrides: ModelOverrides = NO_OVERRIDES
    """The confirmed fixes."""
    result: RunResult | None = None
    """A layerwise run with exactly those fixes, if there was one."""


def verify_fixes(
    session: Session, state: ComparisonState, candidates: list[FindingCandidate]
) -> Verification:
    plan = state.plan
    cells = _build_cells(session, [candidate for candidate in candidates if _is_runnable(candidate)])
    applied = {candidate: cell for candidate, cell in cells.items() if cell is not None}
    confirmed, result = {}, None
    if applied:
        overrides = _collect_overrides(applied)
        _, result = session.run_layerwise(
            "confirming fixes", plan, state.graph, replace(state.config, overrides=overrides)
        )
        changed_paths = overrides.replaced_cells.keys() | overrides.attributes.keys()
        pairs = [pair for pair in plan.pairs if pair.is_one_to_one and pair.target.call.path in changed_paths]
        failing_paths = {pair.target.call.path for pair in run_probes(session, plan, pairs, overrides)}
        confirmed = {
            candidate: cell
            for candidate, cell in applied.items()
            if not (candidate.target and candidate.target.path in failing_paths)
            if _is_resolved(candidate, plan, result) and _matches_in_training(session, candidate, cell)
        }

    def update_candidate(candidate: FindingCandidate) -> FindingCandidate:
        if candidate in confirmed:
            return candidate.update_finding(confirmed=True)
        is_speculative = isinstance(candidate.finding.fix_action, _SPECULATIVE_FIXES)
        is_withdrawn = candidate in cells and (is_speculative or candidate not in applied)
        return candidate.replace_fix(None) if is_withdrawn else candidate

    return Verification(
        list(map(update_candidate, candidates)),
        _collect_overrides(confirmed),
        result if confirmed == applied else None,
    )


def _is_runnable(candidate: FindingCandidate) -> bool:
    fix = candidate.finding.fix_action
    if isinstance(fix, InsertLayer):
        return candidate.finding.is_fault and candidate.reference is not None
    return (
        candidate.finding.is_fault
        and candidate.target is not None
        and isinstance(fix, (ReplaceLayer, *_SPECULATIVE_FIXES))
    )


def _build_cells(session: Session, candidates: list[FindingCandidate]) -> dict[FindingCandidate, Any]:
    """Each fix's cell or attributes; None where the framework rejects the layer's arguments."""
    names = {
        name
        for candidate in candidates
        if candidate.reference
        for name in candidate.reference.weights.values()
    }
    arrays = dict(session.loader.fetch_weights({name: WeightMapping((name,)) for name in names}))
    cells: dict[FindingCandidate, Any] = {}
    for candidate in candidates:
        fix, roles = candidate.finding.fix_action, candidate.reference.weights if candidate.reference else {}
        if isinstance(fix, SetAttributes):
            cells[candidate] = fix.attributes
        elif isinstance(fix, ReplaceLayer | InsertLayer | RemoveLayer):
            cells[candidate] = session.backend.layer_factory.build_layer(
                fix.spec, {role: arrays[name] for role, name in roles.items()}
            )
    return cells


def _collect_overrides(cells: dict[FindingCandidate, Any]) -> ModelOverrides:
    overrides = ModelOverrides()
    for candidate, cell in cells.items():
        fix = candidate.finding.fix_action
        if isinstance(fix, InsertLayer):
            overrides.inserted_cells.update(dict.fromkeys(candidate.locations, cell))
        elif candidate.target:
            (overrides.attributes if isinstance(fix, SetAttributes) else overrides.replaced_cells)[
                candidate.target.path
            ] = cell
    return overrides


def _is_resolved(candidate: FindingCandidate, plan: Plan, result: RunResult) -> bool:
    locations, target = candidate.locations, candidate.target
    if not locations and target and not plan.expectations[target.key].is_advisory:
        locations = (TensorLocation(target.key, "output"),)
    return all(
        location in result.comparisons and result.comparisons[location].is_match for location in locations
    )


def _matches_in_training(session: Session, candidate: FindingCandidate, cell: Cell) -> bool:
    """Measure, in training mode, the settings that eval mode hides."""
    target, reference, factory = candidate.target, candidate.reference, session.backend.layer_factory
    if not (isinstance(candidate.finding.fix_action, ReplaceLayer) and target and reference):
        return True
    if not any(difference.is_training_only for difference in compare_settings(target, reference)):
        return True
    probe = get_kind(reference.kind).generate_training_probe(reference.settings)
    if probe is None:
        return factory.has_trainable_weights(cell) == reference.settings.get("affine")
    try:
        actual, expected = factory.run_training_probe(cell, probe)
    except TargetError:
        return False
    return bool(np.linalg.norm(actual - expected) <= probe.tolerance * np.linalg.norm(expected))
