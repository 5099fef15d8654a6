"""THOR's Kronecker factors and the rules for refreshing them, in NumPy.

The method is that of Chen et al., AAAI 2021 (doi:10.1609/aaai.v35i8.16867). A layer's curvature is taken to
be A (x) G: the second moments of its input patches and of its output gradients.
"""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from st_resnet_4p.config.profile import Thor

Array = NDArray[Any]


def get_block_width(size: int, max_width: int) -> int:
    """The widest diagonal block that divides a factor evenly."""
    return next(width for width in range(min(size, max_width), 0, -1) if size % width == 0)


def compute_diagonal_blocks(samples: Array, max_width: int) -> Array:
    """The diagonal blocks of `samples @ samples.T`, as (blocks, width, width)."""
    blocks = samples.reshape(-1, get_block_width(len(samples), max_width), samples.shape[1])
    return blocks @ blocks.transpose(0, 2, 1)


def compute_rank_terms(
    patches: Array, gradients: Array, *, ranks: int, global_batch: int, max_width: int
) -> list[Array]:
    """This rank's terms of A and G, which are the sums of all ranks' terms.

    A is a mean over images and pixels. G is a mean over images and a sum over pixels, of the gradients of
    each image's own loss; `gradients` are those of the mean loss of the global batch.
    """
    return [
        compute_diagonal_blocks(patches, max_width) / (ranks * patches.shape[1]),
        compute_diagonal_blocks(gradients, max_width) * global_batch,
    ]


def compute_damped_inverse(blocks: Array, damping: float) -> Array:
    """Each of the two factors takes the root of the damping."""
    return np.linalg.inv(blocks + math.sqrt(damping) * np.eye(blocks.shape[1], dtype=blocks.dtype))


def compute_curvature_trace(inputs: Array, gradients: Array) -> float:
    """The trace of A (x) G."""
    return math.prod(float(np.einsum("bii->", blocks, dtype=np.float64)) for blocks in (inputs, gradients))


def decide_refresh(trace: float, before: float | None, thor: Thor) -> Literal["refresh", "keep", "freeze"]:
    """What to do with a layer's inverses, given its trace now and when they were computed.

    A trace of zero, as behind a BatchNorm whose gamma starts at zero, is a layer that has yet to wake.
    """
    if not before:
        return "refresh"
    change = abs(trace - before) / before
    if change > thor.refresh_above:
        return "refresh"
    return "freeze" if change < thor.freeze_below else "keep"


def list_refresh_steps(thor: Thor, steps: int) -> set[int]:
    """The steps, counted from 0, at which the factors are measured."""
    selected, step, interval = set(), 0, float(thor.interval)
    while step < steps:
        selected.add(step)
        step += round(interval)
        interval = min(interval * thor.interval_growth, steps)
    return selected
