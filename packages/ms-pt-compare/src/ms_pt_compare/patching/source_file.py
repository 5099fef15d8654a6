"""A parsed Python file, for the analysis that proposes edits."""

import ast
import importlib.util
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tierkit.models.source_locations import SourceLocation

Position = tuple[int, int]
"""A line, from 1, and a column in characters."""
Span = tuple[Position, Position]


class SourceFile:
    def __init__(self, path: str, content: bytes):
        self.path = path
        text = importlib.util.decode_source(content)
        self.lines, self.tree = text.split("\n"), ast.parse(text)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @cached_property
    def imports(self) -> dict[str, str]:
        """For each imported name, the module that it comes from."""
        return {
            (alias.asname or alias.name).partition(".")[0]: getattr(node, "module", None) or alias.name
            for node in self.parents
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }

    @cached_property
    def global_names(self) -> set[str]:
        names = set(self.imports)
        for statement in self.tree.body:
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            names |= {vars(statement)["name"]} if is_definition else list_assigned_names(statement)
        return names

    @cached_property
    def functions(self) -> list[ast.FunctionDef]:
        return [node for node in self.parents if isinstance(node, ast.FunctionDef)]

    def find_function(self, line: int) -> ast.FunctionDef | None:
        """The innermost one around `line`."""
        enclosing = [node for node in self.functions if contains_line(node, line)]
        return max(enclosing, key=lambda node: node.lineno, default=None)

    def list_calls(self, line: int) -> Iterator[ast.Call]:
        return (node for node in self.parents if isinstance(node, ast.Call) and contains_line(node, line))

    def get_span(self, node: Any) -> Span:
        def convert_offset(line: int, byte_offset: int) -> Position:
            return line, len(self.lines[line - 1].encode()[:byte_offset].decode())

        return convert_offset(node.lineno, node.col_offset), convert_offset(
            node.end_lineno, node.end_col_offset
        )

    def get_location(self, node: Any) -> SourceLocation:
        return SourceLocation(self.path, node.lineno, self.lines[node.lineno - 1].strip())

    def get_text(self, node: ast.AST) -> str:
        """As the file spells it, on one line."""
        (line, start), (end_line, end) = self.get_span(node)
        return self.lines[line - 1][start:end] if line == end_line else ast.unparse(node).partition("\n")[0]


Function = tuple[SourceFile, ast.FunctionDef]


def contains_line(node: Any, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno


def list_assigned_names(node: ast.AST) -> set[str]:
    """Includes a function's parameters."""
    nodes = list(ast.walk(node))
    variables = {item.id for item in nodes if isinstance(item, ast.Name) and isinstance(item.ctx, ast.Store)}
    return variables | {item.arg for item in nodes if isinstance(item, ast.arg)}


def get_self_attribute(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None
