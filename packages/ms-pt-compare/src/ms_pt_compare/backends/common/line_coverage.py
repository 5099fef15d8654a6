"""The statements of the user's `forward` or `construct` methods that no run has executed."""

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tierkit.models.source_locations import SourceLocation, cache_source_data, get_location, get_user_code


class LineCoverage:
    def __init__(self, functions: Iterable[Any]):
        self._pending_lines = {
            code: {line for *_, line in code.co_lines() if line and line != code.co_firstlineno}
            for code in filter(None, map(get_user_code, set(functions)))
        }

    @contextmanager
    def record_lines(self) -> Iterator[None]:
        """Tracing is slow, so it ends once every line has run."""
        previous_tracer = sys.gettrace()
        if any(self._pending_lines.values()):
            sys.settrace(self._trace_call)
        try:
            yield
        finally:
            sys.settrace(previous_tracer)

    def list_unexecuted_lines(self) -> list[SourceLocation]:
        locations = {
            (code.co_filename, line)
            for code, lines in self._pending_lines.items()
            for line in lines
            if line in _list_statement_lines(code.co_filename)
        }
        return [get_location(*location) for location in sorted(locations)]

    def _trace_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        return self._trace_line if self._pending_lines.get(frame.f_code) else None

    def _trace_line(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        lines = self._pending_lines[frame.f_code]
        if frame.f_lineno in lines:
            lines.remove(frame.f_lineno)
            if not any(self._pending_lines.values()):
                sys.settrace(None)
        return self._trace_line


@cache_source_data
def _list_statement_lines(file: str) -> set[int]:
    """A `raise` computes nothing, so it needs no check."""
    return {
        node.lineno
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.stmt) and not isinstance(node, ast.Raise | ast.Pass | ast.FunctionDef)
    }
