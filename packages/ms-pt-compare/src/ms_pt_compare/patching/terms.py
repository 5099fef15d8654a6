"""A function's statements as trees in which the two frameworks' spellings of an operation are equal."""

from __future__ import annotations

import ast
import copy
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ms_pt_compare.patching.source_file import SourceFile, get_self_attribute

_OPERATION_ALIASES = {
    **dict.fromkeys(("matmul", "bmm", "mm"), "MatMult"),
    **{"add": "Add", "sub": "Sub", "mul": "Mult", "div": "Div", "pow": "Pow"},
    **dict.fromkeys(("swapaxes", "swapdims", "permute"), "transpose"),
    **{"concat": "cat", "view": "reshape", "astype": "to", "cast": "to", "expand_dims": "unsqueeze"},
    **{"clip": "clamp", "broadcast_to": "expand", "tile": "repeat", "gather_elements": "gather"},
    **{"Tensor": "tensor", "Dense": "Linear", "stop_gradient": "detach"},
}
_KEYWORD_ALIASES = {"keep_dims": "keepdim", "keepdims": "keepdim", "epsilon": "eps", "has_bias": "bias"}
_POSITIONAL_KEYWORDS = ("dim", "axis", "start_dim", "shape")
_SHAPE_OPERATIONS = ("reshape", "transpose", "expand", "repeat", "zeros", "ones")  # f(a, b) is f((a, b))
_SIMILARITY_DEPTH = 4


@dataclass(eq=False)
class Term:
    label: str
    children: list[Term]
    node: ast.AST
    variable: ast.Name | None = None
    """The use of a variable that was replaced by its definition."""
    key: int = field(init=False)
    """Equal for equal trees."""

    def __post_init__(self) -> None:
        keys = [child.key for child in self.children]
        self.key = hash((self.label, *(sorted(keys) if self.label in ("Add", "Mult") else keys)))

    @cached_property
    def label_counts(self) -> Counter[str]:
        level, counts = [self], Counter[str]()
        for _ in range(_SIMILARITY_DEPTH):
            counts.update(term.label for term in level)
            level = [child for term in level for child in term.children]
        return counts

    def measure_similarity(self, other: Term) -> float:
        """From 0 to 1."""
        shared_count = (self.label_counts & other.label_counts).total()
        overlap = 2 * shared_count / (self.label_counts.total() + other.label_counts.total())
        return 1 if self.key == other.key else 0.8 * overlap + 0.1 * (self.label == other.label)


