"""Selection of the scenarios that the reference accepts, and runs of the layers that none of them reaches."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from ms_pt_compare.backends.common.outputs import describe_outputs, select_outputs
from ms_pt_compare.backends.pytorch.input_search import SampledRun, describe_inputs
from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.tensors import list_tensors, to_array
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.scenarios.generation import Alternatives, ScenarioGenerator
from ms_pt_compare.schema.scenario import ModelOutputs, Scenario
from ms_pt_compare.schema.trace import Layer, Shape, is_within
from tierkit.errors import InputError
from tierkit.models.noise import generate_noise

_MAX_COVERAGE_ATTEMPT_COUNT = 4
_IMAGE_SIZES = (17, 14, 4)  # what the auxiliary heads of Inception and GoogLeNet get, and a small map


@contextmanager
def enter_scenario(model: TorchModel, scenario: Scenario) -> Iterator[None]:
    """Each run in the block starts from the scenario's state."""
    with ExitStack() as stack:
        for name, array in scenario.weights.items():
            tensor = model.tensors[name].detach()
            stack.callback(tensor.copy_, tensor.clone())
            tensor.copy_(torch.from_numpy(array))
        if previous := scenario.previous_inputs:
            stack.enter_context(model.enter_execution_context(previous))
            previous.call_model(model.net, model.create_inputs(previous))
        yield


class ScenarioSelector:
    def __init__(self, model: TorchModel, run: SampledRun, seed: int):
        self._model, self._run = model, run
        trace = run.tracer.trace
        self._generator = ScenarioGenerator(run.inputs, trace, describe_inputs(model, run), seed)
        self.called_paths = {call.path for call in trace.calls}
        self.smallest_inputs = run.inputs

    def select_scenarios(self) -> Iterator[tuple[Scenario, ModelOutputs]]:
        for alternatives in self._generator.generate_shape_scenarios():
            for scenario, outputs in self._select_first(alternatives):
                is_smaller = _count_elements(scenario.inputs.arrays) < _count_elements(
                    self._run.inputs.arrays
                )
                if is_smaller and not self._generator.is_small_model:
                    self.smallest_inputs = scenario.inputs
                yield scenario, outputs
        for alternatives in self._generator.generate_value_scenarios(
            self.smallest_inputs, lambda name: to_array(self._model.tensors[name])
        ):
            yield from self._select_first(alternatives)
        for _ in range(_MAX_COVERAGE_ATTEMPT_COUNT):
            if not self.list_unreached_layers():
                break
            called_count = len(self.called_paths)
            selected = list(self._select_first(iter([self._generator.generate_more_samples()])))
            if len(self.called_paths) == called_count:
                break
            yield from selected

    def list_unreached_layers(self) -> list[str]:
        """The outermost layers that have weights, of which no scenario has used any."""
        layers, used_weights = self._model.layers, self._run.tracer.used_weights
        owners = {weight.owner for weight in self._model.weights.values() if not weight.is_constant}
        reached = self.called_paths | {
            path for path in owners if used_weights & {*layers[path].weights.values()}
        }
        paths: dict[str, None] = {}
        for owner in sorted(owners - reached):
            enclosing = [owner]
            while (parent := layers[enclosing[-1]].parent_path) and not any(
                is_within(path, parent) for path in reached
            ):
                enclosing.append(parent)
            callable_paths = [
                path for path in enclosing if type(self._model.modules[path]).forward is not nn.Module.forward
            ]
            paths |= dict.fromkeys(callable_paths[-1:])
        return list(paths)

    def _select_first(self, alternatives: Alternatives) -> Iterator[tuple[Scenario, ModelOutputs]]:
        for scenario in alternatives:
            with suppress(InputError):
                outputs, called_paths = self._run_scenario(scenario)
                if all(np.isfinite(array).all() for array in outputs.arrays.values()):
                    self.called_paths |= called_paths
                    break
        else:
            return
        yield scenario, outputs

    def _run_scenario(self, scenario: Scenario) -> tuple[ModelOutputs, set[str]]:
        model, inputs, called_paths = self._model, scenario.inputs, set()

        def record_call(call: Any, _module: nn.Module, layer: Layer, args: Any, kwargs: Any) -> Any:
            called_paths.add(layer.path)
            return call(*args, **kwargs)

        with (
            enter_scenario(model, scenario),
            model.enter_execution_context(inputs),
            model.intercept_calls(record_call),
            model.line_coverage.record_lines(),
        ):
            result = inputs.call_model(model.net, model.create_inputs(inputs))
            return describe_outputs(
                select_outputs(result, model.output_keys), torch.Tensor, torch.tensor, to_array
            ), called_paths


def run_layer_alone(model: TorchModel, path: str, run: SampledRun) -> tuple[Array, Array] | None:
    """An input that the layer accepts, guessed from its first weight, and its first output."""
    weight = next(
        item for item in model.weights.values() if is_within(item.owner, path) and not item.is_constant
    )
    if model.layers[weight.owner].kind == "embedding":
        arrays = [np.arange(6).reshape(2, 3) % weight.shape[0]]
    else:
        arrays = [generate_noise(shape, 0) for shape in _guess_input_shapes(weight.shape)]
    for array in arrays:
        with (
            suppress(InputError),
            model.enter_execution_context(run.inputs),
            model.line_coverage.record_lines(),
        ):
            output = to_array(list_tensors(model.modules[path](torch.tensor(array, device=model.device)))[0])
            if np.isfinite(output).all():
                return array, output
    return None


def _guess_input_shapes(weight_shape: Shape) -> list[Shape]:
    """The input's channels are the weight's second axis, or its first in a depthwise or transposed layer."""
    rank = max(len(weight_shape) - 2, 0) or 2
    vectors = [shape for size in weight_shape[1::-1] for shape in ((2, 3, size), (2, size))]
    images = [(2, channels, *(size,) * rank) for channels in weight_shape[1::-1] for size in _IMAGE_SIZES]
    return images if len(weight_shape) > 2 else vectors + images


def _count_elements(arrays: list[Array]) -> int:
    return sum(array.size for array in arrays)
