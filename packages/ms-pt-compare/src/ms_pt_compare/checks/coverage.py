"""The layers that no scenario reaches. Each is compared alone, or else rules out a match."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import describe_mismatch
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.pairing.unpaired_weights import is_declared_unused
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import Finding, create_fault
from ms_pt_compare.schema.trace import is_within
from tierkit.models.source_locations import SourceLocation
from tierkit.system.serialization import deserialize_dataclass

_ADVICE = "pass inputs that reach it, or list it as unused in a pairing file"


@dataclass
class CoverageResults:
    findings: list[Finding] = field(default_factory=list)
    unexecuted_lines: list[SourceLocation] = field(default_factory=list)
    unchecked_paths: list[str] = field(default_factory=list)
    """Of the reference's layers."""


def check_coverage(session: Session, plan: Plan, *, ran_all_scenarios: bool) -> CoverageResults:
    results, items = CoverageResults(), {}
    if session.reference.has_response(RequestType.COVERAGE):
        session.start_stage("running unreached layers", plan)
        items = dict(session.reference.request_items(RequestType.COVERAGE))
    # Without the reference's list, or if the target skipped a scenario, only the first run counts.
    paths = items.get("unreached", []) + ([] if items and ran_all_scenarios else _list_uncalled_layers(plan))
    for path in (path for path in dict.fromkeys(paths) if not is_declared_unused(plan, path)):
        target_path = _find_counterpart(plan, path)
        if target_path is None:  # reported as unpaired
            continue
        arrays = (items[f"input/{path}"], items[f"output/{path}"]) if f"input/{path}" in items else None
        for finding in _compare_alone(session, plan, target_path, path, arrays):
            results.findings.append(finding)
            results.unchecked_paths += [path] if finding.unchecked else []
    reference_lines = [
        deserialize_dataclass(SourceLocation, line) for line in items.get("unexecuted-lines", [])
    ]
    results.unexecuted_lines = session.backend.model.list_unexecuted_lines() + reference_lines
    return results


def _list_uncalled_layers(plan: Plan) -> list[str]:
    reference = plan.reference
    used_names = {name for node in reference.nodes for name in node.weights}
    called_paths = {call.path for call in reference.calls}
    return [
        weight.owner
        for name, weight in reference.weights.items()
        if not (weight.is_constant or name in used_names or weight.owner in called_paths)
    ]


def _find_counterpart(plan: Plan, reference_path: str) -> str | None:
    """The target's layer that holds the same weights, and for a custom layer its code too."""
    owners = [
        plan.target.weights[name].owner
        for name in plan.weight_map.by_name
        if is_within(plan.get_source_weight(name).owner, reference_path)
    ]
    if not owners:
        return None
    path = owners[0]
    while not all(is_within(owner, path) for owner in owners):
        path = plan.target.layers[path].parent_path or ""
    if plan.reference.layers[reference_path].is_custom and not plan.target.layers[path].is_custom:
        return plan.target.layers[path].parent_path or ""
    return path


def _compare_alone(
    session: Session, plan: Plan, path: str, reference_path: str, arrays: tuple[Array, Array] | None
) -> Iterator[Finding]:
    layer, reference = plan.target.layers[path], plan.reference.layers[reference_path]
    finding = create_fault(
        "unreached",
        path,
        reference_path,
        f"no input reaches PyTorch's {reference_path}, and it could not be compared alone; {_ADVICE}",
        ms_source=layer.return_source or layer.definition_source,
        pt_source=reference.return_source or reference.definition_source,
    ).to_unchecked()
    try:
        actual = session.backend.runner.run_layer(path, arrays[0]) if arrays else None
    except TargetError:
        actual = None
    if actual is None or arrays is None:
        yield finding
        return
    expected = arrays[1]
    comparison = session.model_comparator.compare_tensors(
        actual, expected, expected.dtype.name, multiplier=tolerances.ISOLATED_LAYER_MULTIPLIER
    )
    if comparison.is_match:
        return
    description = describe_mismatch(actual, expected, comparison.tolerance, comparison.error)
    finding = replace(finding, evidence=f"alone, on an input of shape {arrays[0].shape}: {description}")
    # Custom layers with other names may divide the work between them and their callers differently.
    if layer.type_name == reference.type_name or not (layer.is_custom or reference.is_custom):
        cause = (
            f"no input reaches it, and alone it computes something other than PyTorch's {reference.type_name}"
        )
        finding = replace(finding, severity="fault", kind="layer", unchecked=False, cause=cause)
    yield finding
