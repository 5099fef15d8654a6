"""Check that a MindSpore net compiles for training and evaluation, and computes what PyNative mode does."""

from typing import TYPE_CHECKING

from tierkit.system.importing import create_lazy_getattr

if TYPE_CHECKING:
    from ut_compile.api import assert_compiles, check_compile
    from ut_compile.marks import non_graph_engine
    from ut_compile.schema.report import Finding, PhaseReport, Report

__all__ = ["Finding", "PhaseReport", "Report", "assert_compiles", "check_compile", "non_graph_engine"]


__getattr__ = create_lazy_getattr(
    __name__,
    api=["assert_compiles", "check_compile"],
    marks=["non_graph_engine"],
    **{"schema.report": ["Finding", "PhaseReport", "Report"]},
)
