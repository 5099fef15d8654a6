"""A convolution in NumPy, and the net that is held against it."""

from typing import Any

import numpy as np
from mindspore import nn
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Pair = int | tuple[int, int]


class ConvNet(nn.Cell):
    def __init__(self, *arguments: Any, **options: Any):
        super().__init__()
        self.conv = nn.Conv2d(*arguments, **{"pad_mode": "pad", "weight_init": "normal", **options})

    def construct(self, x: Any) -> Any:
        return self.conv(x)


def compute_convolution(
    x: NDArray[Any],
    weight: NDArray[Any],
    bias: NDArray[Any] | None = None,
    *,
    stride: Pair = 1,
    pad_mode: str = "pad",
    padding: int | tuple[int, int, int, int] = 0,
    dilation: Pair = 1,
    group: int = 1,
) -> NDArray[Any]:
    """Conv2d as MindSpore documents it, in float64. `padding` is (top, bottom, left, right)."""
    strides, dilations = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2)
    spans = (np.array(weight.shape[2:]) - 1) * dilations + 1
    margins = np.broadcast_to(padding, 4).reshape(2, 2)
    if pad_mode == "same":  # an odd row or column goes to the bottom or the right
        sizes = np.array(x.shape[2:])
        total = np.maximum((sizes - 1) // strides * strides + spans - sizes, 0)
        margins = np.stack([total // 2, total - total // 2], axis=1)
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *margins])
    windows = sliding_window_view(padded, tuple(spans), axis=(2, 3))  # type: ignore[call-overload]
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    groups = zip(np.split(windows, group, axis=1), np.split(weight, group), strict=True)
    output = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in groups], axis=1)
    return output if bias is None else output + bias[:, None, None]
