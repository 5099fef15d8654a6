"""`LayerFactory` for MindSpore: the cells that proposed fixes describe."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from mindspore import nn, ops

from ms_pt_compare.backends.mindspore.execution import enter_execution_context
from ms_pt_compare.backends.mindspore.layer_settings import find_weights
from ms_pt_compare.layers.kind import TrainingProbe
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.schema.fixes import LayerSpec
from tierkit.mindspore_support.private_api import patch_random_initializers
from tierkit.mindspore_support.tensors import view_tensor, wrap_array, write_tensor
from tierkit.models.noise import fill_with_noise
from tierkit.state import StateSnapshot

_INITIAL_STD = 0.05  # keeps the first trace's values finite


def use_fast_initializers() -> AbstractContextManager[None]:
    """Skip the drawing of weights that will be replaced."""
    return patch_random_initializers(lambda array: fill_with_noise(array, array.size, _INITIAL_STD))


class _Expression(nn.Cell):
    def __init__(self, code: str):
        super().__init__()
        self.function = eval(f"lambda x: {code}", {"ops": ops})  # the code is a constant of this package

    def construct(self, x: Any) -> Any:
        return self.function(x)


def _build_cell(spec: LayerSpec) -> nn.Cell:
    if spec.expression:
        return _Expression(spec.expression)
    with use_fast_initializers():
        cell = getattr(nn, spec.class_name)(**spec.arguments)
    return nn.SequentialCell(_build_cell(spec.preceding_layer), cell) if spec.preceding_layer else cell


class MindSporeLayerFactory:
    def build_layer(self, spec: LayerSpec, weights_by_role: dict[str, Array]) -> nn.Cell | None:
        try:
            cell = _build_cell(spec)
            for role, (_, tensor) in find_weights(cell).items():
                if role in weights_by_role:
                    write_tensor(tensor, weights_by_role[role].reshape(tensor.shape))
        except (TypeError, ValueError):
            return None
        return cell.set_train(False)

    def run_training_probe(self, cell: nn.Cell, probe: TrainingProbe) -> tuple[Array, Array]:
        weight = find_weights(cell)[probe.weight_role][1] if probe.weight_role else None
        with StateSnapshot(cell) as snapshot, enter_execution_context():
            output = view_tensor(cell.set_train(True)(wrap_array(probe.input)))
            actual = np.asarray((output == 0).mean()) if weight is None else view_tensor(weight).copy()
            return actual, probe.compute_expected(snapshot.get_saved_array(weight))

    def has_trainable_weights(self, cell: nn.Cell) -> bool:
        return bool(cell.trainable_params())
