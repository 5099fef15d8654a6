"""Compare a MindSpore port with its PyTorch original, and name every wrong layer, its cause and its fix."""

from typing import TYPE_CHECKING

from tierkit.system.importing import create_lazy_getattr

if TYPE_CHECKING:
    from ms_pt_compare.api import assert_match, compare, record
    from ms_pt_compare.schema.findings import Finding
    from ms_pt_compare.schema.result import Result
    from ms_pt_compare.workers.warm import WarmWorkers

__all__ = ["Finding", "Result", "WarmWorkers", "assert_match", "compare", "record"]
__getattr__ = create_lazy_getattr(
    __name__,
    **{
        "api": ["assert_match", "compare", "record"],
        "schema.findings": ["Finding"],
        "schema.result": ["Result"],
        "workers.warm": ["WarmWorkers"],
    },
)
