"""The target and the reference together. Every run goes through here, and so starts with loaded weights."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from ms_pt_compare.execution.layerwise import LayerwiseObserver
from ms_pt_compare.execution.observers import CallListener, EndToEndObserver, PassThroughObserver, RunContext
from ms_pt_compare.execution.progress import Progress, ProgressCallback
from ms_pt_compare.execution.reference_cache import ItemStream, ReferenceTensorCache, count_node_uses
from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.execution.run_config import RunConfig, RunResult
from ms_pt_compare.execution.weight_loader import WeightLoader
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import TensorComparator
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.backend import TargetBackend
from ms_pt_compare.protocols.observer import NO_OVERRIDES, ModelOverrides, Observer
from ms_pt_compare.protocols.reference import Reference, RequestType
from ms_pt_compare.schema.options import Request
from ms_pt_compare.schema.trace import Trace
from tierkit.models.inputs import ModelInputs
from tierkit.models.precision import DevicePrecision

_LARGE_INPUT_SIZE = 1 << 16  # above it, tracing one sample of the batch saves more than a retry can cost


class Session:
    def __init__(
        self, backend: TargetBackend, reference: Reference, request: Request, callback: ProgressCallback
    ):
        self.backend, self.reference, self.request, self.options = (
            backend,
            reference,
            request,
            request.options,
        )
        self.comparator = TensorComparator(self.options.rtol, self.options.atol)
        self.progress = Progress(callback)
        self.loader = WeightLoader(backend.model, reference, self.comparator, self.progress)

    @cached_property
    def device_precision(self) -> DevicePrecision:
        """It is first read after the target's trace, which may show operators in reduced precision."""
        return self.backend.runner.measure_precision()

    @cached_property
    def model_comparator(self) -> TensorComparator:
        """For results of several layers, to which the device's precision applies."""
        return replace(self.comparator, min_tolerance=self.device_precision.max_tolerance)

    def start_stage(self, stage: str, plan: Plan, total: int = 0) -> None:
        """Load the plan's weights, unless the target holds them already."""
        self.loader.load_weights(plan)
        self.progress.start_stage(stage, total)

    def fetch_graph(self, request_type: RequestType, scenario_index: int = 0) -> ReferenceGraph:
        self.progress.start_stage("waiting for PyTorch")
        return ReferenceGraph.fetch_graph(self.reference, request_type, scenario_index)

    def add_rounding_errors(self, graph: ReferenceGraph, limit: float) -> ReferenceGraph:
        """Measure the reference against float64. No allowance exceeds `limit`."""
        if not self.reference.has_response(RequestType.ROUNDING, graph.scenario_index):
            return graph
        self.progress.start_stage("measuring PyTorch's rounding")
        items = dict(self.reference.request_items(RequestType.ROUNDING, scenario_index=graph.scenario_index))
        allowances = (items["errors"] * tolerances.REFERENCE_ROUNDING_MULTIPLIER).clip(max=limit)
        return replace(graph, rounding_allowances=allowances)

    def trace_target(self, inputs: ModelInputs, *, allow_one_sample: bool = True) -> Trace:
        """The target's calls before any weights are copied, so their values are irrelevant."""
        self.progress.start_stage("tracing the port")
        attempts, arrays = [inputs], inputs.arrays
        if (
            allow_one_sample
            and sum(array.size for array in arrays) > _LARGE_INPUT_SIZE
            and len({array.shape[:1] for array in arrays}) == 1
        ):
            attempts.insert(0, inputs.replace_arrays([array[:1] for array in arrays]))
        for attempt in attempts:
            trace, failure = self.backend.runner.trace_model(
                attempt, PassThroughObserver(self.progress), NO_OVERRIDES
            )
            if not failure:
                return trace
        return self.backend.runner.predict_remaining_calls(trace)

    def start_run(
        self,
        stage: str,
        plan: Plan,
        graph: ReferenceGraph,
        request_type: RequestType = RequestType.VALUES,
        *,
        include_inputs: bool = True,
        extra_keys: Iterable[str] = (),
    ) -> tuple[RunContext, ItemStream]:
        self.start_stage(stage, plan, len(plan.target.calls))
        use_counts = count_node_uses(plan, include_inputs=include_inputs)
        stream = ItemStream(
            self.reference.request_items(
                request_type, [*map(str, use_counts), *extra_keys], graph.scenario_index
            )
        )
        cache = ReferenceTensorCache(stream, use_counts)
        return RunContext(
            plan, graph, cache, self.backend.tensors, self.comparator, self.progress, self.device_precision
        ), stream

    def run_layerwise(
        self,
        stage: str,
        plan: Plan,
        graph: ReferenceGraph,
        config: RunConfig,
        *,
        listener: CallListener | None = None,
        wrap_observer: Callable[[Observer, RunContext], Observer] = lambda observer, _: observer,
    ) -> tuple[Trace, RunResult]:
        context, _ = self.start_run(stage, plan, graph)
        observer = LayerwiseObserver(context, config, self.loader, listener)
        try:
            trace, _ = self.backend.runner.trace_model(
                graph.inputs, wrap_observer(observer, context), config.overrides
            )
        finally:
            observer.finish_run()
        return trace, observer.result

    def run_end_to_end(
        self, plan: Plan, graph: ReferenceGraph, overrides: ModelOverrides, layerwise_result: RunResult | None
    ) -> RunResult:
        """A layerwise run that substituted nothing already was an end-to-end run."""
        if layerwise_result and not layerwise_result.has_substitutions:
            return layerwise_result
        observer = EndToEndObserver(
            self.start_run("running the port end to end", plan, graph, include_inputs=False)[0]
        )
        self.backend.runner.trace_model(graph.inputs, observer, overrides)
        return observer.result
