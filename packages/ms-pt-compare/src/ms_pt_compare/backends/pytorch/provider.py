"""`ReferenceProvider` for PyTorch."""

import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ms_pt_compare.backends.common.introspection import DefinitionSources, record_definition_sources
from ms_pt_compare.backends.common.loading import build_model
from ms_pt_compare.backends.pytorch import training, training_steps
from ms_pt_compare.backends.pytorch.checkpoints import load_checkpoint
from ms_pt_compare.backends.pytorch.constants import (
    BuildNet,
    compute_exact_constants,
    mark_changed_constants,
    mark_random_constants,
)
from ms_pt_compare.backends.pytorch.initialization import skip_random_initialization
from ms_pt_compare.backends.pytorch.input_search import SampledRun, sample_model, search_inputs
from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.precision import disable_reduced_precision
from ms_pt_compare.backends.pytorch.rounding import measure_rounding_errors
from ms_pt_compare.backends.pytorch.scenario_provider import ScenarioProvider
from ms_pt_compare.backends.pytorch.scenarios import enter_scenario
from ms_pt_compare.backends.pytorch.tensors import list_tensors, sample_tensor, to_array
from ms_pt_compare.backends.pytorch.tracer import TorchTracer
from ms_pt_compare.layers.registry import generate_probes
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.protocols.reference import EmitItem, KeyFilter, RequestType
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.options import BuiltModel, Request
from ms_pt_compare.schema.scenario import Scenario
from tierkit.errors import InputError, NotCheckedError
from tierkit.models.inputs import ModelInputs, read_array_names
from tierkit.models.loading import parse_net
from tierkit.models.pytree import map_leaves
from tierkit.state import StateSnapshot
from tierkit.system.serialization import serialize_dataclass


@contextmanager
def open_provider(
    request: Request, built: BuiltModel, inputs: ModelInputs, report_progress: Callable[[], None]
) -> Iterator["TorchProvider"]:
    """Build the model that the request names, or else use `built`, whose state the caller restores."""
    options, sources, random_parameters = request.options, DefinitionSources(), IdentityMap[bool]()

    def build_named_model(seed: int) -> BuiltModel:
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        with ExitStack() as stack:
            stack.enter_context(record_definition_sources(nn.Module, sources))
            if options.init != "keep":
                stack.enter_context(skip_random_initialization(random_parameters))
            return build_model(parse_net(str(request.pt_net), options.pt_args), request.output_path)

    build_net = (lambda seed: build_named_model(seed).net) if request.pt_net else None
    if request.pt_net:
        built = build_named_model(options.seed)
    if not isinstance(built.net, nn.Module):
        raise InputError(
            f"the PyTorch net is a {type(built.net).__name__}, not a torch.nn.Module; are the two swapped?"
        )
    is_bfloat16 = request.pt_net and any(item.dtype == torch.bfloat16 for item in built.net.parameters())
    if is_bfloat16:  # MindSpore has few CPU kernels for it, and its rounding would hide faults
        built.net.float()
    if options.pt_device:
        _move_to_device(built.net, options.pt_device)
    with disable_reduced_precision():  # only now, since the model's file may have enabled TF32
        model = TorchModel(built, options.pt_device or "cpu", options.outputs)
        inputs = _bind_by_name(inputs, read_array_names(request.input_files), model.net)
        inputs, notes = _cast_inputs(inputs, model.net)
        notes += ["the bfloat16 weights were checked in float32"] if is_bfloat16 else []
        model.inspect_layers(inputs, sources, random_parameters, is_new=bool(request.pt_net))
        if build_net:
            mark_random_constants(model, build_net, options.seed)
        if options.pt_weights:
            with mark_changed_constants(model):
                load_checkpoint(model.net, Path(options.pt_weights), options.pt_weights_key)
        init_mode = "keep" if options.pt_weights else options.init
        run_model = functools.partial(
            sample_model, model, report_progress=report_progress, init_mode=init_mode, seed=options.seed
        )
        try:
            run = search_inputs(model, run_model, inputs, options.seed, are_generated=not request.input_files)
        except InputError as error:
            with model.enter_execution_context(inputs):  # this raises if the fault is the model's
                inputs.call_model(model.net, model.create_inputs(inputs))
            raise NotCheckedError(f"the PyTorch net runs, but cannot be traced: {error}") from None
        model.update_derived_weights()
        yield TorchProvider(
            model, replace(run, notes=(*notes, *run.notes)), request, report_progress, build_net
        )


