"""Bisection of a cell's `construct` for the first statement that shows a fault."""

import ast
import bisect
import inspect
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any
from unittest import mock

from mindspore import nn

from tierkit.models.source_locations import SourceLocation, get_location, get_user_code
from ut_compile.localization.source_rules import find_definition


def find_first_faulty_statement(cell: nn.Cell, shows_fault: Callable[[], bool]) -> SourceLocation | None:
    """`shows_fault` is called while `construct` ends early, and returns the variables assigned so far."""
    code = get_user_code(cell.construct)
    if not code or not (definition := find_definition(code)):
        return None
    statements, namespace = definition.body, inspect.unwrap(cell.construct).__globals__

    def check_prefix(length: int) -> bool:
        assignments = [
            item
            for item in statements[:length]
            if isinstance(item, ast.Assign | ast.AnnAssign | ast.AugAssign)
        ]
        nodes = (node for item in assignments for node in ast.walk(item))
        comprehension_names = {
            node.id
            for item in assignments
            for loop in ast.walk(item)
            if isinstance(loop, ast.comprehension)
            for node in ast.walk(loop.target)
            if isinstance(node, ast.Name)
        }
        names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        names |= {argument.arg for argument in definition.args.args[1:]}
        ending = ast.parse(
            f"return ({''.join(f'{name}, ' for name in sorted(names - comprehension_names))})"
        ).body
        body = ast.unparse(ast.Module([*statements[:length], *ending], []))
        source = f"def construct({ast.unparse(definition.args)}):\n{textwrap.indent(body, '    ')}\n"
        with tempfile.TemporaryDirectory(prefix="ut-compile-") as directory:  # the compiler reads the file
            (path := Path(directory, "prefix.py")).write_text(source, encoding="utf-8")
            definitions: dict[str, Any] = {}
            exec(compile(source, path, "exec"), namespace, definitions)
            with mock.patch.dict(vars(cell), construct=MethodType(definitions["construct"], cell)):
                return shows_fault()

    # A copy differs from the original if it uses `super()` or a closure.
    if len(statements) > 1 and not check_prefix(len(statements)):
        return None
    index = bisect.bisect_left(range(1, len(statements)), True, key=check_prefix)
    return get_location(code.co_filename, statements[index].lineno)
