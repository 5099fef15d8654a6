"""Calls of one class of cell on several shapes, for a fault that no call shows alone.

A kernel that keeps state between shapes makes one call's gradient depend on another call.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import nn

from tierkit.mindspore_support.cells import intercept_cell_calls
from tierkit.models.source_locations import find_running_location
from ut_compile.execution.arguments import Arguments, call_with_arguments, copy_inputs, is_float
from ut_compile.execution.runner import enter_mode
from ut_compile.execution.snapshot import Snapshot
from ut_compile.execution.watchdog import Watchdog
from ut_compile.localization.cell_search import CallSite

_MAX_SEQUENCE_LENGTH = 8


class _CallSequence(nn.Cell):
    def __init__(self, cells: list[nn.Cell]):
        super().__init__(auto_prefix=False)
        self.members = nn.CellList(cells, auto_prefix=False)

    def construct(self, *inputs: Any) -> Any:
        outputs: Any = ()
        for index, cell in enumerate(self.members):
            outputs += (cell(inputs[index]),)
        return outputs


def iterate_call_sequences(root: CallSite, watchdog: Watchdog) -> Iterator[tuple[CallSite, list[CallSite]]]:
    """For each class below `root`, the smallest first: a site that makes its calls, and the site of each."""
    groups: dict[type, dict[tuple[int, ...], CallSite]] = defaultdict(dict)

    def handle_call(call: Callable[..., Any], cell: nn.Cell, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and is_float(x := args[0]) and not kwargs and x.shape not in groups[type(cell)]:
            site = CallSite(cell, [copy_inputs(args)], find_running_location())
            groups[type(cell)][x.shape] = site
        return call(cell, *args, **kwargs)

    with (
        Snapshot(root.cell, root.calls_arguments),
        enter_mode("pynative"),
        watchdog.guard_call(f"tracing {type(root.cell).__name__} in PyNative mode"),
        intercept_cell_calls(handle_call),
    ):
        call_with_arguments(root.cell, copy_inputs(root.calls_arguments[0]))
    sequences = [list(group.values())[:_MAX_SEQUENCE_LENGTH] for group in groups.values() if len(group) > 1]
    for sites in sorted(sequences, key=lambda sites: len(list(sites[0].cell.cells_and_names()))):
        inputs = tuple(site.calls_arguments[0][0] for site in sites)
        yield CallSite(_CallSequence([site.cell for site in sites]), [inputs]), sites
