"""`TargetTrainer` for MindSpore: gradients, losses and optimizers."""

import inspect
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.experimental import optim

from ms_pt_compare.backends.common import loading
from ms_pt_compare.backends.mindspore import random_sites
from ms_pt_compare.backends.mindspore.execution import enter_execution_context
from ms_pt_compare.backends.mindspore.layer_settings import find_weights, get_kind_and_rank, read_settings
from ms_pt_compare.backends.mindspore.model import MindSporeModel
from ms_pt_compare.backends.mindspore.runner import MindSporeRunner
from ms_pt_compare.backends.mindspore.tensors import MindSporeTensors
from ms_pt_compare.backends.mindspore.tracer import MindSporeTracer, ObserverError
from ms_pt_compare.backends.mindspore.training_mode import use_training_mode
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.protocols.backend import BackwardResult, LossTerms
from ms_pt_compare.protocols.observer import ModelOverrides, Observer, TargetError, Tensor
from ms_pt_compare.schema.fixes import format_literal
from ms_pt_compare.schema.scenario import RandomSite
from ms_pt_compare.schema.trace import RUNNING_STATISTICS, Call
from tierkit.errors import InputError
from tierkit.mindspore_support.tensors import view_tensor
from tierkit.models.inputs import ModelInputs
from tierkit.models.pytree import fill_template, list_leaves
from tierkit.models.source_locations import SourceLocation, describe_error
from tierkit.system.serialization import to_tuples


def _list_float_indices(arrays: list[Array]) -> tuple[int, ...]:
    return tuple(index for index, array in enumerate(arrays) if array.dtype.kind == "f")


class _Optimizer:
    def __init__(self, model: MindSporeModel, tensors: MindSporeTensors, factory: Any):
        self._model, self._tensors = model, tensors
        names_by_id = {id(tensor): name for name, tensor in model.tensors.items()}
        parameters = [tensor for name, tensor in model.tensors.items() if model.weights[name].is_trainable]
        with enter_execution_context("pynative"):
            self._optimizer = loading.build_optimizer(factory, model.net, parameters)
            self._weight_names = [names_by_id[id(parameter)] for parameter in self._optimizer.parameters]
        self.type_name = type(self._optimizer).__name__
        self.is_classic = isinstance(self._optimizer, nn.Optimizer)

    def apply_gradients(self, gradients: dict[str, Array]) -> None:
        """PyTorch skips a weight that has no gradient. MindSpore cannot, so it gets zeros."""
        parameters = {name: self._model.tensors[name] for name in self._weight_names}
        arrays = (
            gradients[name] if name in gradients else np.zeros(item.shape, np.float32)
            for name, item in parameters.items()
        )
        with enter_execution_context("pynative"):
            self._optimizer(tuple(map(self._tensors.create_tensor, arrays, parameters.values())))


