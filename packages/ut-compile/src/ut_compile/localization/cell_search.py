"""The search for the smallest cell that shows it when it is run alone."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeVar
from unittest import mock

from mindspore import nn

from tierkit.mindspore_support import private_api
from tierkit.mindspore_support.cells import intercept_cell_calls
from tierkit.models.source_locations import SourceLocation, get_location, is_user_file
from tierkit.state import is_user_class
from ut_compile.execution.arguments import Arguments, call_with_arguments, copy_inputs, pack_arguments
from ut_compile.execution.runner import enter_mode
from ut_compile.execution.snapshot import Snapshot
from ut_compile.execution.watchdog import Watchdog

_Evidence = TypeVar("_Evidence")
_MAX_CALL_COUNT = 8  # of a cell that is called in a loop


@dataclass
class CallSite:
    """A cell, with the inputs that it got in PyNative mode."""

    cell: nn.Cell
    calls_arguments: list[Arguments]
    called_at: SourceLocation | None = None
    """The innermost line of the user's that led to the call."""
    code: list[CodeType] = field(default_factory=list)
    """The user's functions that the cell ran itself, not through another cell. `list_child_sites` fills
    it in."""
    failed_at: SourceLocation | None = None
    """The line of that code whose operator failed. PyNative mode itself raises such an error lines later."""
    is_as_written: bool = False
    """Whether only its `@jit` functions are compiled."""


def find_smallest_cell(
    site: CallSite,
    evidence: _Evidence,
    check_site: Callable[[CallSite], _Evidence | None],
    watchdog: Watchdog,
    faulty_cells: set[nn.Cell],
) -> tuple[CallSite, _Evidence]:
    """Descend for as long as `check_site` finds the fault in a child. `faulty_cells` are tried first,
    and extended."""

    def get_priority(child: CallSite) -> tuple[bool, bool]:
        is_builtin = not any(is_user_class(type(cell)) for _, cell in child.cell.cells_and_names())
        return child.cell not in faulty_cells, is_builtin

    for child in sorted(list_child_sites(site, watchdog), key=get_priority):
        if (found := check_site(child)) is not None:
            faulty_cells.add(child.cell)
            return find_smallest_cell(child, found, check_site, watchdog, faulty_cells)
    return site, evidence


def list_child_sites(site: CallSite, watchdog: Watchdog) -> list[CallSite]:
    """The cells that the site's cell calls directly, in order, up to its first error if it has one."""
    start, recorder = Snapshot(site.cell, site.calls_arguments), _ChildCallRecorder(site)
    try:
        with (
            contextlib.suppress(Exception, SystemExit),
            enter_mode("pynative"),
            watchdog.guard_call(f"tracing {type(site.cell).__name__} in PyNative mode"),
            recorder.record_calls(),
        ):
            for arguments in site.calls_arguments:
                call_with_arguments(site.cell, copy_inputs(arguments))
    finally:
        private_api.reset_executor()
        start.restore_state()
    return list(recorder.children.values())


class _ChildCallRecorder:
    def __init__(self, site: CallSite):
        self.children: dict[nn.Cell, CallSite] = {}
        self._site = site
        self._is_in_child = False
        self._line: SourceLocation | None = None

    @contextlib.contextmanager
    def record_calls(self) -> Iterator[None]:
        tracer = sys.gettrace()

        def handle_call(
            call: Callable[..., Any], cell: nn.Cell, args: Arguments, kwargs: dict[str, Any]
        ) -> Any:
            if self._is_in_child or cell is self._site.cell:
                return call(cell, *args, **kwargs)
            self._record_call(cell, args, kwargs)
            with mock.patch.object(self, "_is_in_child", True):
                return call(cell, *args, **kwargs)

        with intercept_cell_calls(handle_call):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(tracer)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if self._is_in_child or not is_user_file(frame.f_code.co_filename):
            return None
        is_compiled = not self._site.is_as_written or _list_capture_modes(frame)
        if is_compiled and frame.f_code not in self._site.code:
            self._site.code.append(frame.f_code)
        return self._on_line

    def _on_line(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        try:
            private_api.synchronize_operators()
        except Exception:
            self._site.failed_at = self._line
            raise
        self._line = get_location(frame.f_code.co_filename, frame.f_lineno)
        return self._on_line

    def _record_call(self, cell: nn.Cell, args: Arguments, kwargs: dict[str, Any]) -> None:
        if cell not in self.children:
            frames = traceback.walk_stack(sys._getframe())
            own = (
                get_location(f.f_code.co_filename, line) for f, line in frames if f.f_code in self._site.code
            )
            is_as_written = self._site.is_as_written and "ast" not in _list_capture_modes(sys._getframe())
            self.children[cell] = CallSite(
                cell, [], next(own, self._site.called_at), is_as_written=is_as_written
            )
        if len(self.children[cell].calls_arguments) < _MAX_CALL_COUNT:
            self.children[cell].calls_arguments.append(copy_inputs(pack_arguments(args, kwargs)))


def _list_capture_modes(frame: FrameType) -> list[str]:
    """Those of the `@jit` functions that `frame` runs in."""
    return [mode for outer, _ in traceback.walk_stack(frame) if (mode := private_api.get_capture_mode(outer))]
