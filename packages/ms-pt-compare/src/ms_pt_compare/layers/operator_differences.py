"""Functions that both frameworks have under one name, and that compute different things."""

from typing import NamedTuple


class OperatorDifference(NamedTuple):
    target_names: tuple[str, ...]
    """The names in a statement that shows the difference; empty if any statement does."""
    description: str
    parameters: str = ""
    """PyTorch's parameters."""
    code: str = ""
    """MindSpore code, in terms of `parameters`, that computes PyTorch's result."""


_REDUCTION = "x, dim=None, unbiased=True, keepdim=False"
_POOLING = "x, kernel_size"
OPERATOR_DIFFERENCES = {
    **{
        name: OperatorDifference(
            (name,),
            f"MindSpore's {name} divides by n unless it is given ddof=1",
            _REDUCTION,
            f"ops.{name}(x, dim, ddof=unbiased, keepdims=keepdim)",
        )
        for name in ("std", "var")
    },
    "normalize": OperatorDifference(
        ("L2Normalize",),
        "PyTorch's normalize is ops.L2Normalize(1, 1e-24); the defaults are 0 and 1e-4",
        "x, dim=1",
        "ops.L2Normalize(dim, 1e-24)(x)",
    ),
    "repeat": OperatorDifference(
        ("repeat", "repeat_interleave"),
        "PyTorch's repeat is tile, not repeat_interleave",
        "x, *shape",
        "x.tile(shape)",
    ),
    "meshgrid": OperatorDifference(
        ("meshgrid",),
        "ops.meshgrid needs indexing='ij'",
        "a, b, indexing='ij'",
        "ops.meshgrid(a, b, indexing=indexing)",
    ),
    "gather": OperatorDifference(
        ("gather",),
        "PyTorch's gather is ops.gather_elements",
        "x, dim, index",
        "ops.gather_elements(x, dim, index)",
    ),
    "flatten": OperatorDifference(
        ("flatten",),
        "ops.flatten starts at axis 1, and torch.flatten at 0",
        "x, start_dim=0, end_dim=-1",
        "x.flatten(start_dim=start_dim, end_dim=end_dim)",
    ),
    "avg_pool2d": OperatorDifference(
        ("avg_pool2d",),
        "ops.avg_pool2d's stride is 1 unless it is given",
        _POOLING,
        "ops.avg_pool2d(x, kernel_size, kernel_size)",
    ),
    "unique": OperatorDifference(("unique",), "ops.unique does not sort"),
    "norm": OperatorDifference(("norm",), "ops.norm of a matrix is its spectral norm; flatten it first"),
    "pad": OperatorDifference(
        ("Pad",), "nn.Pad lists the axes from the first, and F.pad and ops.pad from the last"
    ),
    "upsample": OperatorDifference(
        ("ResizeBilinearV2",), "ops.ResizeBilinearV2 needs half_pixel_centers=True"
    ),
    "interpolate": OperatorDifference(
        ("bicubic",), "with equal arguments the frameworks' bicubic kernels differ, so no argument fixes it"
    ),
    "in-place change": OperatorDifference(
        (), "in MindSpore a change to a slice may not reach the original; assign to it"
    ),
    "pixel_shuffle": OperatorDifference(
        ("DepthToSpace",), "ops.DepthToSpace orders channels differently; use nn.PixelShuffle"
    ),
    "split": OperatorDifference(("Split",), "ops.Split takes a number of pieces, and ops.split their size"),
    "max": OperatorDifference(
        ("max", "ArgMaxWithValue"),
        "x.max(axis=...) gives no indices, and ops.ArgMaxWithValue gives them first",
    ),
}