class MindSporeTrainer:
    def __init__(self, model: MindSporeModel, tensors: MindSporeTensors, runner: MindSporeRunner):
        self._model, self._tensors, self._runner = model, tensors, runner

    def compute_gradients(
        self,
        inputs: ModelInputs,
        observer: Observer,
        overrides: ModelOverrides,
        get_loss_terms: Callable[[], LossTerms],
    ) -> BackwardResult:
        model, result, weights = self._model, BackwardResult(), self._collect_weights(overrides)
        trainable = {
            name: tensor
            for name, tensor in weights.items()
            if overrides.requires_grad.get(name, isinstance(tensor, ms.Parameter) and tensor.requires_grad)
        }
        float_indices, tracer = (
            _list_float_indices(inputs.arrays),
            MindSporeTracer(model, observer, overrides),
        )

        def compute_loss(*tensors: Tensor) -> Tensor:
            # Copies, so that a substitution may write into an input.
            copies = [
                tensor * 1 if index in float_indices else tensor for index, tensor in enumerate(tensors)
            ]
            try:
                result.trace, result.failure = self._runner.run_tracer(tracer, inputs, copies, overrides)
            except Exception as error:
                raise ObserverError(error) from None
            total = ms.Tensor(0.0)
            for tensor, factors in get_loss_terms():
                term = (
                    tensor.reshape(-1)[:1] * 0
                    if factors is None
                    else tensor * self._tensors.create_tensor(factors, tensor)
                )
                total = total + term.sum().float()
            return total

        has_gradients = float_indices or trainable
        function = (
            ms.grad(compute_loss, float_indices or None, list(trainable.values()) or None)
            if has_gradients
            else compute_loss
        )
        with model.reset_state(), use_training_mode(model, overrides, tracer, result):
            try:
                with enter_execution_context():
                    gradients = list(
                        map(
                            view_tensor,
                            list_leaves(
                                function(*map(self._tensors.create_tensor, inputs.arrays)), ms.Tensor
                            ),
                        )
                    )
            except TargetError as failure:
                result.failure = result.failure or failure
                return result
            except ObserverError as error:
                raise error.args[0] from None
            result.input_gradients = dict(zip(float_indices, gradients, strict=False))
            result.weight_gradients = dict(zip(trainable, gradients[len(float_indices) :], strict=False))
            result.statistics = {
                name: view_tensor(tensor).copy()
                for name, tensor in weights.items()
                if model.weights[name].role in RUNNING_STATISTICS or model.weights[name].is_constant
            }
        return result

    def _collect_weights(self, overrides: ModelOverrides) -> dict[str, Tensor]:
        """The weights by name, with a replaced layer's taken from its replacement."""
        weights = dict(self._model.tensors)
        for path, cell in overrides.replaced_cells.items():
            replacements = {role: tensor for role, (_, tensor) in find_weights(cell).items()}
            for role, name in self._model.layers[path].weights.items():
                if role in replacements and replacements[role].size == self._model.tensors[name].size:
                    weights[name] = replacements[role]
                else:
                    weights.pop(name, None)
        return weights

    def find_random_sites(self, inputs: ModelInputs) -> list[RandomSite]:
        return random_sites.find_random_sites(self._model, inputs)

    def has_inline_randomness(self, inputs: ModelInputs) -> bool:
        return random_sites.has_inline_randomness(self._model, inputs)

    def build_loss(self) -> tuple[Any, Call]:
        definition = self._model.training_components["loss"]
        try:
            loss, _ = loading.build_loss(definition)
        except Exception as error:
            raise InputError(f"cannot build the MindSpore loss: {describe_error(error)}") from None
        call = Call(
            0, -1, "loss", type_name=type(loss).__name__, source=loading.find_component_source(definition)
        )
        if isinstance(loss, nn.Cell):
            call.kind, call.settings = get_kind_and_rank(loss)[0], read_settings(loss)
        return loss, call

    def compute_loss(
        self, loss: Any, root: Call, outputs: list[Array], labels: list[Array]
    ) -> tuple[Array, dict[int, Array]]:
        create_tensor, float_indices = self._tensors.create_tensor, _list_float_indices(outputs)

        def call_loss(*tensors: Tensor) -> Tensor:
            return loss(fill_template(root.output_template, list(tensors)), *map(create_tensor, labels))

        with enter_execution_context("pynative"):
            value, gradients = ms.value_and_grad(call_loss, float_indices)(*map(create_tensor, outputs))
            return view_tensor(value), dict(
                zip(float_indices, map(view_tensor, list_leaves(gradients, ms.Tensor)), strict=True)
            )

    def build_optimizer(self, factory: Any = None) -> _Optimizer:
        return _Optimizer(self._model, self._tensors, factory or self._model.training_components["optimizer"])

    def find_equivalent_optimizer(self, type_name: str, settings: dict[str, Any]) -> tuple[str, Any] | None:
        if (optimizer_type := getattr(optim, type_name, None)) is None:
            return None
        defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(optimizer_type).parameters.items()
        }
        arguments = {
            name: float(value) if type(value) is int else to_tuples(value)
            for name, value in settings.items()
            if name in defaults and to_tuples(value) != defaults[name]
        }
        code = "".join(f", {name}={format_literal(value)}" for name, value in arguments.items())
        return f"mindspore.experimental.optim.{type_name}(params{code})", lambda params: optimizer_type(
            params, **arguments
        )

    def get_optimizer_source(self) -> SourceLocation | None:
        return loading.find_component_source(self._model.training_components["optimizer"])
