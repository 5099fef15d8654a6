"""The loop that repeats the layerwise run until its result is stable."""

from collections.abc import Callable
from dataclasses import replace

from ms_pt_compare.execution.divergence import Divergence, DivergenceState
from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.execution.run_config import ComparisonState, RunConfig, RunResult
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array, measure_distance
from ms_pt_compare.pairing.constraints import PairingConstraints
from ms_pt_compare.pairing.plan import Plan, build_plan
from ms_pt_compare.schema.trace import TensorLocation, Trace

RunPlan = Callable[[Plan, RunConfig], tuple[Trace, RunResult]]
_MAX_RUN_COUNT = 12  # each run resolves at least one of the divergences that hide each other


def run_until_stable(
    session: Session,
    trace: Trace,
    graph: ReferenceGraph,
    constraints: PairingConstraints,
    config: RunConfig,
    run_training: RunPlan | None = None,
) -> ComparisonState:
    """Rerun until the pairing is unchanged and the reference's tensor is substituted at every persistent
    divergence. `run_training` replaces the run in eval mode."""
    run_plan = run_training or (
        lambda plan, config: session.run_layerwise("comparing layers", plan, graph, config)
    )
    plan = build_plan(trace, graph.trace, constraints)
    previous_result: RunResult | None = None
    doubtful_locations: set[TensorLocation] = set()
    for remaining_count in reversed(range(_MAX_RUN_COUNT)):
        if not remaining_count:
            config = replace(config, allow_pending=False, allow_rematching=False)
        trace, result = run_plan(plan, config)
        if any(call.is_custom and not call.outputs for call in trace.calls):
            trace = session.backend.runner.predict_remaining_calls(trace)
        previous_plan, plan = (
            plan,
            build_plan(trace, graph.trace, plan.constraints.add_pairs(result.rematched_pairs)),
        )
        if remaining_count and not plan.is_equivalent(previous_plan):
            continue
        persistent = [
            item
            for item in result.divergences
            if item.was_pending and item.state is DivergenceState.PERSISTENT
        ]
        if persistent:
            first_locations = _list_repetitions(trace, persistent[0])
            # The first, while pending, may have made these persist.
            other_locations = {item.location for item in persistent} - first_locations
            doubtful_locations |= other_locations
            config = replace(
                config, persistent_locations=config.persistent_locations | first_locations | other_locations
            )
            previous_result = result
            continue
        if not doubtful_locations or remaining_count <= 1:
            break
        _, retry = run_plan(
            plan, replace(config, persistent_locations=config.persistent_locations - doubtful_locations)
        )
        transient_locations = doubtful_locations & {
            item.location for item in retry.divergences if not item.is_fault
        }
        doubtful_locations = set()
        if not transient_locations and not run_training:  # whose caller keeps the last run's gradients
            break
        config = replace(config, persistent_locations=config.persistent_locations - transient_locations)
    state = ComparisonState(
        graph, plan, replace(config, allow_rematching=False), result, reached_search_limit=not remaining_count
    )
    if run_training:
        return state
    return replace(state, random_locations=_find_random_locations(state, previous_result, run_plan))


def _list_repetitions(trace: Trace, divergence: Divergence) -> set[TensorLocation]:
    """Its location in every call of that layer from that line, so that a loop needs no run for each round."""
    first = divergence.call
    calls = (call for call in trace.calls if (call.path, call.source) == (first.path, first.source))
    return {divergence.location, *(divergence.location._replace(call_key=call.key) for call in calls)}


def _find_random_locations(
    state: ComparisonState, previous_result: RunResult | None, run_plan: RunPlan
) -> frozenset[TensorLocation]:
    """The large faults in the user's code whose values change when the run is repeated."""
    samples = {
        fault.location: fault.evidence.sample
        for fault in state.result.faults
        if fault.evidence and fault.comparison.is_large_error and not fault.is_in_builtin_layer
    }
    # The previous run substituted elsewhere, so it can show that a value is stable but not that it is random.
    if _compare_samples(samples, previous_result or RunResult()) == dict.fromkeys(samples, True):
        return frozenset()
    is_stable = _compare_samples(samples, run_plan(state.plan, state.config)[1])
    return frozenset(location for location in is_stable if not is_stable[location])


def _compare_samples(samples: dict[TensorLocation, Array], result: RunResult) -> dict[TensorLocation, bool]:
    """For each location that also diverges in `result`, whether its sample is the same."""
    return {
        item.location: bool(
            measure_distance(samples[item.location], item.evidence.sample) <= tolerances.SAMPLE_RANDOMNESS
        )
        for item in result.divergences
        if item.evidence and item.location in samples
    }
