"""The cells that wrap a net to take its gradients. They keep to graph mode's syntax."""

from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from numpy.typing import NDArray

from tierkit.mindspore_support.tensors import view_tensor
from tierkit.models.pytree import get_children
from ut_compile.execution.arguments import is_float

OutputPath = tuple[tuple[Any, bool], ...]
"""The keys that lead to a tensor in a nested output, each with whether it is an attribute's name."""
OutputShapes = dict[OutputPath, tuple[int, ...] | None]
"""The shape of each floating-point output; None where it changes from call to call."""


class RandomProjectionLoss(nn.Cell):
    """Multiplies the outputs by random weights. A plain sum has no gradient through a softmax or a norm."""

    def __init__(self, net: nn.Cell, keywords: tuple[str, ...], shapes: OutputShapes, seed: int):
        super().__init__(auto_prefix=False)
        self.net = net
        self.keywords = keywords
        generator = np.random.default_rng(seed)
        self.output_paths = tuple(shapes)
        self.is_fixed = tuple(shape is not None for shape in shapes.values())
        self.output_weights = ms.ParameterTuple(
            ms.Parameter(ms.Tensor(generator.standard_normal(shape or ()), ms.float32), f"ut_probe{n}", False)
            for n, shape in enumerate(shapes.values())
        )

    def construct(self, *inputs: Any) -> Any:
        if self.keywords:
            positional_count, kwargs = len(inputs) - len(self.keywords), {}
            for index, name in enumerate(self.keywords):
                kwargs[name] = inputs[positional_count + index]
            result = self.net(*inputs[:positional_count], **kwargs)
        else:
            result = self.net(*inputs)
        losses: Any = ()
        outputs: Any = ()
        # The paths come from PyNative mode: the compiler cannot ask the type of what Python computes.
        for index, output_path in enumerate(self.output_paths):
            output = result
            for key, is_attribute in output_path:
                output = getattr(output, key) if is_attribute else output[key]
            weighted = output * self.output_weights[index]
            # Not added up: a sum with one output that Python computes would cut the gradients of all.
            losses += ((weighted if self.is_fixed[index] else weighted * output).sum(),)
            outputs += (ops.stop_gradient(output),)
        return losses + outputs

    def compute_on_host(self, outputs: Sequence[NDArray[Any]]) -> float:
        """The sum of the losses for these outputs, in float64."""
        terms = zip(outputs, self.output_weights, self.is_fixed, strict=True)
        return sum(
            float((output.astype(np.float64) ** (1 if is_fixed else 2) * view_tensor(weight)).sum())
            for output, weight, is_fixed in terms
        )


class GradientCell(nn.Cell):
    def __init__(self, loss: RandomProjectionLoss, positions: tuple[int, ...], weights: list[ms.Parameter]):
        super().__init__(auto_prefix=False)
        self.loss = loss
        self.differentiate = ms.value_and_grad(loss, positions or None, weights or None)

    def construct(self, *inputs: Any) -> Any:
        values, gradients = self.differentiate(*inputs)
        return values[len(self.loss.output_paths) :], gradients


def list_float_shapes(value: Any, path: OutputPath = ()) -> Iterator[tuple[OutputPath, tuple[int, ...]]]:
    if is_float(value):
        yield path, value.shape
    for key, item in get_children(value) or ():
        yield from list_float_shapes(item, (*path, (key, not hasattr(value, "__getitem__"))))
