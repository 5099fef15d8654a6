"""All that the ranks exchange, through MindSpore's collectives."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from numpy.typing import NDArray


class Sum(nn.Cell):
    """A tensor's sum over the ranks."""

    def __init__(self, ranks: int):
        super().__init__()
        self.all_reduce = ops.AllReduce() if ranks > 1 else ops.Identity()

    def construct(self, x: Any) -> Any:
        return self.all_reduce(x)

    def sum_arrays(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[np.float32]]:
        """The sums of NumPy arrays, in one exchange."""
        flat = np.concatenate([array.ravel() for array in arrays], dtype=np.float32)
        parts = np.split(self(ms.Tensor(flat)).asnumpy(), np.cumsum([array.size for array in arrays])[:-1])
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


class FusedSum(nn.Cell):
    """Sums the gradients of `weights` over the ranks, in one buffer."""

    def __init__(self, weights: Sequence[Any], ranks: int):
        super().__init__()
        self.sum = Sum(ranks)
        self.shapes = tuple(weight.shape for weight in weights)
        self.sizes = tuple((weight.size,) for weight in weights)
        self.starts = tuple((start,) for start in np.cumsum([0, *(w.size for w in weights[:-1])]).tolist())
        # A map compiles several times quicker than a loop.
        self.map, self.concat, self.slice, self.reshape = ops.Map(), ops.Concat(), ops.Slice(), ops.Reshape()

    def construct(self, gradients: Any) -> Any:
        fused = self.sum(self.concat(self.map(self.reshape, gradients, self.sizes)))
        parts = self.map(ops.partial(self.slice, fused), self.starts, self.sizes)
        return self.map(self.reshape, parts, self.shapes)


class SeparateSums(nn.Cell):
    """Sums each tensor over the ranks where it lies."""

    def __init__(self, ranks: int):
        super().__init__()
        self.sum, self.map = Sum(ranks), ops.Map()

    def construct(self, *tensors: Any) -> Any:
        return self.map(self.sum, tensors)


class GatheredProduct(nn.Cell):
    """`weight @ patches`, whose weight gradient comes out summed over the ranks.

    That gradient is `output gradients @ patches.T`. Where a layer sees few pixels, those two are much smaller
    than their product, so each rank gathers them from all ranks and multiplies for itself.
    """

    def __init__(self, outputs: int, fan_in: int):
        super().__init__()
        self.gradients_part, self.patches_part = ((0, 0), (-1, outputs)), ((0, outputs), (-1, fan_in))
        self.all_gather, self.concat = ops.AllGather(), ops.Concat()
        self.transpose, self.slice = ops.Transpose(), ops.Slice()
        self.product, self.transposed_product = ops.MatMul(), ops.MatMul(transpose_a=True)

    def construct(self, weight: Any, patches: Any) -> Any:
        return self.product(weight, patches)

    def bprop(self, weight: Any, patches: Any, out: Any, dout: Any) -> Any:
        both = self.all_gather(self.transpose(self.concat((dout, patches)), (1, 0)))
        all_douts, all_patches = self.slice(both, *self.gradients_part), self.slice(both, *self.patches_part)
        return self.transposed_product(all_douts, all_patches), self.transposed_product(weight, dout)
