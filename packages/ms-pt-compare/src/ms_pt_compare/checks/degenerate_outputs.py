"""Inputs and outputs for which a match proves nothing."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.output_matching import is_cache_path
from ms_pt_compare.schema.findings import Finding, create_fault, create_note


def check_degenerate_outputs(state: ComparisonState, nonempty_outputs: set[str]) -> Iterator[Finding]:
    comparisons, outputs, specs = (
        state.result.comparisons,
        state.result.reference_outputs,
        state.plan.reference.root.outputs,
    )
    if first_nan := next(
        (location for location in comparisons if comparisons[location].reference_has_nan), None
    ):
        cause = (
            "PyTorch has NaN from here on, so a match proves nothing; "
            "pass inputs that suit the net with --inputs"
        )
        reference = state.plan.expectations[first_nan.call_key].reference
        yield create_fault(
            "no-evidence", first_nan.call_key.path, reference.path, cause, pt_source=reference.source
        ).to_unchecked()
        return
    if not specs:
        yield create_note("no-evidence", "the PyTorch net returns no tensor to compare", unchecked=True)
    defects = list(map(_describe_defect, outputs))
    # A few class indices may well be equal, and then the layers before them are the evidence.
    are_labels = all(output.dtype.kind != "f" and output.size for output in outputs)
    has_evidence = not all(defects) or (
        are_labels and any(item.is_informative for item in comparisons.values())
    )
    for spec, defect in zip(specs, defects, strict=False):
        is_empty = not math.prod(spec.shape)
        if defect and not (
            is_empty and (spec.tree_path in nonempty_outputs or is_cache_path(spec.tree_path))
        ):
            cause = f"PyTorch's output{spec.tree_path} is {defect}, so a match there proves nothing"
            yield create_note("no-evidence", cause, unchecked=is_empty or not has_evidence)


def _describe_defect(output: Array) -> str | None:
    if not output.size:
        return "empty"
    if np.isnan(output).any():
        return "NaN"
    if np.isinf(output).all():
        return "infinite"
    if not output.any():
        return "all zeros"
    return "constant" if output.size > 1 and (output == output.flat[0]).all() else None


def list_input_notes(state: ComparisonState) -> Iterator[Finding]:
    yield from (create_note("inputs", note) for note in state.graph.metadata["notes"])
    if first := next((key for key, item in state.result.comparisons.items() if item.ignores_padding), None):
        cause = "it differs from PyTorch only at masked positions (padding), whose values are normally unused"
        yield replace(create_note("inputs", cause), ms_layer=first.call_key.path)
    if state.reached_search_limit:
        cause = (
            "the search for a pairing reached its limit, so a fault may be misplaced; "
            "a pairing file avoids that"
        )
        yield create_note("search-limit", cause)
    if state.graph.has_unit_weights:
        yield create_note(
            "inputs", "weights of all ones hide many faults, such as swapped layers; -init random shows them"
        )