def _move_to_device(net: nn.Module, device: str) -> None:
    try:
        torch.zeros(1, device=device)  # a model without weights has nothing to move
        net.to(device)
    except (RuntimeError, AssertionError) as error:
        first_line = str(error).partition("\n")[0]  # CUDA adds lines of general advice
        raise NotCheckedError(f"PyTorch cannot use {device}: {first_line}") from None


def _bind_by_name(inputs: ModelInputs, names: list[str], net: nn.Module) -> ModelInputs:
    """Arrays that are all named like parameters. They stay positional if they can, since a port may
    rename them."""
    parameters = list(inspect.signature(net.forward).parameters)
    if not names or not set(names) <= set(parameters):
        return inputs
    arrays = dict(zip(names, inputs.arrays, strict=True))
    positional_names = list(itertools.takewhile(arrays.__contains__, parameters))
    bound = ModelInputs.from_arguments([arrays.pop(name) for name in positional_names], arrays)
    return bound.add_arguments(inputs.template[0][len(names) :], inputs.template[1])


def _cast_inputs(inputs: ModelInputs, net: nn.Module) -> tuple[ModelInputs, list[str]]:
    """Floating-point inputs in the weights' dtype, and a note if that changed any."""
    weight = next(net.parameters(), None)
    if weight is None or not weight.is_floating_point():
        return inputs, []
    dtype = to_array(weight.new_zeros(())).dtype
    other_dtypes = sorted(
        {array.dtype.name for array in inputs.arrays if array.dtype.kind == "f" and array.dtype != dtype}
    )
    arrays = [
        array.astype(dtype, copy=False) if array.dtype.kind == "f" else array for array in inputs.arrays
    ]
    return inputs.replace_arrays(arrays), [
        f"the {name} input was cast to the weights' type, {dtype}" for name in other_dtypes
    ]


