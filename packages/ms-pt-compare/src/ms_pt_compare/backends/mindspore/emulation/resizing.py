"""Interpolation, as one matrix product for each spatial axis."""

import math
from typing import Any

import mindspore as ms
import numpy as np

from ms_pt_compare.backends.mindspore.emulation.table import (
    register_operator,
    repeat_setting,
    to_number,
    to_tensor,
)

_CUBIC_COEFFICIENT = -0.75
_MODES = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


@register_operator("F.interpolate")
def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Any:
    if mode not in _MODES:
        raise RuntimeError(f"Unsupported op [Interpolate] on CPU with mode={mode!r}")
    settings = repeat_setting(scale_factor if size is None else size, input.ndim - 2)
    for axis, setting in enumerate(map(to_number, settings), 2):
        old_size = input.shape[axis]
        new_size = math.floor(old_size * setting) if size is None else int(setting)
        step = 1 / setting if size is None and not recompute_scale_factor else old_size / new_size
        matrix = to_tensor(_build_matrix(old_size, new_size, step, mode, bool(align_corners)), input.dtype)
        input = ms.ops.matmul(input.swapaxes(axis, -1), matrix).swapaxes(axis, -1)
    return input


def _build_matrix(old_size: int, new_size: int, step: float, mode: str, align_corners: bool) -> Any:
    """The weight of each old element (a row) in each new one (a column)."""
    columns, matrix = np.arange(new_size), np.zeros((old_size, new_size))
    if mode == "nearest":
        matrix[np.minimum((columns * np.float32(step)).astype(int), old_size - 1), columns] = 1
        return matrix
    centers = (
        columns * (old_size - 1) / max(new_size - 1, 1) if align_corners else (columns + 0.5) * step - 0.5
    )
    radius, a = (2 if mode == "bicubic" else 1), _CUBIC_COEFFICIENT
    for offset in range(1 - radius, radius + 1):
        rows = np.floor(centers).astype(int) + offset
        distance = np.abs(centers - rows)
        near, far = ((a + 2) * distance - a - 3) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, near, far) if mode == "bicubic" else 1 - distance
        np.add.at(matrix, (rows.clip(0, old_size - 1), columns), weights)
    return matrix
