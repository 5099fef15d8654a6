"""Constants that differ, and initial values that differ grossly."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ms_pt_compare.diagnosis.candidates import FindingCandidate
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics.comparison import describe_mismatch
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.schema.findings import Finding, FindingKind, create_fault
from ms_pt_compare.schema.fixes import WrapInParameter
from ms_pt_compare.schema.trace import RANDOM_VALUES, get_attribute_name, is_within

_GROSS_FACTOR = 10


def check_constants(
    session: Session, plan: Plan, candidates: list[FindingCandidate]
) -> list[FindingCandidate]:
    """Returns `candidates`, with a constant as the cause of the code faults that it explains."""
    differences, results = session.loader.constant_differences, list(candidates)
    names = [name for name in differences if name in plan.weight_map.by_name]
    random_names = session.backend.model.find_random_weights(
        [name for name in names if differences[name].is_copied]
    )
    for name in names:
        difference, source = differences[name], plan.get_source_weight(name)
        comparison, attribute = difference.comparison, get_attribute_name(name)
        description = describe_mismatch(
            difference.actual, difference.expected, comparison.tolerance, comparison.error
        )
        finding = _build_finding(
            session, plan, name, "constant", f"the constant {attribute} differs from PyTorch's {source.name}"
        )
        finding = replace(finding, error=comparison.error, evidence=f"in {name}: {description}")
        if difference.is_random or name in random_names:
            if not source.is_persistent or source.is_random is None:
                cause = f"{attribute} is random, so it was overwritten with PyTorch's values"
                results.append(FindingCandidate(replace(finding, cause=cause, evidence="").to_note()))
        elif difference.is_copied:
            results.insert(0, FindingCandidate(finding))
        else:  # the port may hold it in another form, so only a run can show a fault
            explained = [item for item in results if _uses_constant(plan, item, source.name, finding)]
            results = [item for item in results if item not in explained]
            locations = tuple(location for item in explained for location in item.locations)
            results.append(FindingCandidate(finding if explained else finding.to_note(), locations))
    return _check_plain_tensors(session, plan, results)


def _check_plain_tensors(
    session: Session, plan: Plan, candidates: list[FindingCandidate]
) -> list[FindingCandidate]:
    """A code fault that a tensor explains which the reference registers, and the target does not."""
    mapped_sources = plan.weight_map.sources
    for source in (weight for weight in plan.reference.weights.values() if weight.name not in mapped_sources):
        path = plan.target_paths.get(source.owner)
        attribute = get_attribute_name(source.name)
        location = None if path is None else session.backend.model.find_plain_tensor(path, attribute)
        if location is None or not (source.is_trainable or (source.is_random and source.is_persistent)):
            continue
        cause = f"{attribute} is a plain tensor here, so a checkpoint cannot fill it, as it does in PyTorch"
        fix = WrapInParameter(source.is_trainable)
        finding = create_fault(
            "weights", path, source.owner, cause, fix, ms_source=location, pt_source=source.source
        )
        explained = [item for item in candidates if _uses_constant(plan, item, source.name, finding)]
        locations = tuple(location for item in explained for location in item.locations)
        candidates = [
            FindingCandidate(finding, locations),
            *(item for item in candidates if item not in explained),
        ]
    return candidates


def _uses_constant(plan: Plan, candidate: FindingCandidate, source_name: str, constant: Finding) -> bool:
    finding = candidate.finding
    if not finding.is_fault or finding.kind not in ("code", "layer") or finding.ms_layer is None:
        return False
    users = {
        plan.reference.calls[node.call_index].path
        for node in plan.reference.nodes
        if source_name in node.weights
    }
    return finding.ms_layer == constant.ms_layer or any(
        is_within(path, finding.pt_layer or "") for path in users & {finding.pt_layer}
    )


def list_initial_value_notes(session: Session, plan: Plan) -> Iterator[Finding]:
    """They matter only for training from scratch, since a checkpoint replaces them."""
    names_by_cause = defaultdict(list)
    for name in plan.weight_map.by_name:
        weight, source = plan.target.weights[name], plan.get_source_weight(name)
        if (
            source.is_trainable
            and "bias" not in source.role
            and source.role not in ("weight_g", "weight_v")  # copied from a weight that was never drawn
            and _differ_grossly(weight.initial_value, source.initial_value)
        ):
            cause = (
                f"the initial value of {get_attribute_name(name)} is {weight.initial_value} "
                f"here and {source.initial_value} in PyTorch, "
                "which matters for training from scratch"
            )
            names_by_cause[cause].append(name)
    for cause, names in names_by_cause.items():
        yield from (_build_finding(session, plan, name, "initial-values", cause).to_note() for name in names)


def _differ_grossly(actual: str, expected: str) -> bool:
    if not actual or not expected or actual == expected:
        return False
    if RANDOM_VALUES in (actual, expected):
        return "0" in (actual, expected)
    smaller, larger = sorted(abs(float(value)) for value in (actual, expected))
    return larger >= smaller * _GROSS_FACTOR


def _build_finding(session: Session, plan: Plan, name: str, kind: FindingKind, cause: str) -> Finding:
    owner, source = plan.target.weights[name].owner, plan.get_source_weight(name)
    return create_fault(
        kind,
        owner,
        source.owner,
        cause,
        ms_source=session.backend.model.find_weight_source(name),
        pt_source=source.source or plan.reference.layers[source.owner].definition_source,
    )
