"""A tracer that reports the tensors which each statement of the user's code reads and leaves behind."""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ms_pt_compare.protocols.observer import StatementListener
from tierkit.models.pytree import list_leaves
from tierkit.models.source_locations import cache_source_data, get_location, is_user_file


@contextmanager
def trace_statements(tensor_type: type, listener: StatementListener) -> Iterator[None]:
    def list_tensors(values: Any) -> list[Any]:
        return list_leaves(
            [item for item in values if isinstance(item, tensor_type | tuple | list)], tensor_type
        )

    def trace_lambda(_frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            listener.finish_statement(list_tensors([value]), is_returned=True)
        return trace_lambda

    def trace_call(frame: FrameType, _event: str, _argument: Any) -> Any:
        file, current = frame.f_code.co_filename, None
        if not is_user_file(file):
            return None
        if frame.f_code.co_name == "<lambda>":
            location = get_location(file, frame.f_code.co_firstlineno)
            listener.start_statement(location, list_tensors(frame.f_locals.values()))
            return trace_lambda
        if frame.f_code.co_name.startswith("<"):  # a comprehension is part of its statement
            return None

        def trace_line(frame: FrameType, event: str, value: Any) -> Any:
            nonlocal current
            statement = _index_statements(file).get(frame.f_lineno) if event == "line" else None
            if event == "exception" or statement is current:
                return trace_line
            variables = frame.f_locals
            if current:
                names = _list_names(current, ast.Store)
                results = list_tensors([value, *map(variables.get, names)])
                listener.finish_statement(results, is_returned=isinstance(current, ast.Return))
            if current := statement:
                operands = list_tensors(map(variables.get, _list_names(statement, ast.Load)))
                listener.start_statement(get_location(file, statement.lineno), operands)
            return trace_line

        return trace_line

    previous_tracer = sys.gettrace()
    sys.settrace(trace_call)
    try:
        yield
    finally:
        sys.settrace(previous_tracer)


@cache_source_data
def _index_statements(file: str) -> dict[int, ast.stmt]:
    """The innermost statement at each line."""
    nodes = (
        node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.stmt)
    )
    return {line: node for node in nodes for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}


@cache_source_data
def _list_names(statement: ast.stmt, context: type) -> list[str]:
    """Of a compound statement, only those in its header."""
    parts = [node for node in ast.iter_child_nodes(statement) if not isinstance(node, ast.stmt)]
    names = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)]
    is_augmented = isinstance(statement, ast.AugAssign) and context is ast.Load
    return [node.id for node in names if is_augmented or isinstance(node.ctx, context)]
