"""A layerwise run that finds the statement at which a wrong tensor originates.

Each tensor that a statement assigns is looked up by value among the reference's. One without a counterpart
inherits the origin of its operands, or else originates there. One with a counterpart has no origin, so a
detour that returns to the reference's values is not reported.
"""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field

from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics.sampling import Array, take_sample
from ms_pt_compare.protocols.observer import CallOutputs, ExecuteCall, Observer, Tensor
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.trace import Call, CallKey, Shape, TensorLocation
from tierkit.models.source_locations import SourceLocation


@dataclass(frozen=True, eq=False)
class Origin:
    source: SourceLocation
    sample: Array
    shape: Shape
    is_float: bool
    operand_nodes: frozenset[int]
    """The reference's nodes that equal the statement's operands."""


@dataclass
class StatementResults:
    origins: dict[TensorLocation, Origin] = field(default_factory=dict)
    producers: dict[TensorLocation, SourceLocation] = field(default_factory=dict)
    """The statement that created a tensor, even one that has a counterpart in another shape or role."""
    matched_nodes: set[int] = field(default_factory=set)


def find_origins(
    session: Session,
    state: ComparisonState,
    traced_keys: Collection[CallKey],
    locations: Collection[TensorLocation],
) -> StatementResults:
    """Trace the statements of the calls in `traced_keys`, and return the origin of the tensor at each
    location."""
    tracker = _OriginTracker(session, state, traced_keys, locations)
    session.run_layerwise(
        "finding the lines",
        state.plan,
        state.graph,
        state.config,
        wrap_observer=lambda observer, _: tracker.wrap_observer(observer),
    )
    return tracker.results


class _OriginTracker:
    def __init__(
        self,
        session: Session,
        state: ComparisonState,
        traced_keys: Collection[CallKey],
        locations: Collection[TensorLocation],
    ):
        self.results = StatementResults()
        self._backend, self._graph, self._traced_keys, self._locations = (
            session.backend,
            state.graph,
            traced_keys,
            locations,
        )
        self._origins: IdentityMap[Origin] = IdentityMap()
        self._producers: IdentityMap[SourceLocation] = IdentityMap()
        self._nodes: IdentityMap[list[int]] = IdentityMap()
        self._statements: list[tuple[SourceLocation, list[Tensor]]] = []

    def wrap_observer(self, observer: Observer) -> Observer:
        self._observer = observer
        return self

    def observe_call(self, call: Call, inputs: list[Tensor], execute: ExecuteCall) -> CallOutputs:
        def execute_traced(tensors: list[Tensor]) -> CallOutputs:
            with ExitStack() as stack:
                if call.key in self._traced_keys:
                    stack.enter_context(self._backend.runner.trace_statements(self))
                outputs = execute(tensors)
            for index, tensor in enumerate(outputs.tensors):
                self._record_origin(TensorLocation(call.key, "output", index), tensor)
            return outputs

        for index, tensor in enumerate(inputs if self._statements else ()):
            self._classify_tensor(tensor)
            self._record_origin(TensorLocation(call.key, "input", index), tensor)
        outputs = self._observer.observe_call(call, inputs, execute_traced)
        if self._statements:  # the rest of the calling statement may use them
            self._statements[-1][1].extend(outputs.tensors)
            for tensor in outputs.tensors:
                self._classify_tensor(tensor)
        return outputs

    def start_statement(self, source: SourceLocation, operands: list[Tensor]) -> None:
        self._statements.append((source, operands))

    def finish_statement(self, results: list[Tensor], *, is_returned: bool) -> None:
        for tensor in results:
            self._classify_tensor(tensor)
        self._statements.pop()
        if self._statements and is_returned:  # an operand of the calling statement
            self._statements[-1][1].extend(results)

    def _record_origin(self, location: TensorLocation, tensor: Tensor) -> None:
        if location not in self._locations:
            return
        if origin := self._origins.get(tensor):
            self.results.origins.setdefault(location, origin)
        if producer := self._producers.get(tensor):
            self.results.producers.setdefault(location, producer)

    def _look_up_tensor(self, tensor: Tensor) -> list[int]:
        array = self._backend.tensors.read_tensor(tensor)
        nodes = self._nodes[tensor] = self._graph.find_matching_nodes(take_sample(array), array.shape)
        self.results.matched_nodes.update(nodes)
        return nodes

    def _classify_tensor(self, tensor: Tensor) -> None:
        source, operands = self._statements[-1]
        self._producers[tensor] = self._producers.get(tensor) or source
        if self._nodes.get(tensor) is not None or self._look_up_tensor(tensor):
            return
        # An operand may have been substituted in place since it was classified.
        operand_nodes = [(item, self._look_up_tensor(item)) for item in operands if item is not tensor]
        inherited = [
            origin for item, nodes in operand_nodes if not nodes and (origin := self._origins.get(item))
        ]
        array = self._backend.tensors.read_tensor(tensor)
        matched_nodes = frozenset(node for _, nodes in operand_nodes for node in nodes)
        own = Origin(source, take_sample(array), array.shape, array.dtype.kind == "f", matched_nodes)
        # A port often holds masks and indices in another form, so a wrong float is the better evidence.
        self._origins[tensor] = max(inherited, key=lambda origin: origin.is_float, default=own)
