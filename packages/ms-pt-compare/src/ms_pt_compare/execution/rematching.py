"""Correction of the pairing during a run: among equally shaped layers, a call belongs with the reference's
layer that had the same input."""

from collections import Counter, defaultdict

from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.execution.weight_loader import WeightLoader
from ms_pt_compare.numerics.sampling import Array, take_sample
from ms_pt_compare.pairing.call_groups import CallPair
from ms_pt_compare.pairing.plan import CallExpectation, Plan, build_expectation
from ms_pt_compare.schema.trace import Call, CallKey

_MAX_ALTERNATIVE_COUNT = 64  # so that a long loop takes linear time


class Rematcher:
    """Changes `expectations`, and the target's weights with them."""

    def __init__(
        self,
        plan: Plan,
        graph: ReferenceGraph,
        expectations: dict[CallKey, CallExpectation],
        loader: WeightLoader,
    ):
        self._plan, self._graph, self._expectations, self._loader = plan, graph, expectations, loader
        use_counts = Counter(name for call in plan.target.calls for name in call.weights.values())
        groups = defaultdict(list)
        for pair in plan.pairs:
            call = pair.target.call
            if (
                pair.is_one_to_one
                and pair.target.signature
                and not call.is_root
                and expectations[call.key].inputs
            ):
                weight_specs = frozenset(
                    (role, plan.target.weights[name].size, name in plan.weight_map.by_name)
                    for role, name in call.weights.items()
                )
                # A layer that is called more than once keeps its weights, so only its own calls can swap.
                is_reused = any(use_counts[name] > 1 for name in call.weights.values())
                groups[
                    pair.target.signature, weight_specs, is_reused and (call.path, pair.reference.name)
                ].append(call.key)
        self._remaining_keys = {key: group for group in groups.values() if len(group) > 1 for key in group}

    def pop_alternatives(self, call: Call) -> list[CallKey]:
        """The later calls that `call` could swap counterparts with. It leaves their group."""
        group = self._remaining_keys.pop(call.key, [call.key])
        group.remove(call.key)
        return group

    def rematch_call(self, call: Call, alternatives: list[CallKey], first_input: Array) -> list[CallPair]:
        """Returns the pairs that have changed."""
        sample = take_sample(first_input)
        keys = [call.key, *alternatives[:_MAX_ALTERNATIVE_COUNT]]
        nodes = [self._expectations[key].inputs[0].node for key in keys]
        matching_nodes = self._graph.find_matching_nodes(sample, first_input.shape, nodes)
        key = keys[nodes.index(matching_nodes[0])] if matching_nodes else call.key
        first, second = self._expectations[call.key].pair, self._expectations[key].pair
        if key == call.key or not sample.any() or not first or not second:
            return []
        self._loader.swap_weights(first.target.call, second.target.call)
        pairs = [CallPair(first.target, second.reference), CallPair(second.target, first.reference)]
        for pair in pairs:
            self._expectations[pair.target.call.key] = build_expectation(
                pair, pair.target.call, self._plan.target
            )
        return pairs
