"""The weights that have no counterpart and should have one."""

import fnmatch
from typing import NamedTuple

from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.schema.trace import RUNNING_STATISTICS, Weight


class UnpairedWeights(NamedTuple):
    target: list[Weight]
    reference: list[Weight]


def find_unpaired_weights(plan: Plan) -> UnpairedWeights:
    paths_ignoring_statistics = {
        call.path
        for call in plan.target.calls
        if call.settings.get("statistics") == "batch" or call.kind == "instancenorm"
    }
    claimed_sources = plan.weight_map.claimed_sources
    sources = map(plan.reference.weights.__getitem__, claimed_sources)
    folded_paths = {source.owner for source in sources if source.is_derived}
    return UnpairedWeights(
        [
            weight
            for name, weight in plan.target.weights.items()
            if name not in plan.weight_map.by_name and not weight.is_constant
            if not (weight.role in RUNNING_STATISTICS and weight.owner in paths_ignoring_statistics)
        ],
        [
            weight
            for name, weight in plan.reference.weights.items()
            if name not in claimed_sources and not (weight.is_constant or weight.is_derived)
            if not (weight.owner in folded_paths and weight.role != "bias")
        ],
    )


def is_declared_unused(plan: Plan, name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, f"{pattern}*") for pattern in plan.constraints.unused_patterns)