class TorchProvider:
    def __init__(
        self,
        model: TorchModel,
        run: SampledRun,
        request: Request,
        report_progress: Callable[[], None],
        build_net: BuildNet | None,
    ):
        self._model, self._request, self._report_progress = model, request, report_progress
        self._run, self._inputs, self._build_net = run, run.inputs, build_net
        self._scenarios = ScenarioProvider(model, run, request.options, report_progress)

    def handle_request(
        self, request_type: RequestType, is_requested: KeyFilter, emit: EmitItem, scenario_index: int = 0
    ) -> None:
        def is_requested_with_progress(key: str) -> bool:
            self._report_progress()
            return is_requested(key)

        scenarios = self._scenarios
        handlers: dict[RequestType, Callable[[KeyFilter, EmitItem], None]] = {
            RequestType.TRACE: lambda _, emit: self._emit_trace(scenarios.get_run(scenario_index), emit),
            RequestType.TRAINING_TRACE: self._emit_training_trace,
            RequestType.WEIGHTS: self._emit_weights,
            RequestType.VALUES: functools.partial(self._emit_values, scenarios.get_scenario(scenario_index)),
            RequestType.TRAINING_VALUES: functools.partial(
                training.emit_gradients, self._model, self._inputs
            ),
            RequestType.PROBES: self._emit_probes,
            RequestType.FLOAT16: lambda _, emit: self._emit_low_precision_run(torch.float16, emit),
            RequestType.BFLOAT16: lambda _, emit: self._emit_low_precision_run(torch.bfloat16, emit),
            RequestType.STEPS: lambda _, emit: training_steps.emit_steps(
                self._model, self._inputs, self._request.options.steps, emit
            ),
            RequestType.SCENARIOS: lambda _, emit: scenarios.emit_scenarios(emit),
            RequestType.DECODE_STEP: lambda _, emit: scenarios.emit_decode_step(emit),
            RequestType.COVERAGE: lambda _, emit: scenarios.emit_coverage(emit),
            RequestType.RANDOM_SITES: lambda _, emit: scenarios.emit_random_sites(emit),
            RequestType.ROUNDING: lambda _, emit: self._emit_rounding_errors(scenario_index, emit),
        }
        handlers[request_type](is_requested_with_progress, emit)

    def list_recordable_scenarios(self) -> list[int]:
        return self._scenarios.list_recordable_scenarios()

    @functools.cached_property
    def _exact_constants(self) -> dict[str, torch.Tensor]:
        seed = self._request.options.seed
        return compute_exact_constants(self._model, self._build_net, seed) if self._build_net else {}

    def _emit_rounding_errors(self, scenario_index: int, emit: EmitItem) -> None:
        scenario = self._scenarios.get_scenario(scenario_index)
        with enter_scenario(self._model, scenario):
            emit("errors", measure_rounding_errors(self._model, scenario.inputs, self._exact_constants))

    def _emit_trace(self, run: SampledRun, emit: EmitItem) -> None:
        options = self._request.options
        description = {
            "pt_net": self._request.pt_net or type(self._model.net).__name__,
            "pytorch": f"{torch.__version__} on {self._model.device}",
            "weights": options.pt_weights or options.init,
            "seed": str(options.seed),
        }
        emit("trace", serialize_dataclass(run.tracer.trace))
        emit("samples", np.stack(run.samples))
        names = run.inputs.list_parameter_names(self._model.net.forward)
        metadata = {"run": description, "notes": run.notes, "template": run.inputs.format_template()}
        emit(
            "about",
            metadata
            | {"attention_mask": names.index("attention_mask") if "attention_mask" in names else None},
        )
        for prefix, inputs in (("input", run.inputs), ("nan-input", run.nan_inputs)):
            for index, array in enumerate(inputs.arrays if inputs else ()):
                emit(f"{prefix}/{index}", array)

    def _emit_training_trace(self, _is_requested: KeyFilter, emit: EmitItem) -> None:
        self._scenarios.find_random_sites()  # which are turned off
        with training.use_training_mode(self._model):
            run = sample_model(self._model, self._inputs, self._report_progress)
        self._emit_trace(run, emit)

    def _emit_weights(self, is_requested: KeyFilter, emit: EmitItem) -> None:
        for name in filter(is_requested, self._model.tensors):
            emit(name, to_array(self._model.tensors[name]))

    def _emit_values(self, scenario: Scenario, is_requested: KeyFilter, emit: EmitItem) -> None:
        def emit_node(node: int, tensor: torch.Tensor) -> None:
            if is_requested(str(node)):
                emit(str(node), to_array(tensor))

        with enter_scenario(self._model, scenario), self._model.enter_execution_context(scenario.inputs):
            TorchTracer(self._model, emit_node).run_model(scenario.inputs)

    def _emit_probes(self, is_requested: KeyFilter, emit: EmitItem) -> None:
        tracer = self._run.tracer
        with self._model.enter_execution_context(self._inputs):
            for call_index, replay in tracer.replays.items():
                call = tracer.trace.calls[call_index]
                for probe_index, probe in enumerate(
                    generate_probes(call) if is_requested(str(call_index)) else []
                ):
                    with StateSnapshot(self._model.modules[call.path]) if call.is_custom else nullcontext():
                        try:
                            result = replay(torch.tensor(probe.generate_input(), device=self._model.device))
                            output = to_array(list_tensors(result)[0])
                        except Exception:  # the layer does not accept this input
                            continue
                        emit(f"{call_index}/{probe_index}", output)

    def _emit_low_precision_run(self, dtype: torch.dtype, emit: EmitItem) -> None:
        """Its samples are keyed by call, because the casts add nodes."""

        def cast_arguments(_module: nn.Module, args: Any) -> Any:
            return map_leaves(
                args, torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
            )

        samples: list[Array] = []
        tracer = TorchTracer(self._model, lambda _, tensor: samples.append(sample_tensor(tensor)))
        with ExitStack() as stack:
            for tensor in self._model.tensors.values():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.to(dtype)
            for module in self._model.modules.values():
                stack.enter_context(module.register_forward_pre_hook(cast_arguments))
            try:
                with self._model.enter_execution_context(self._inputs):
                    outputs = list_tensors(tracer.run_model(self._inputs))
            except InputError as error:
                emit("failed", str(error))
                return
        calls = [call for call in tracer.trace.calls if call.outputs]
        emit("calls", [call.key for call in calls])
        emit("samples", np.stack([samples[call.outputs[0].node] for call in calls]))
        for index, tensor in enumerate(outputs):
            emit(f"output/{index}", to_array(tensor))
