"""Checks of the weights that need no run: unpaired ones, and those that only training would show."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ms_pt_compare.diagnosis.candidates import build_layer_finding
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.pairing.unpaired_weights import find_unpaired_weights, is_declared_unused
from ms_pt_compare.schema.findings import Finding, create_fault
from ms_pt_compare.schema.fixes import SetArguments
from ms_pt_compare.schema.trace import Layer, Trace, Weight, get_attribute_name

_UNUSED_ADVICE = (
    ", and this input does not use it; name its counterpart in a pairing file, or list it there as unused"
)


def check_unpaired_weights(plan: Plan) -> Iterator[Finding]:
    """An unpaired weight that is used is a fault. One that is not used only rules out a match."""
    unpaired = find_unpaired_weights(plan)
    sides = (
        (
            plan.target,
            unpaired.target,
            {name for call in plan.target.calls for name in call.weights.values()},
            _report_extra,
        ),
        (
            plan.reference,
            unpaired.reference,
            {name for node in plan.reference.nodes for name in node.weights},
            _report_missing,
        ),
    )
    for trace, weights, used_names, report_weights in sides:
        weights = [
            weight
            for weight in weights
            if weight.name in used_names or not is_declared_unused(plan, weight.name)
        ]
        for path, block_weights in _group_by_block(plan, trace, weights).items():
            layer = trace.layers[path]
            names = ", ".join(weight.name.removeprefix(f"{path}.") for weight in block_weights)
            is_layer = not layer.is_custom or block_weights[0].owner != path
            finding = report_weights(plan, layer, names, is_layer)
            is_used = any(weight.name in used_names for weight in block_weights)
            yield (
                finding if is_used else replace(finding.to_unchecked(), cause=finding.cause + _UNUSED_ADVICE)
            )


def _group_by_block(plan: Plan, trace: Trace, weights: list[Weight]) -> dict[str, list[Weight]]:
    groups = defaultdict(list)
    for weight in weights:
        groups[plan.find_unpaired_block(trace, weight.owner)].append(weight)
    return groups


def _report_extra(plan: Plan, layer: Layer, names: str, is_layer: bool) -> Finding:
    reference_path, source = plan.reference_paths.get(layer.path), layer.definition_source
    if is_layer and reference_path is None:
        return create_fault(
            "extra-layer", layer.path, None, f"PyTorch has no such {layer.type_name} here", ms_source=source
        )
    return create_fault(
        "weights", layer.path, reference_path, f"PyTorch has nothing for its {names}", ms_source=source
    )


def _report_missing(plan: Plan, layer: Layer, names: str, is_layer: bool) -> Finding:
    target_path, source = plan.target_paths.get(layer.path), layer.definition_source
    if is_layer and target_path is None:
        return create_fault(
            "missing-layer",
            None,
            layer.path,
            f"PyTorch's {layer.type_name} is missing from the port",
            pt_source=source,
        )
    return create_fault(
        "weights", target_path, layer.path, f"the port has nothing for PyTorch's {names}", pt_source=source
    )


def list_gradient_notes(plan: Plan) -> Iterator[Finding]:
    """What changes only the gradients, for a comparison without --train."""
    frozen_names = defaultdict(list)
    for name in plan.weight_map.by_name:
        if not plan.target.weights[name].is_trainable and plan.get_source_weight(name).is_trainable:
            frozen_names[plan.target.weights[name].owner].append(get_attribute_name(name))
    for path, names in frozen_names.items():
        yield create_fault(
            "frozen",
            path,
            plan.reference_paths.get(path),
            f"{' and '.join(names)} {'are' if len(names) > 1 else 'is'} frozen here and trained in PyTorch",
            SetArguments({"requires_grad": True}),
            ms_source=plan.target.layers[path].definition_source,
            training_only=True,
        ).to_note()
    for pair in plan.pairs:
        target, reference = pair.target.call, pair.reference.call
        if (
            target.type_name == "Embedding"
            and not plan.target.layers[target.path].is_mint
            and reference.settings.get("padding_idx") is not None
        ):
            cause = (
                "the padding_idx row learns here and not in PyTorch, "
                "unless its gradient is masked; --train checks that"
            )
            yield build_layer_finding(
                plan, target, reference, "padding-row", cause, training_only=True
            ).to_note()
