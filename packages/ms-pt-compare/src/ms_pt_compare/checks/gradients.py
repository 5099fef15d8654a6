"""The findings of a layerwise backward pass: gradients between layers, of weights, and running statistics."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ms_pt_compare.execution.gradient_run import GradientDivergence, GradientResult, compute_norm
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import describe_mismatch, to_error_metrics
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.pairing.weight_mapping import WeightMapping
from ms_pt_compare.schema.findings import Finding, FindingKind, create_fault
from ms_pt_compare.schema.fixes import Fix, Instruction, RemoveStopGradient, SetArguments
from ms_pt_compare.schema.trace import Call, format_path, get_attribute_name
from tierkit.models.arrays import measure_difference


def check_gradients(state: ComparisonState, gradients: GradientResult) -> Iterator[Finding]:
    if gradients.backward.failure:
        return
    for divergence in gradients.divergences:
        yield _diagnose_divergence(state, gradients, divergence)
    yield from _check_weight_gradients(state, gradients)
    for name, actual in gradients.backward.statistics.items():
        mapping = state.plan.weight_map.by_name.get(name)
        if (
            mapping
            and (expected := gradients.reference_items.get(f"statistics/{mapping.sources[0]}")) is not None
        ):
            actual = actual.reshape(expected.shape)
            if measure_difference(actual, expected).relative_l2 > gradients.comparator.adjust_tolerance(
                tolerances.RUNNING_STATISTICS
            ):
                details = _describe_arrays(f"in {name}", actual, expected, tolerances.RUNNING_STATISTICS)
                yield _build_weight_finding(
                    state.plan,
                    name,
                    "statistics",
                    "its running statistics are updated differently from PyTorch's",
                    **details,
                )


def _diagnose_divergence(
    state: ComparisonState, gradients: GradientResult, divergence: GradientDivergence
) -> Finding:
    """The cause lies in the code between the layer and the layers that consume its output."""
    plan, trace = state.plan, gradients.backward.trace
    assert trace
    nodes, start_index = plan.reference.nodes, divergence.call.index if divergence.call else 0
    consumers = _find_consumer_calls(state, divergence, trace.calls[start_index + 1 :])
    reaches_output = any(spec.node in divergence.unverified_nodes for spec in plan.reference.root.outputs)
    end_index = consumers[-1].index + 1 if consumers and not reaches_output else len(trace.calls)
    custom_calls = {
        plan.expectations[call.key].reference.index: call
        for call in trace.calls
        if call.is_custom and call.key in plan.expectations
    }
    detach_owners = {
        index: custom_calls.get(node.call_index)
        for index, node in enumerate(nodes)
        if node.operation in ("detach", "data")
    }
    surplus_counts = Counter(use.call for use in gradients.backward.stop_gradients)
    surplus_counts.subtract(filter(None, detach_owners.values()))
    extra_stops = (
        use
        for use in gradients.backward.stop_gradients
        if start_index < use.preceding_call_count <= end_index and surplus_counts[use.call] > 0
    )
    missing_stops = (
        node
        for node in divergence.unverified_nodes
        if node in detach_owners and (not (call := detach_owners[node]) or surplus_counts[call] < 0)
    )
    owner = next(
        (call for call in consumers if call.is_custom),
        trace.calls[divergence.call.parent_index if divergence.call else 0],
    )
    label = format_path(divergence.call.path) if divergence.call else "the net's input"
    cause = f"its code passes {'no' if divergence.is_zero else 'another'} gradient back to {label}"
    fix: Fix | None = None
    stop, detach = next(extra_stops, None), next(missing_stops, None)
    if stop:
        owner, fix = stop.call, RemoveStopGradient(stop.source)
        cause = f"stop_gradient blocks the gradient to {label}, and PyTorch propagates it"
    elif detach:
        owner, fix = detach_owners[detach] or owner, Instruction("use ops.stop_gradient there")
        cause = f"PyTorch detaches a tensor here, and the port propagates the gradient to {label}"
    return create_fault(
        "gradient",
        owner.path,
        plan.reference_paths.get(owner.path),
        cause,
        fix,
        ms_source=stop.source if stop else trace.get_source(owner),
        pt_source=nodes[detach].source if detach else None,
        error=divergence.error,
        evidence=f"in the gradient at {label}: {divergence.description}",
        training_only=True,
    )


def _find_consumer_calls(
    state: ComparisonState, divergence: GradientDivergence, later_calls: list[Call]
) -> list[Call]:
    """The target's paired calls whose counterparts use the unverified nodes."""
    nodes, expectations = state.plan.reference.nodes, state.plan.expectations
    consumer_nodes = [
        consumer for node in divergence.unverified_nodes for consumer in state.graph.consumers[node]
    ]
    indices = {nodes[node].call_index for node in (*divergence.unverified_nodes[1:], *consumer_nodes)}
    return [
        call
        for call in later_calls
        if (item := expectations.get(call.key)) and item.pair and item.reference.index in indices
    ]


