"""A result's tables: the paired calls, the two layer trees, and the coverage."""

from collections import defaultdict
from typing import Any

from ms_pt_compare.checks.coverage import CoverageResults
from ms_pt_compare.execution.run_config import ComparisonState, RunResult
from ms_pt_compare.pairing.unpaired_weights import find_unpaired_weights
from ms_pt_compare.schema.findings import ErrorMetrics, Finding
from ms_pt_compare.schema.result import Coverage, LayerRow, LayerStatus, TreeLayer
from ms_pt_compare.schema.trace import IDENTITY, Call, TensorLocation, Trace, is_within

_STATUSES_BY_SEVERITY: tuple[LayerStatus, ...] = ("ok", "equivalent", "downstream", "unchecked", "fault")


def build_tables(
    state: ComparisonState, end_to_end_result: RunResult, faults: list[Finding], coverage: CoverageResults
) -> dict[str, Any]:
    """Keyword arguments for `Result`."""
    plan, weight_map = state.plan, state.plan.weight_map
    rows = _build_rows(state, end_to_end_result, {fault.ms_layer for fault in faults})
    statuses = {
        row.ms_layer: row.status
        for row in sorted(rows, key=lambda row: _STATUSES_BY_SEVERITY.index(row.status))
    }
    reference_paths = {row.ms_layer: row.pt_layer for row in reversed(rows)} | plan.reference_paths
    target_paths = plan.target_paths | {
        call.path: pair.target.call.path
        for pair in plan.pairs
        for call in pair.reference.calls
        if not call.is_function
    }
    reference_statuses = {path: statuses.get(target_path, "ok") for path, target_path in target_paths.items()}
    unpaired, mapped_count, source_count = (
        find_unpaired_weights(plan),
        len(weight_map.by_name),
        len(weight_map.sources),
    )
    # A layer that the user's input does not reach counts as paired if it was compared in another way.
    checked_owners = {
        plan.target.weights[name].owner: owner
        for name in weight_map.by_name
        for owner in [plan.get_source_weight(name).owner]
        if not any(is_within(owner, path) for path in coverage.unchecked_paths)
    }
    return {
        "layers": rows,
        "ms_tree": _build_tree(plan.target, reference_paths, statuses, {fault.ms_layer for fault in faults}),
        "pt_tree": _build_tree(
            plan.reference, target_paths, reference_statuses, {fault.pt_layer for fault in faults}
        ),
        "weights": {name: list(mapping.sources) for name, mapping in weight_map.by_name.items()},
        "coverage": Coverage(
            *_count_leaf_layers(plan.target, {*reference_paths, *checked_owners}),
            *_count_leaf_layers(plan.reference, {*target_paths, *checked_owners.values()}),
            ms_weights=mapped_count + len(unpaired.target),
            ms_weights_paired=mapped_count,
            pt_weights=source_count + len(unpaired.reference),
            pt_weights_paired=source_count,
            unexecuted_lines=coverage.unexecuted_lines,
        ),
    }


def _build_rows(
    state: ComparisonState, end_to_end_result: RunResult, faulty_paths: set[str | None]
) -> list[LayerRow]:
    rows = []
    for call in _sort_by_return(state.plan.target):
        if expectation := state.plan.expectations.get(call.key):
            errors = _find_largest_error(state.result, call), _find_largest_error(end_to_end_result, call)
            if expectation.pair or any(errors) or call.path in faulty_paths or call.is_root:
                status = "fault" if call.path in faulty_paths else _get_status(state, call)
                shape = call.outputs[0].shape if call.outputs else ()
                rows.append(
                    LayerRow(
                        call.path,
                        expectation.reference.path,
                        call.invocation,
                        call.type_name,
                        shape,
                        status,
                        *errors,
                    )
                )
    return rows


def _sort_by_return(trace: Trace) -> list[Call]:
    returned: list[Call] = []
    stack: list[Call] = []
    for call in trace.calls:
        while len(stack) > 1 and stack[-1].index != call.parent_index:
            returned.append(stack.pop())
        stack.append(call)
    return returned + stack[::-1]


def _find_largest_error(result: RunResult, call: Call) -> ErrorMetrics | None:
    comparisons = (
        result.comparisons.get(TensorLocation(call.key, "output", index))
        for index in range(len(call.outputs))
    )
    return max(
        (item.error for item in comparisons if item and item.error),
        key=lambda error: error.relative,
        default=None,
    )


def _get_status(state: ComparisonState, call: Call) -> LayerStatus:
    expectation, location = state.plan.expectations[call.key], TensorLocation(call.key, "output")
    if location not in state.result.comparisons:
        return "ok" if call.outputs and (expectation.is_advisory or not expectation.outputs) else "unchecked"
    if not (causes := state.result.causes_by_location.get(location)):
        return "ok"
    return "downstream" if any(cause.is_fault for cause in causes) else "equivalent"


def _build_tree(
    trace: Trace,
    counterparts: dict[str, str],
    statuses: dict[str, LayerStatus],
    faulty_paths: set[str | None],
) -> list[TreeLayer]:
    children = defaultdict(list)
    for path, layer in trace.layers.items():
        children[layer.parent_path].append(path)
    tree, pending = [], [("", 0)]
    while pending:
        path, depth = pending.pop()
        status = (
            "fault"
            if path in faulty_paths
            else statuses.get(path, "ok" if path in counterparts else "unpaired")
        )
        tree.append(TreeLayer(path, trace.layers[path].type_name, depth, counterparts.get(path), status))
        pending += [(child, depth + 1) for child in reversed(children[path])]
    return tree


def _count_leaf_layers(trace: Trace, paired_paths: set[str]) -> tuple[int, int]:
    """The layers without children that are called or have weights, and those of them that are paired."""
    paths = {
        call.path
        for call in trace.calls
        if not (call.has_children or call.is_function or call.kind == IDENTITY)
    }
    parent_paths = {layer.parent_path for layer in trace.layers.values()} | {
        call.path for call in trace.calls
    }
    paths |= {weight.owner for weight in trace.weights.values()} - parent_paths
    return len(paths), len(paths & paired_paths)
