"""Integers that differ only because a float was truncated exactly at an integer, as T5's buckets are."""

import numpy as np

from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.protocols.reference import RequestType

_TRUNCATIONS = ("to", "long", "int", "floor", "trunc")


def is_truncation_tie(session: Session, state: ComparisonState, fault: Divergence) -> bool:
    """Whether the result of a logarithm is an integer in at least as many elements as differ, each by 1."""
    error, evidence, nodes = fault.comparison.error, fault.evidence, state.graph.trace.nodes
    if not (error and evidence and error.max_abs == 1 and not fault.comparison.tolerance):
        return False
    logarithms = [node for node in evidence.unverified_nodes if nodes[node].operation in ("log", "log2")]
    operands = [
        str(nodes[node].parents[0])
        for node in evidence.unverified_nodes
        if logarithms
        and node > min(logarithms)
        and nodes[node].operation in _TRUNCATIONS
        and nodes[node].parents
    ]
    if not operands:
        return False
    result_key = str(evidence.expected.node)
    arrays = dict(
        session.reference.request_items(
            RequestType.VALUES, [result_key, *operands], state.graph.scenario_index
        )
    )
    differing_count = round(float(error.relative_l2 * np.linalg.norm(arrays[result_key])) ** 2)
    floats = [
        arrays[key][np.isfinite(arrays[key]) & (arrays[key] > 0)]
        for key in operands
        if arrays[key].dtype.kind == "f"
    ]
    tie_counts = (
        np.isclose(array, array.round(), rtol=tolerances.TRUNCATION_TIE, atol=0).sum() for array in floats
    )
    return any(differing_count <= count for count in tie_counts)
