"""The configuration and the result of one run of the target."""

from dataclasses import dataclass, field

from ms_pt_compare.execution.divergence import Divergence
from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.numerics.comparison import TensorComparison
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.call_groups import CallPair
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import NO_OVERRIDES, ModelOverrides
from ms_pt_compare.schema.trace import ROOT_KEY, CallKey, TensorLocation


@dataclass(frozen=True)
class RunConfig:
    persistent_locations: frozenset[TensorLocation] = frozenset()
    """Where a divergence is known to persist, so that the reference's tensor is substituted at once."""
    allow_pending: bool = True
    allow_rematching: bool = False
    """Whether equally shaped layers may swap counterparts when their inputs say so."""
    overrides: ModelOverrides = NO_OVERRIDES


@dataclass
class RunResult:
    comparisons: dict[TensorLocation, TensorComparison] = field(default_factory=dict)
    divergences: list[Divergence] = field(default_factory=list)
    causes_by_location: dict[TensorLocation, list[Divergence]] = field(default_factory=dict)
    rematched_pairs: list[CallPair] = field(default_factory=list)
    zero_padded_max_pools: list[CallKey] = field(default_factory=list)
    """Max pools whose input has negative values and was padded with zeros."""
    has_substitutions: bool = False
    reference_outputs: list[Array] = field(default_factory=list)
    output_descriptions: dict[TensorLocation, str] = field(default_factory=dict)
    """For the model's outputs that differ in an end-to-end run."""

    @property
    def faults(self) -> list[Divergence]:
        faults = [divergence for divergence in self.divergences if divergence.is_fault]
        stubbed = next((fault for fault in faults if fault.failure and fault.call.is_custom), None)
        for index, fault in enumerate(faults):
            if (
                stubbed
                and stubbed.failure
                and fault.failure
                and fault is not stubbed
                and not fault.failure.missing_kernel
            ):
                # Code that raises on the stub for a cell that raised is no longer running as it would.
                is_caller = fault.call.index == stubbed.call.parent_index
                if index > faults.index(stubbed) and (is_caller or stubbed.failure.missing_kernel):
                    return faults[:index]
        return faults

    @property
    def output_comparisons(self) -> dict[TensorLocation, TensorComparison]:
        return {
            location: item for location, item in self.comparisons.items() if location.call_key == ROOT_KEY
        }


@dataclass(frozen=True)
class ComparisonState:
    """The final plan, and the configuration and result of the run that validated it."""

    graph: ReferenceGraph
    plan: Plan
    config: RunConfig
    result: RunResult
    random_locations: frozenset[TensorLocation] = frozenset()
    """Divergences whose values change between identical runs."""
    reached_search_limit: bool = False
    """Whether runs or other pairings were left untried, so that a fault may be reported at the wrong
    layer."""
