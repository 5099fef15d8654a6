"""Stubs for faulty cells, so that the search for faults can go on behind them."""

import contextlib
from types import MethodType
from typing import Any

import mindspore as ms
from mindspore import nn

from tierkit.mindspore_support import private_api
from tierkit.models.pytree import list_leaves
from tierkit.state import is_user_class
from ut_compile.execution.arguments import call_with_arguments, copy_inputs, is_float
from ut_compile.execution.runner import enter_mode
from ut_compile.execution.snapshot import Snapshot
from ut_compile.execution.watchdog import Watchdog
from ut_compile.localization.cell_search import CallSite, list_child_sites

# The next three are compiled as part of the user's net. The first two let gradients reach earlier cells.


def _return_input(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return x


def _return_shifted_output(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return self.recorded_output + x.mean().astype(self.recorded_output.dtype)


def _return_output(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self.recorded_output


class CellStubs:
    def __init__(self) -> None:
        self._stubs: dict[nn.Cell, tuple[Any, Any]] = {}

    def add_stub(self, site: CallSite, watchdog: Watchdog) -> bool:
        """Return whether the cell has a new stub. It has none if PyNative mode fails on it too."""
        if site.cell in self._stubs:
            return False
        arguments = site.calls_arguments[0]
        with (
            Snapshot(site.cell, arguments),
            contextlib.suppress(Exception),
            enter_mode("pynative"),
            watchdog.guard_call(f"running {type(site.cell).__name__} in PyNative mode"),
        ):
            output = copy_inputs(call_with_arguments(site.cell, copy_inputs(arguments)))
            function: Any = _return_output
            if is_float(output) and arguments and is_float(first := arguments[0]):
                is_alike = (first.shape, first.dtype) == (output.shape, output.dtype)
                function = _return_input if is_alike else _return_shifted_output
            self._stubs[site.cell] = function, output
        private_api.reset_executor()
        return site.cell in self._stubs

    def install_stubs(self, cells: list[nn.Cell]) -> None:
        """The caller restores the cells' attributes. Cells of one class share their fault, and so a stub
        that fits any shape."""
        shared = {type(cell): stub for cell, stub in self._stubs.items() if stub[0] is _return_input}
        for cell in cells:
            if stub := self._stubs.get(cell) or shared.get(type(cell)):
                vars(cell).update(construct=MethodType(stub[0], cell), recorded_output=stub[1])


def list_hidden_sites(site: CallSite, known_sites: list[CallSite], watchdog: Watchdog) -> list[CallSite]:
    """The children of a faulty cell that run code of the user's, one of each class."""
    sites: dict[frozenset[type], CallSite] = {}
    for child in list_child_sites(site, watchdog):
        classes = frozenset(type(cell) for _, cell in child.cell.cells_and_names())
        # Any other argument could fail only because the cell is the outermost one.
        has_plain_arguments = all(
            isinstance(leaf, ms.Tensor | int | float | str) for leaf in list_leaves(child.calls_arguments)
        )
        is_new = all(child.cell is not known.cell for known in known_sites)
        if any(map(is_user_class, classes)) and has_plain_arguments and is_new:
            sites.setdefault(classes, child)
    return list(sites.values())
