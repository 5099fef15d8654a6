"""Source edits as data, and their application with LibCST, which keeps formatting and comments."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from ms_pt_compare.patching.source_file import SourceFile, Span
from tierkit.models.source_locations import SourceLocation

EditKind = Literal["replace", "set-argument", "insert-before", "insert-after", "remove"]
IMPORTS = {
    "ops": "from mindspore import ops",
    "mint": "from mindspore import mint",
    "nn": "from mindspore import nn",
    "ms": "import mindspore as ms",
    "math": "import math",
}


@dataclass(frozen=True)
class Edit:
    """Insertion and removal apply to a statement, or to an element of a list or of a call's arguments."""

    file: str
    kind: EditKind
    span: Span
    is_statement: bool
    code: str = ""
    argument: int | str = 0
    """For "set-argument", a position or a keyword."""
    imports: frozenset[str] = frozenset()
    """The keys of `IMPORTS` that `code` needs and the file lacks."""
    description: str = field(default="", compare=False)
    reason: str = field(default="", compare=False)
    """What differs from the reference, if the finding does not say so already."""
    reference_source: SourceLocation | None = field(default=None, compare=False)

    @property
    def line(self) -> int:
        return self.span[0][0]

    def conflicts_with(self, other: "Edit") -> bool:
        if self == other or self.file != other.file:
            return False
        if self.kind == other.kind == "set-argument":
            return (self.span, self.argument) == (other.span, other.argument)
        overlaps = self.span[0] < other.span[1] and other.span[0] < self.span[1]
        return overlaps and bool({self.kind, other.kind} & {"replace", "remove"})


def create_edit(file: SourceFile, kind: EditKind, node: ast.AST, code: str = "", **details: Any) -> Edit:
    text, is_statement = file.get_text(node), isinstance(node, ast.stmt)
    descriptions = {
        "replace": f"replace {text} with {code}",
        "set-argument": f"pass {details.get('argument')}={code}",
        "insert-before": f"insert {code} before it",
        "insert-after": f"insert {code} after it",
        "remove": f"remove {text}",
    }
    names = {item.id for item in ast.walk(ast.parse(code)) if isinstance(item, ast.Name)}
    details = {"description": descriptions[kind], **details}
    if kind == "replace" and not is_statement and _needs_parentheses(file.parents[node], node, code):
        code = f"({code})"
    imports = frozenset(names & IMPORTS.keys() - file.global_names)
    return Edit(file.path, kind, file.get_span(node), is_statement, code, imports=imports, **details)


def _needs_parentheses(parent: ast.AST, node: ast.AST, code: str) -> bool:
    """Python's own unparser knows the precedence of operators."""
    replacement = ast.parse(code, mode="eval").body

    def unparse_parent(child: ast.expr) -> str:
        fields = {
            name: [child if item is node else item for item in value]
            if isinstance(value, list)
            else (child if value is node else value)
            for name, value in ast.iter_fields(parent)
        }
        return ast.unparse(type(parent)(**fields))

    return isinstance(parent, ast.expr) and unparse_parent(replacement) != unparse_parent(
        ast.Name(ast.unparse(replacement))
    )


def apply_edits(content: bytes, edits: Iterable[Edit]) -> bytes:
    """The edits belong to one file and do not conflict."""
    wrapper = MetadataWrapper(cst.parse_module(content), unsafe_skip_copy=True)
    return wrapper.visit(_EditTransformer(list(dict.fromkeys(edits)))).bytes


