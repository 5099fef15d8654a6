"""Runs of paired layers alone on probe inputs, once for each distinct pair of settings."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ms_pt_compare.diagnosis.candidates import FindingCandidate
from ms_pt_compare.diagnosis.layer_rules import diagnose_layer
from ms_pt_compare.diagnosis.operator_rules import describe_operator_differences
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.layers.families.activation import OVERFLOW_PROBE_SCALE
from ms_pt_compare.layers.kind import Probe
from ms_pt_compare.layers.registry import generate_probes
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import TensorComparison, describe_mismatch
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.call_groups import CallPair
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import NO_OVERRIDES, ModelOverrides, TargetError
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.trace import Call, Direction, TensorLocation
from tierkit.models.arrays import measure_difference

_SIZE_SETTINGS = {"in_channels", "out_channels", "num_features", "num_channels", "groups"}


@dataclass(frozen=True)
class ProbeFailure:
    probe: Probe
    comparison: TensorComparison
    description: str
    expected: Array


def run_probes(
    session: Session, plan: Plan, pairs: list[CallPair], overrides: ModelOverrides
) -> dict[CallPair, ProbeFailure]:
    groups = defaultdict(list)
    for pair in pairs:
        if generate_probes(pair.reference.call) and len(pair.target.call.inputs) == 1:
            # A reproducer needs the output of its own layer.
            groups[
                _get_group_key(pair.target.call),
                _get_group_key(pair.reference.call),
                session.options.scripts and pair,
            ].append(pair)
    groups_by_call = {str(group[0].reference.call.index): group for group in groups.values()}
    session.start_stage("probing layers", plan)
    failures: dict[CallPair, ProbeFailure] = {}
    for key, expected in session.reference.request_items(RequestType.PROBES, groups_by_call):
        session.progress.count_step()
        call_index, probe_index = key.split("/")
        pair = groups_by_call[call_index][0]
        if pair in failures or not np.isfinite(np.abs(expected).sum()):
            continue
        probe = generate_probes(pair.reference.call)[int(probe_index)]
        try:
            actual = session.backend.runner.replay_call(pair.target.call, probe.generate_input(), overrides)
        except TargetError:  # a layer may require the size that the model gives it
            continue
        multiplier = tolerances.PROBE_MULTIPLIER * tolerances.get_operation_multiplier(
            pair.reference.call.kind
        )
        is_exact = (
            not pair.target.call.is_custom and pair.reference.call.kind not in tolerances.DEVICE_FAMILIES
        )
        comparator = session.comparator if is_exact else session.model_comparator
        comparison = comparator.compare_tensors(actual, expected, "float32", multiplier=multiplier)
        if not comparison.is_match and not _is_rounding(session, pair, probe, actual, comparison, overrides):
            description = describe_mismatch(actual, expected, comparison.tolerance, comparison.error)
            failures |= dict.fromkeys(
                groups_by_call[call_index], ProbeFailure(probe, comparison, description, expected)
            )
    return failures


def _is_rounding(
    session: Session,
    pair: CallPair,
    probe: Probe,
    actual: Array,
    comparison: TensorComparison,
    overrides: ModelOverrides,
) -> bool:
    """Whether a custom layer amplifies rounding that much, as the sine of a large product does."""
    error = comparison.error.relative_l2 if comparison.error else np.inf
    if not (pair.target.call.is_custom and error < tolerances.MAX_REFERENCE_ROUNDING):
        return False
    array = probe.generate_input() * np.float32(1 + tolerances.PROBE_PERTURBATION)
    perturbed = session.backend.runner.replay_call(pair.target.call, array, overrides)
    return (
        error <= tolerances.REFERENCE_ROUNDING_MULTIPLIER * measure_difference(perturbed, actual).relative_l2
    )


def _get_group_key(call: Call) -> Hashable:
    settings = tuple(item for item in call.settings.items() if item[0] not in _SIZE_SETTINGS)
    # A custom layer without numeric attributes may depend on anything, so it is probed by itself.
    return (
        call.type_name,
        settings,
        call.settings.get("groups", 1) > 1,
        call.is_custom and not settings and call.path,
    )


def diagnose_probes(session: Session, state: ComparisonState) -> Iterator[FindingCandidate]:
    plan = state.plan
    pairs = [pair for pair in plan.pairs if _has_equal_tensors(state, pair)]
    for pair, failure in run_probes(session, plan, pairs, NO_OVERRIDES).items():
        target, reference = pair.target.call, pair.reference.call
        candidate = diagnose_layer(plan, target, reference, compare_settings(target, reference))
        evidence = f"this input hides it; on {failure.probe}: {failure.description}"
        finding = replace(candidate.finding, error=failure.comparison.error, evidence=evidence)
        if reference.is_custom:
            operations = [
                node.operation for node in plan.reference.nodes if node.call_index == reference.index
            ]
            finding = replace(
                finding,
                cause=finding.cause
                + describe_operator_differences(
                    operations, plan.target.layers[target.path], finding.ms_source
                ),
            )
        is_patch_embedding = (
            target.kind == "conv" and target.settings["kernel_size"] == target.settings["stride"]
        )
        if (
            is_patch_embedding and not failure.comparison.error
        ):  # such a model takes only multiples of the patch
            finding = finding.to_note()
        elif failure.probe.scale == OVERFLOW_PROBE_SCALE and not finding.fix_action:
            finding = replace(
                finding.to_note(), cause=f"MindSpore's {target.type_name} differs for inputs in the hundreds"
            )
        yield replace(
            candidate, finding=finding, probe_arrays=(failure.probe.generate_input(), failure.expected)
        )


def _has_equal_tensors(state: ComparisonState, pair: CallPair) -> bool:
    """Whether both layers had the same input and output in the same layout, and so should be equivalent."""
    target, reference = pair.target.call, pair.reference.call
    if not pair.is_one_to_one or state.plan.expectations[target.key].pair is not pair:
        return False
    directions: tuple[Direction, ...] = ("output",) if target.is_root else ("input", "output")
    comparisons = (
        state.result.comparisons.get(TensorLocation(target.key, direction)) for direction in directions
    )
    return target.output_paths[:1] == reference.output_paths[:1] and all(
        comparison and comparison.is_match and not comparison.layout for comparison in comparisons
    )