class FunctionTerms:
    """Variables outside `kept_names` are replaced by their definitions, since a port may rename them."""

    def __init__(
        self,
        file: SourceFile,
        function: ast.FunctionDef,
        kept_names: Collection[str],
        renames: Mapping[str, str],
    ):
        self.file, self.function, self._kept_names, self._renames = file, function, kept_names, renames
        self.statements: list[Term] = []
        self.terms: dict[ast.AST, Term] = {}
        self.definitions: list[tuple[str, Term]] = []
        """Of the replaced variables, in order."""
        self._values: dict[str, Term] = {}
        self._add_statements(function.body)

    def _add_statements(self, statements: Iterable[ast.AST]) -> None:
        for statement in statements:
            match statement:
                case (
                    ast.Assign(targets=[target], value=value)
                    | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self._add_assignment(statement, target, self._build_term(value))
                case ast.AugAssign(target=target, op=operator, value=value):
                    operands = [self._build_term(target), self._build_term(value)]
                    self._add_assignment(
                        statement, target, Term(type(operator).__name__, operands, statement)
                    )
                case ast.For(target=target, iter=value):
                    self._add_assignment(
                        statement, target, Term("element", [self._build_term(value)], statement)
                    )
                case (
                    ast.Return(value=ast.expr() as value)
                    | ast.If(test=value)
                    | ast.While(test=value)
                    | ast.Expr(value=ast.Call() as value)
                ):
                    self.statements.append(
                        Term(type(statement).__name__, [self._build_term(value)], statement)
                    )
            if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
                self._add_statements(
                    item for item in ast.iter_child_nodes(statement) if isinstance(item, ast.stmt)
                )

    def _add_assignment(self, statement: ast.stmt, target: ast.expr, value: Term) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value.node, ast.Tuple):
            for element, item in zip(target.elts, value.children, strict=False):
                self._add_assignment(statement, element, item)
            return
        elements = target.elts if isinstance(target, ast.Tuple) else [target]
        names = {
            index: element.id
            for index, element in enumerate(elements)
            if isinstance(element, ast.Name) and element.id not in self._kept_names
        }
        if len(names) < len(elements):
            self.statements.append(Term("Assign", [self._build_term(target), value], statement))
        for index, name in names.items():
            self._values[name] = value if elements == [target] else Term(f"item {index}", [value], statement)
            self.definitions.append((name, self._values[name]))

    def _build_term(self, node: ast.AST) -> Term:
        if isinstance(node, ast.Name) and node.id in self._values:
            term = copy.copy(self._values[node.id])
            term.variable = node
        else:
            label, children = self._describe_node(node)
            terms = list(map(self._build_term, children))
            term = terms[0] if label == "contiguous" and terms else Term(sys.intern(label), terms, node)
        self.terms[node] = term
        return term

    def _describe_node(self, node: ast.AST) -> tuple[str, list[ast.AST]]:
        match node:
            case ast.Name(id=name):
                return f"name {self._renames.get(name, name)}", []
            case ast.Constant(value=value):
                return f"literal {float(value) if type(value) is int else value!r}", []
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value) | float(value))):
                return f"literal {-float(value)!r}", []
            case ast.Attribute(attr=name) if get_self_attribute(node):
                return f"name {self._renames.get(f'self.{name}', f'self.{name}')}", []
            case ast.Attribute(value=value, attr=name):
                return (f"name {name}", []) if is_imported(self.file, value) else (f".{name}", [value])
            case ast.Call():
                return self._describe_call(node)
            case ast.keyword(arg=name, value=value):
                return f"{_KEYWORD_ALIASES.get(name or '', name)}=", [value]
            case (
                ast.BinOp(op=operator)
                | ast.UnaryOp(op=operator)
                | ast.BoolOp(op=operator)
                | ast.Compare(ops=[operator])
            ):
                label = type(operator).__name__
            case ast.Slice(lower=lower, upper=upper, step=step):
                label = f"Slice {[bool(part) for part in (lower, upper, step)]}"
            case _:
                label = "Tuple" if isinstance(node, ast.List) else type(node).__name__
        return label, [
            item for item in ast.iter_child_nodes(node) if isinstance(item, ast.expr | ast.comprehension)
        ]

    def _describe_call(self, call: ast.Call) -> tuple[str, list[ast.AST]]:
        name, operands = split_call(self.file, call)
        label = _OPERATION_ALIASES.get(name, name)
        operands += [item.value for item in call.keywords if item.arg in _POSITIONAL_KEYWORDS]
        if label in _SHAPE_OPERATIONS:
            operands = [item for operand in operands for item in getattr(operand, "elts", [operand])]
        keywords = [item for item in call.keywords if item.arg not in _POSITIONAL_KEYWORDS]
        return label, [*operands, *sorted(keywords, key=lambda item: item.arg or "")]


def split_call(file: SourceFile, call: ast.Call) -> tuple[str, list[ast.expr]]:
    """The operation's name, and its operands: `x.f(a)` and `module.f(x, a)` give the same."""
    match call.func:
        case ast.Name(id=name) if name in file.global_names:
            return name, list(call.args)
        case ast.Attribute(value=value, attr=name) if not get_self_attribute(call.func):
            return name, list(call.args) if is_imported(file, value) else [value, *call.args]
    return "call", [call.func, *call.args]


def get_root_name(node: ast.AST) -> str:
    """`a` for `a.b.c`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def is_imported(file: SourceFile, node: ast.AST) -> bool:
    return get_root_name(node) in file.imports


def walk_terms(terms: Iterable[Term]) -> Iterator[Term]:
    """Each node's term once, although a replaced variable may have many uses."""
    pending, visited = list(terms), set()
    while pending:
        if (term := pending.pop()).node not in visited or isinstance(term.node, ast.stmt):
            visited.add(term.node)
            pending += term.children
            yield term