class _EditTransformer(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edits: list[Edit]):
        self._pending, self._lines = edits, {edit.line for edit in edits}
        self._imports = sorted({IMPORTS[name] for edit in edits for name in edit.imports})

    def on_visit(self, node: cst.CSTNode) -> bool:
        if not isinstance(node, cst.BaseCompoundStatement | cst.SimpleStatementLine):
            return True
        start, end = self._get_span(node)
        return any(start[0] <= line <= end[0] for line in self._lines)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        node = updated_node
        if isinstance(node, cst.Module):
            return self._add_imports(node)
        if isinstance(node, cst.BaseExpression):
            for edit in self._take_edits(original_node, ("set-argument",)):
                node = _set_argument(node, edit.argument, cst.parse_expression(edit.code))
            for edit in self._take_edits(original_node, ("replace",)):
                new = cst.parse_expression(edit.code)
                keeps_parentheses = node.lpar and not isinstance(node, cst.Tuple)
                node = new.with_changes(lpar=node.lpar, rpar=node.rpar) if keeps_parentheses else new
        elif isinstance(node, cst.BaseSmallStatement):
            for edit in self._take_edits(original_node, ("replace",)):
                node = _parse_line(edit.code).body[0]
        elif isinstance(node, cst.BaseStatement):
            return self._edit_sequence(original_node, node, _parse_line)
        elif isinstance(node, cst.Arg | cst.Element):
            comma = node.comma if isinstance(node.comma, cst.Comma) else cst.MaybeSentinel.DEFAULT
            return self._edit_sequence(
                original_node.value, node, lambda code: type(node)(cst.parse_expression(code), comma=comma)
            )
        return node

    def _edit_sequence(self, anchor: cst.CSTNode, node: Any, parse_item: Any) -> Any:
        edits = self._take_edits(anchor, ("insert-before", "insert-after", "remove"))
        if not edits:
            return node
        before, after = (
            [parse_item(edit.code) for edit in edits if edit.kind == kind]
            for kind in ("insert-before", "insert-after")
        )
        is_removed = any(edit.kind == "remove" for edit in edits)
        return cst.FlattenSentinel([*before, *([] if is_removed else [node]), *after])

    def _take_edits(self, node: cst.CSTNode, kinds: tuple[EditKind, ...]) -> list[Edit]:
        span, is_statement = self._get_span(node), not isinstance(node, cst.BaseExpression)
        if isinstance(node, cst.Tuple | cst.GeneratorExp) and node.lpar:  # ast includes their parentheses
            span = self._get_span(node.lpar[-1])[0], self._get_span(node.rpar[0])[1]
        edits = [
            edit
            for edit in self._pending
            if edit.kind in kinds and edit.is_statement == is_statement
            if (edit.span[0] == span[0] if is_statement else edit.span == span)
        ]
        self._pending = [edit for edit in self._pending if edit not in edits]
        return edits

    def _get_span(self, node: cst.CSTNode) -> Span:
        position: Any = self.get_metadata(PositionProvider, node)
        return (position.start.line, position.start.column), (position.end.line, position.end.column)

    def _add_imports(self, module: cst.Module) -> cst.Module:
        indices = [
            index
            for index, line in enumerate(module.body, 1)
            if isinstance(line, cst.SimpleStatementLine)
            if isinstance(line.body[0], cst.Import | cst.ImportFrom)
        ]
        index = max(indices, default=0)
        lines = map(_parse_line, self._imports)
        return module.with_changes(body=[*module.body[:index], *lines, *module.body[index:]])


def _parse_line(code: str) -> cst.SimpleStatementLine:
    return cst.ensure_type(cst.parse_statement(code), cst.SimpleStatementLine)


def _set_argument(call: Any, argument: int | str, value: cst.BaseExpression) -> cst.Call:
    arguments = list(call.args)
    keywords = [item.keyword and item.keyword.value for item in arguments]
    if isinstance(argument, int) or argument in keywords:
        index = argument if isinstance(argument, int) else keywords.index(argument)
        arguments[index] = arguments[index].with_changes(value=value)
        return call.with_changes(args=arguments)
    no_space = cst.SimpleWhitespace("")
    new = cst.Arg(value, cst.Name(argument), cst.AssignEqual(no_space, no_space))
    if arguments:  # the new argument takes over what closes the call, such as a trailing comma
        last = arguments[-1]
        new = new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
        separator = _get_separator(call) if isinstance(last.comma, cst.Comma) else cst.MaybeSentinel.DEFAULT
        arguments[-1] = last.with_changes(comma=separator, whitespace_after_arg=no_space)
    return call.with_changes(args=[*arguments, new])


def _get_separator(call: cst.Call) -> cst.Comma:
    """A line break where the first argument follows one."""
    whitespace = call.whitespace_before_args
    if isinstance(whitespace, cst.ParenthesizedWhitespace):
        line_break = cst.ParenthesizedWhitespace(indent=whitespace.indent, last_line=whitespace.last_line)
        return cst.Comma(whitespace_after=line_break)
    return cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
