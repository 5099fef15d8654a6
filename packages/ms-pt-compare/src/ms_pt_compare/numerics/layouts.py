"""The search for a reshape or transposition under which two tensors are equal."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array, measure_distance, take_sample
from ms_pt_compare.schema.trace import Shape

_MAX_RANK = 5  # 120 permutations


@dataclass(frozen=True)
class Layout:
    """How to arrange the reference's tensor as the target has it."""

    initial_shape: Shape
    axes: tuple[int, ...]
    final_shape: Shape

    def rearrange_array(self, array: Array) -> Array:
        return array.reshape(self.initial_shape).transpose(self.axes).reshape(self.final_shape)


def find_candidate_layouts(actual: Array, expected: Array) -> Iterator[Layout]:
    """The layouts of `expected` whose sample is near `actual`'s."""
    candidates = []
    if expected.ndim <= _MAX_RANK:
        candidates += [(expected.shape, axes) for axes in itertools.permutations(range(expected.ndim))]
    if actual.ndim <= _MAX_RANK and actual.ndim != expected.ndim:
        for order in itertools.permutations(range(actual.ndim)):
            shape = tuple(actual.shape[axis] for axis in order)
            candidates.append((shape, tuple(map(order.index, range(actual.ndim)))))
    actual_sample, contiguous = take_sample(actual), np.ascontiguousarray(expected)
    for shape, axes in candidates or [((-1,), (0,))]:
        if actual.shape == shape == expected.shape and axes == tuple(sorted(axes)):
            continue
        sample = take_sample(contiguous.reshape(shape).transpose(axes))
        if measure_distance(actual_sample, sample) < tolerances.LAYOUT_CANDIDATE:
            yield Layout(shape, axes, actual.shape)


def transpose_blocks(array: Array, axis: int, blocks: tuple[int, int] | None) -> Array:
    """View `axis` as a grid of that many blocks, and transpose the grid."""
    if blocks is None:
        return array
    return array.take(np.arange(array.shape[axis]).reshape(*blocks, -1).swapaxes(0, 1).ravel(), axis)
