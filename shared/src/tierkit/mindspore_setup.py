"""Preparation of a process for MindSpore. A setting that the user has made takes precedence."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tierkit.errors import NotCheckedError

MODES = ("graph", "pynative")
DEVICE_TARGETS = {"ascend": "Ascend", "gpu": "GPU", "cpu": "CPU"}
ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
_CAP_MARKER_VARIABLE = "TIERKIT_CAPPED_ISA"
DRY_RUN_VARIABLE = "TIERKIT_DRY_RUN"
"""Names the chip that a stub of CANN pretends to be. No kernel computes a value then."""
_MISSING_KERNEL = (
    r"Unsupported op \[(\w+)\]",
    r"[Tt]he kernel (\w+) unregistered",
    r"Not found op (\w+) on device",
    r"'(\w+)' is not supported on this device",
    r"(Trunc) should have 1 outputs",  # the kernel that mint.div selects on CPU does not fit it
    r"Create kernelmod for op (\w+) failed",
    r"KernelMod Init Failed: (\w+)",
    r"(\w+) method support Ascend only",
    r"should not come here for (\w+) method",
    r"Not implement exception()",  # it does not name the operator
    r"[Ss]elect [CG]PU operator\[(\w+)\] fail",
    r"(\w+) does not support this kernel data type",
    # Ascend: no adapter for the operator, or none for its input or output types.
    r"(?s)(?:with an adapter|for the current operator are|not to select ACL).*?(\w+)-op\d",
    r"(aclnn\w+?)(?:GetWorkspaceSize)? not in \S*libopapi",
)


def get_environment() -> dict[str, str]:
    """The variables that MindSpore's process needs and the user has not set.

    With AVX-512, MindSpore's convolutions fall to a reference kernel that is 40 times slower. The cap
    slows everything else, so processes without those convolutions take `get_unrestricted_isa_environment()`.
    """
    if platform.machine() != "x86_64" or any(name in os.environ for name in ISA_VARIABLES):
        return {}
    return {ISA_VARIABLES[0]: "AVX2", _CAP_MARKER_VARIABLE: "1"}


def get_unrestricted_isa_environment() -> dict[str, str]:
    """The variables that keep `get_environment`'s cap from a child, even if this process has it."""
    is_set_by_tierkit = os.environ.get(_CAP_MARKER_VARIABLE) and os.environ.get(ISA_VARIABLES[0]) == "AVX2"
    return {ISA_VARIABLES[0]: "ALL"} if is_set_by_tierkit or get_environment() else {}


def prepare_process() -> None:
    """Prepare this process without importing MindSpore. It must precede the first convolution."""
    os.environ.update(get_environment())


def find_numpy_conflict(mindspore_version: str, numpy_version: str) -> str | None:
    """MindSpore up to 2.10 is built for NumPy 1, though it admits 2; so our packages pin NumPy."""
    if tuple(map(int, mindspore_version.split(".")[:2])) > (2, 10) or numpy_version.startswith("1."):
        return None
    return f"MindSpore {mindspore_version} fails on NumPy {numpy_version}: run pip install 'numpy<2'."


def start_mindspore(tier: str | None = None, device_id: int | None = None) -> Any:
    """Prepare this process, import MindSpore and return it, on `tier` if named. It runs no operator."""
    prepare_process()
    try:
        import mindspore
    except ModuleNotFoundError as error:
        raise NotCheckedError(f"MindSpore cannot be imported: {error}") from None
    if problem := find_numpy_conflict(mindspore.__version__, sys.modules["numpy"].__version__):
        raise NotCheckedError(problem)
    if tier is None:
        return mindspore
    target, device = DEVICE_TARGETS[tier], None if tier == "cpu" else device_id
    if mindspore.get_context("device_target") != target or device not in (
        None,
        mindspore.get_context("device_id"),
    ):
        try:
            mindspore.set_device(target, device)
        except (RuntimeError, ValueError) as error:
            raise NotCheckedError(f"MindSpore cannot open {target}: {_describe_load_error(error)}") from None
    return mindspore


def _describe_load_error(error: Exception) -> str:
    """One line. The first only refers to the section that names the missing library."""
    section = re.search(r"- Device load error message:\n-+\n(.*?)(\n\n|$)", str(error), re.DOTALL)
    return "; ".join([str(error).strip().partition("\n")[0], *(section[1].splitlines() if section else ())])


def disable_reduced_precision() -> None:
    """By default devices round float32 products to HF32 or TF32. This must precede the first operator."""
    ms = start_mindspore()
    target = ms.get_context("device_target")
    if target == "Ascend":
        ms.device_context.ascend.op_precision.conv_allow_hf32(False)
        ms.device_context.ascend.op_precision.matmul_allow_hf32(False)
        # The two above reach only aclnn kernels, and nn.Conv2d is none.
        ms.set_context(ascend_config={"conv_allow_hf32": False, "matmul_allow_hf32": False})
    elif target == "GPU":
        ms.device_context.gpu.op_precision.conv_allow_tf32(False)
        ms.device_context.gpu.op_precision.matmul_allow_tf32(False)


def select_graph_backend() -> None:
    """Compile kernel by kernel on every chip. A first-generation Ascend 910 would default to GE."""
    ms = start_mindspore()
    if ms.get_context("device_target") == "Ascend":
        ms.set_context(jit_config={"jit_level": "O0"})
        if DRY_RUN_VARIABLE in os.environ:  # the stub has no GE, which `@jit` functions would still use
            from tierkit.mindspore_support.private_api import set_jit_backend

            set_jit_backend("ms_backend")


def start_for_checks(tier: str, device_id: int | None = None) -> Any:
    """`start_mindspore` with the settings under which these packages' checks run."""
    ms = start_mindspore(tier, device_id)
    disable_reduced_precision()
    select_graph_backend()
    return ms


@contextmanager
def use_execution_mode(mode: str) -> Iterator[None]:
    """Run a block in "graph" or "pynative" mode, then restore the mode that was set before."""
    ms = start_mindspore()
    before = ms.get_context("mode")
    ms.set_context(mode={"graph": ms.GRAPH_MODE, "pynative": ms.PYNATIVE_MODE}[mode])
    try:
        yield
    finally:
        ms.set_context(mode=before)


def find_missing_kernel(error: BaseException | str) -> str | None:
    """The operator, if the error says that the device has no kernel for it, or none for these types."""
    matches = (re.search(pattern, str(error)) for pattern in _MISSING_KERNEL)
    return next((match[1] or "an unnamed operator" for match in matches if match), None)