def _check_weight_gradients(state: ComparisonState, gradients: GradientResult) -> Iterator[Finding]:
    plan, prefix = state.plan, "weight-gradients/"
    expected_gradients = {
        key.removeprefix(prefix): value
        for key, value in gradients.reference_items.items()
        if key.startswith(prefix)
    }
    typical_norm = float(np.median(list(map(compute_norm, expected_gradients.values())) or [0]))
    nodes_by_weight = defaultdict(list)
    for index, node in enumerate(plan.reference.nodes):
        for name in node.weights:
            nodes_by_weight[name].append(index)
    compared_mappings: set[WeightMapping] = set()
    for name, mapping in plan.weight_map.by_name.items():
        weight, should_train = plan.target.weights[name], plan.get_source_weight(name).is_trainable
        if state.config.overrides.requires_grad.get(name, weight.is_trainable) != should_train:
            cause = (
                f"its weights are {'frozen here and trained' if should_train else 'trained here and frozen'} "
                "in PyTorch"
            )
            yield _build_weight_finding(
                plan, name, "frozen", cause, SetArguments({"requires_grad": should_train})
            )
        if (
            name not in gradients.backward.weight_gradients
            or not should_train
            or mapping in compared_mappings
        ):
            continue
        if any(
            gradients.taint.find_causes(node)
            for source in mapping.sources
            for node in nodes_by_weight[source]
        ):
            continue
        compared_mappings.add(mapping)
        arrays = [
            expected_gradients.get(source, np.zeros(plan.reference.weights[source].shape, np.float32))
            for source in mapping.sources
        ]
        actual, expected = (
            gradients.backward.weight_gradients[name].reshape(weight.shape),
            mapping.convert_arrays(arrays).reshape(weight.shape),
        )
        min_norm = tolerances.WEIGHT_GRADIENT_FLOOR * gradients.output_gradient_norms.get(
            weight.owner, typical_norm
        )
        if (
            measure_difference(actual, expected).relative_l2
            > gradients.comparator.adjust_tolerance(tolerances.GRADIENT)
            and not compute_norm(actual - expected) <= tolerances.GRADIENT * min_norm
        ):
            yield _diagnose_weight_gradient(plan, name, actual, expected)


def _diagnose_weight_gradient(plan: Plan, name: str, actual: Array, expected: Array) -> Finding:
    details = _describe_arrays(f"in the gradient of {name}", actual, expected, tolerances.GRADIENT)
    owner = plan.target.weights[name].owner
    row = next(
        (
            pair.reference.call.settings.get("padding_idx")
            for pair in plan.pairs
            if pair.target.call.path == owner
        ),
        None,
    )
    if row is not None and actual[row].any() and not expected[row].any():
        fix = Instruction(f"out = ops.where((ids == {row})[..., None], ops.stop_gradient(out), out)")
        finding = _build_weight_finding(
            plan, name, "gradient", f"row {row} (padding_idx) learns here and not in PyTorch", fix, **details
        )
        is_only_row = (
            measure_difference(np.delete(actual, row, 0), np.delete(expected, row, 0)).relative_l2
            <= tolerances.GRADIENT
        )
        return (
            replace(finding, evidence=f"{finding.evidence}; the other rows match") if is_only_row else finding
        )
    symptom = "another gradient than PyTorch's" if expected.any() else "a gradient that PyTorch's does not"
    cause = f"its {get_attribute_name(name)} gets {symptom if actual.any() else 'no gradient'}"
    return _build_weight_finding(plan, name, "gradient", cause, **details)


def _describe_arrays(location: str, actual: Array, expected: Array, tolerance: float) -> dict[str, Any]:
    error = to_error_metrics(measure_difference(actual, expected))
    return {
        "error": error,
        "evidence": f"{location}: {describe_mismatch(actual, expected, tolerance, error)}",
    }


def _build_weight_finding(
    plan: Plan, name: str, kind: FindingKind, cause: str, fix: Fix | None = None, **details: Any
) -> Finding:
    target, reference = (
        plan.target.layers[plan.target.weights[name].owner],
        plan.reference.layers[plan.get_source_weight(name).owner],
    )
    return create_fault(
        kind,
        target.path,
        plan.reference_paths.get(target.path, reference.path),
        cause,
        fix,
        ms_source=target.definition_source,
        pt_source=reference.definition_source,
        training_only=True,
        **details,
    )
