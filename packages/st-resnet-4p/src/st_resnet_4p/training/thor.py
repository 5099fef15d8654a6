"""THOR on any device: measurement of the layers, and preconditioned gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.training import factors, schedules
from st_resnet_4p.training.collectives import Sum
from st_resnet_4p.training.layers import Layer


class ActivationProbe(nn.Cell):
    """Brings a layer's input and output gradient out of a compiled graph, as the gradients of two probes."""

    def __init__(self) -> None:
        super().__init__()
        self.input_probe = ms.Parameter(np.zeros(1, np.float32))
        self.gradient_probe = ms.Parameter(np.zeros(1, np.float32))
        self.capture = _CaptureInBackward()

    def construct(self, x: Any, y: Any) -> Any:
        return self.capture(ops.stop_gradient(x), y, self.input_probe, self.gradient_probe)


class _CaptureInBackward(nn.Cell):
    def construct(self, x: Any, y: Any, input_probe: Any, gradient_probe: Any) -> Any:
        return y

    def bprop(self, x: Any, y: Any, input_probe: Any, gradient_probe: Any, out: Any, dout: Any) -> Any:
        return x, dout, x, dout


class Inverses:
    """The diagonal blocks of a layer's two damped inverses."""

    def __init__(self, layer: Layer, max_width: int):
        name = layer.get_weight().name
        self.of_inputs = _create_identity_blocks(layer.fan_in, max_width, f"{name}.input_inverse")
        self.of_gradients = _create_identity_blocks(
            layer.shape.outputs, max_width, f"{name}.gradient_inverse"
        )


def _create_identity_blocks(size: int, max_width: int, name: str) -> Any:
    width = factors.get_block_width(size, max_width)
    blocks = np.tile(np.eye(width, dtype=np.float32), (size // width, 1, 1))
    return ms.Parameter(blocks, name=name, requires_grad=False)


class Preconditioned(nn.Cell):
    """An optimizer whose matrices step along `inverse(G) @ gradient @ inverse(A)`.

    Its weights must begin with the vectors, those of norms and biases, which keep their plain gradients.
    """

    def __init__(self, optimizer: Any, inverses: Mapping[str, Inverses]):
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer
        self.vectors = len(optimizer.parameters) - len(inverses)
        matrices = optimizer.parameters[self.vectors :]
        self.left = ms.ParameterTuple(inverses[weight.name].of_gradients for weight in matrices)
        self.right = ms.ParameterTuple(inverses[weight.name].of_inputs for weight in matrices)
        grids = [
            (weight.shape[0], right.shape[0]) for weight, right in zip(matrices, self.right, strict=True)
        ]
        self.shapes = tuple(weight.shape for weight in matrices)
        self.row_blocks = tuple((*left.shape[:2], -1) for left in self.left)
        self.pieces = tuple((-1, right.shape[1]) for right in self.right)
        self.to_blocks = tuple(_create_transpose_indices(rows, blocks) for rows, blocks in grids)
        self.to_rows = tuple(_create_transpose_indices(blocks, rows) for rows, blocks in grids)
        self.map, self.product = ops.Map(), ops.BatchMatMul()
        self.reshape, self.gather = ops.Reshape(), ops.Gather()

    def construct(self, gradients: Any) -> Any:
        x = self.map(self.reshape, gradients[self.vectors :], self.row_blocks)
        x = self.map(self.product, self.left, x)
        x = self.map(self._transpose_blocks, x, self.pieces, self.to_blocks)
        x = self.map(self.product, x, self.right)
        x = self.map(self._transpose_blocks, x, self.pieces, self.to_rows)
        return self.optimizer(gradients[: self.vectors] + self.map(self.reshape, x, self.shapes))

    def _transpose_blocks(self, x: Any, pieces: Any, order: Any) -> Any:
        # A gather moves each block-wide piece of a row whole, where a transpose moves number by number.
        return self.gather(self.reshape(x, pieces), order, 0)


def _create_transpose_indices(rows: int, columns: int) -> Any:
    return ms.Tensor(np.arange(rows * columns, dtype=np.int32).reshape(rows, columns).T.copy())


class Curvature:
    """Measures the factors over all ranks when they are due, and renews the inverses that need it."""

    def __init__(self, plan: Plan, layers: Sequence[Layer]):
        self._plan, self._thor, self._layers = plan, plan.profile.thor, layers
        self.inverses = {layer.get_weight().name: Inverses(layer, self._thor.block) for layer in layers}
        self._sum = Sum(plan.profile.run.ranks)
        self._due = factors.list_refresh_steps(self._thor, plan.steps)
        self._dampings = schedules.compute_dampings(self._thor, plan.steps, plan.steps_per_epoch)
        self._traces: dict[int, float | None] = dict.fromkeys(range(len(layers)))  # frozen layers leave
        self.probes = []
        for layer in layers:
            layer.probe = ActivationProbe()
            layer.probe.update_parameters_name(f"{layer.get_weight().name}.")
            self.probes += [layer.probe.input_probe, layer.probe.gradient_probe]

    def update_inverses(self, step: int, signals: Sequence[Any]) -> None:
        """Take the probes' gradients. All ranks see the same sums, and so decide alike."""
        if step not in self._due or not self._traces:
            return
        shares = []
        for index in self._traces:
            layer = self._layers[index]
            shares += factors.compute_rank_terms(
                layer.extract_patches(signals[2 * index].asnumpy()),
                layer.to_channel_major(signals[2 * index + 1].asnumpy()).reshape(layer.shape.outputs, -1),
                ranks=self._plan.profile.run.ranks,
                global_batch=self._plan.global_batch,
                max_width=self._thor.block,
            )
        sums = self._sum.sum_arrays(shares)
        for index, inputs, gradients in zip(list(self._traces), sums[::2], sums[1::2], strict=True):
            trace = factors.compute_curvature_trace(inputs, gradients)
            decision = factors.decide_refresh(trace, self._traces[index], self._thor)
            if decision == "freeze":
                del self._traces[index]
            elif decision == "refresh":
                self._traces[index] = trace
                inverses, damping = self.inverses[self._layers[index].get_weight().name], self._dampings[step]
                inverses.of_inputs.set_data(ms.Tensor(factors.compute_damped_inverse(inputs, damping)))
                inverses.of_gradients.set_data(ms.Tensor(factors.compute_damped_inverse(gradients, damping)))
