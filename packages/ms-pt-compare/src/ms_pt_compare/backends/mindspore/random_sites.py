"""The target's random sites."""

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_pt_compare.backends.common.random_sites import RandomSiteRecorder, depends_on_mode
from ms_pt_compare.backends.mindspore.execution import enter_execution_context
from ms_pt_compare.backends.mindspore.layer_settings import read_settings
from ms_pt_compare.backends.mindspore.model import MindSporeModel
from ms_pt_compare.backends.mindspore.training_mode import stub_dropout
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.schema.scenario import RandomSite
from tierkit.mindspore_support.cells import intercept_cell_calls
from tierkit.mindspore_support.tensors import view_tensor
from tierkit.models.inputs import ModelInputs
from tierkit.models.pytree import list_leaves

_REPEAT_COUNT = 4  # a branch that is rarely dropped may be kept in two runs


def find_random_sites(model: MindSporeModel, inputs: ModelInputs) -> list[RandomSite]:
    if not depends_on_mode(model.layers):
        return []
    recorder = RandomSiteRecorder(model.layers, ms.Tensor)

    def run_layer(path: str, replay: Callable[[Any], Any], array: Array, is_training: bool) -> Array:
        model.cells[path].set_train(is_training)
        with enter_execution_context():
            return view_tensor(replay(ms.Tensor(array)))

    with model.reset_state():
        _run_in_training_mode(model, inputs, recorder)
        sites = recorder.list_sites(run_layer)
    model.random_paths |= {site.path for site in sites if site.is_layer}
    return sites


def has_inline_randomness(model: MindSporeModel, inputs: ModelInputs) -> bool:
    """Whether the outputs in training mode vary although every random site is off."""
    runs = []
    for _ in range(_REPEAT_COUNT):
        with model.reset_state():
            runs.append(_run_in_training_mode(model, inputs, RandomSiteRecorder(model.layers, ms.Tensor)))
    return not all(all(map(np.array_equal, runs[0], outputs)) for outputs in runs)


def _run_in_training_mode(
    model: MindSporeModel, inputs: ModelInputs, recorder: RandomSiteRecorder
) -> list[Array]:
    """Built-in layers stay in eval mode, as the reference's do."""
    layers_by_id = {id(model.cells[path]): layer for path, layer in model.layers.items()}

    def handle_call(call_cell: Callable[..., Any], cell: nn.Cell, args: Any, kwargs: Any) -> Any:
        call = functools.partial(call_cell, cell)
        if layer := layers_by_id.get(id(cell)):
            return recorder.handle_call(layer, functools.partial(read_settings, cell), call, args, kwargs)
        return call(*args, **kwargs)

    for path, layer in model.layers.items():
        model.cells[path].training = layer.is_custom and path not in model.random_paths
    with enter_execution_context(), stub_dropout(recorder.add_dropout), intercept_cell_calls(handle_call):
        result = inputs.call_model(model.net, [ms.Tensor(array.copy()) for array in inputs.arrays])
        return [view_tensor(tensor).copy() for tensor in list_leaves(result, ms.Tensor)]
