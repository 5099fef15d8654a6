"""`TargetRunner` for MindSpore."""

import ast
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import mindspore as ms

from ms_pt_compare.backends.common.decoding import run_decode_step
from ms_pt_compare.backends.common.outputs import describe_outputs, find_texts, select_outputs
from ms_pt_compare.backends.common.statements import trace_statements
from ms_pt_compare.backends.mindspore.emulation.patching import Emulator
from ms_pt_compare.backends.mindspore.execution import enter_execution_context
from ms_pt_compare.backends.mindspore.layer_settings import read_settings
from ms_pt_compare.backends.mindspore.model import MindSporeModel
from ms_pt_compare.backends.mindspore.tensors import MindSporeTensors
from ms_pt_compare.backends.mindspore.tracer import MindSporeTracer, ObserverError
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.protocols.backend import ExecutionMode
from ms_pt_compare.protocols.observer import ModelOverrides, Observer, StatementListener, TargetError, Tensor
from ms_pt_compare.schema.scenario import ModelOutputs
from ms_pt_compare.schema.trace import IDENTITY, Call, Trace
from tierkit.device_precision import measure_device_precision
from tierkit.mindspore_support.cells import intercept_cell_calls
from tierkit.mindspore_support.tensors import view_tensor
from tierkit.models.inputs import ModelInputs
from tierkit.models.precision import FLOAT16_ATTENTION, DevicePrecision
from tierkit.models.pytree import Placeholder, create_template, fill_template, list_leaves, map_leaves
from tierkit.state import StateSnapshot


class _Code(str):
    """Text whose repr is the text itself."""

    __repr__ = str.__str__


class MindSporeRunner:
    def __init__(self, model: MindSporeModel, tensors: MindSporeTensors, emulator: Emulator):
        self._model, self._tensors, self._emulator = model, tensors, emulator

    def list_emulated_operators(self) -> list[str]:
        return sorted(self._emulator.used_names)

    def trace_model(
        self, inputs: ModelInputs, observer: Observer, overrides: ModelOverrides
    ) -> tuple[Trace, TargetError | None]:
        with self._model.reset_state():
            tensors = list(map(self._tensors.create_tensor, inputs.arrays))
            return self.run_tracer(
                MindSporeTracer(self._model, observer, overrides), inputs, tensors, overrides
            )

    def run_tracer(
        self, tracer: MindSporeTracer, inputs: ModelInputs, tensors: list[Tensor], overrides: ModelOverrides
    ) -> tuple[Trace, TargetError | None]:
        trace = Trace(self._model.layers, self._model.weights, tracer.calls)
        try:
            with (
                self._override_attributes(overrides),
                enter_execution_context(),
                intercept_cell_calls(tracer.handle_call),
                self._model.line_coverage.record_lines() if tracer.is_comparing else nullcontext(),
            ):
                result = inputs.call_model(self._model.net, tensors)
        except TargetError as failure:
            return trace, failure
        except ObserverError as error:
            raise error.args[0] from None
        trace.root.text_outputs = find_texts(result)
        trace.root.output_template = create_template(result, ms.Tensor)
        return trace, None

    def predict_remaining_calls(self, trace: Trace) -> Trace:
        layers, calls = self._model.layers, list(trace.calls)
        last_indices = {call.path: call.index for call in calls}
        parent_paths = {layer.parent_path for layer in layers.values()}
        for path, layer in layers.items():
            if path in last_indices or layer.kind == IDENTITY or (layer.is_custom and path in parent_paths):
                continue
            caller_path = layer.parent_path or ""
            while caller_path not in last_indices:
                caller_path = layers[caller_path].parent_path or ""
            settings = read_settings(self._model.cells[path])
            calls.append(
                Call(
                    len(calls),
                    last_indices[caller_path],
                    path,
                    0,
                    layer.type_name,
                    layer.kind,
                    settings,
                    layer.weights,
                )
            )
        return replace(trace, calls=calls)

    def run_model(self, inputs: ModelInputs, mode: ExecutionMode) -> list[Array]:
        # The compiler cannot parse the emulator's wrappers.
        emulation = nullcontext() if mode == "eager" else self._emulator.set_enabled(False)
        with emulation, self._model.reset_state(), enter_execution_context(mode):
            return list(self._call_model(inputs).arrays.values())

    def measure_precision(self) -> DevicePrecision:
        return FLOAT16_ATTENTION if self._emulator.has_float16_attention else measure_device_precision()

    def trace_statements(self, listener: StatementListener) -> AbstractContextManager[None]:
        return trace_statements(ms.Tensor, listener)

    def compute_outputs(self, inputs: ModelInputs) -> ModelOutputs:
        with self._model.reset_state(), enter_execution_context(), self._model.line_coverage.record_lines():
            return self._call_model(inputs)

    @contextmanager
    def keep_state_after_call(self, inputs: ModelInputs) -> Iterator[None]:
        with self._model.reset_state():
            with enter_execution_context():
                self._call_model(inputs)
            yield

    def run_decode_step(self, ids: Array) -> Array | None:
        with self._model.reset_state(), enter_execution_context(), self._model.line_coverage.record_lines():
            output = run_decode_step(self._model.net, ids, self._tensors.create_tensor)
            return None if output is None else view_tensor(output)

    def run_layer(self, path: str, array: Array) -> Array:
        with self._model.reset_state(), enter_execution_context(), self._model.line_coverage.record_lines():
            return view_tensor(list_leaves(self._model.cells[path](ms.Tensor(array)), ms.Tensor)[0])

    def _call_model(self, inputs: ModelInputs) -> ModelOutputs:
        result = inputs.call_model(self._model.net, list(map(self._tensors.create_tensor, inputs.arrays)))
        return describe_outputs(
            select_outputs(result, self._model.output_keys), ms.Tensor, ms.Tensor, view_tensor
        )

    def replay_call(self, call: Call, array: Array, overrides: ModelOverrides) -> Array:
        args, kwargs = fill_template(call.argument_template, [self._tensors.create_tensor(array)])
        cell = overrides.replaced_cells.get(call.path, self._model.cells[call.path])
        state = StateSnapshot(cell) if call.is_custom else nullcontext()
        with state, self._override_attributes(overrides), enter_execution_context(call=call):
            return view_tensor(list_leaves(cell(*args, **kwargs), ms.Tensor)[0]).copy()

    def format_arguments(self, call: Call, tensor_code: str) -> str | None:
        try:
            ast.literal_eval(repr(call.argument_template))
        except (ValueError, SyntaxError):
            return None
        args, kwargs = map_leaves(
            call.argument_template, Placeholder, lambda index: _Code(tensor_code.format(index))
        )
        return ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])

    @contextmanager
    def _override_attributes(self, overrides: ModelOverrides) -> Iterator[None]:
        with ExitStack() as stack:
            for path, attributes in overrides.attributes.items():
                stack.enter_context(mock.patch.multiple(self._model.cells[path], **attributes))
            yield
