"""The search for the line of a cell's own code that a fault most likely comes from, where MindSpore
names none."""

import ast
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType

from tierkit.models.source_locations import SourceLocation, cache_source_data, get_location

Rule = tuple[Callable[[ast.AST], bool], str]


def _match_call(pattern: str) -> Callable[[ast.AST], bool]:
    return lambda node: isinstance(node, ast.Call) and bool(re.search(pattern, ast.unparse(node.func)))


def _match_store(kind: type[ast.Attribute | ast.Subscript]) -> Callable[[ast.AST], bool]:
    return lambda node: isinstance(node, kind) and isinstance(node.ctx, ast.Store)


def _is_closure_in_loop(node: ast.AST) -> bool:
    is_loop = isinstance(node, ast.For | ast.ListComp | ast.GeneratorExp)
    return is_loop and any(isinstance(inner, ast.Lambda | ast.FunctionDef) for inner in ast.walk(node))


def _is_negative_power(node: ast.AST) -> bool:
    is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
    return is_power and bool(re.search(r"\*\* \(?-\d+\)?$", ast.unparse(node)))


def _needs_float64(node: ast.AST) -> bool:
    """A constant that float32 cannot hold, or cannot add to 1."""
    if not (isinstance(node, ast.Constant) and isinstance(node.value, float)):
        return False
    return float(f"{node.value:.7g}") != node.value or not (node.value == 0 or 1e-7 < abs(node.value) < 1e7)


FROZEN_RULES: list[Rule] = [
    (
        _match_call(r"\brandom\b|\brng\b|\btime\b|^(uniform|randint|choice|shuffle|gauss)$"),
        "Python and NumPy calls run once, while the net is compiled; draw with ops.rand or ops.randn, or "
        "pass the value in as a tensor",
    )
]
_ATTRIBUTE: Rule = (
    _match_store(ast.Attribute),
    "graph mode may freeze an attribute that `construct` sets, and no gradient flows through one; keep state "
    "in a Parameter and update it with ops.assign",
)
_HOST_CALL: Rule = (
    _match_call(r"\.(asnumpy|numpy|item|tolist)$|^(np|numpy|math)\.|^(float|int)$"),
    "this runs in Python, outside the graph, where values may be frozen and gradients stop; use ops",
)
OUTPUT_RULES: list[Rule] = [
    (lambda node: isinstance(node, ast.Global), "a global is read once, while compiling; use a Parameter"),
    (
        _match_call(r"\.(append|extend|insert|pop|update|clear|reverse|setdefault)$"),
        "graph mode may not show a change to a list or dict through another name, or at the next call; "
        "build a new one and return it",
    ),
    _ATTRIBUTE,
    (
        _match_store(ast.Subscript),
        "in graph mode, assigning to an item makes a new tensor, list or dict, and other names keep the old "
        "one; use the name that was assigned to, or return it",
    ),
    (
        _is_closure_in_loop,
        "graph mode binds a loop's variable when the function is made, and Python when it is called",
    ),
    *FROZEN_RULES,
    (_match_call(r"\.[a-z]\w*[a-z]_$"), "an in-place operator may not reach other names; use its result"),
    (_match_call(r"get_context$|^(type|hasattr|id)$"), "this may be answered differently while compiling"),
    (_is_negative_power, "in graph mode an integer to a negative power is 0; make the base a float"),
    _HOST_CALL,
    (_needs_float64, "graph mode computes with Python's floats in 32 bits; compute the value in __init__"),
    (lambda node: isinstance(node, ast.AugAssign), "the modes may differ in whether other names see this"),
]
_OBJECT: Rule = (
    _match_call(r"^[A-Z]\w*$"),
    "no gradient flows through a dataclass, namedtuple or other object "
    "that `construct` makes; use a tuple or a dict",
)
GRADIENT_RULES: list[Rule] = [_ATTRIBUTE, _HOST_CALL, _OBJECT, *OUTPUT_RULES]


def find_likely_cause(code: Sequence[CodeType], rules: Sequence[Rule]) -> tuple[SourceLocation, str] | None:
    """The first line that the first matching rule finds, with the rule's hint."""
    nodes = list(list_nodes(code))
    return next(
        ((location, hint) for matches, hint in rules for location, node in nodes if matches(node)), None
    )


def overrides_gradients(code: Sequence[CodeType]) -> bool:
    is_override = _match_call(r"(no_grad|stop_gradient|detach|asnumpy|item)$")
    return any(is_override(node) for _, node in list_nodes(code))


def find_syntax(code: Sequence[CodeType], name: str) -> SourceLocation | None:
    return next((location for location, node in list_nodes(code) if type(node).__name__ == name), None)


def explain_argument_count(location: SourceLocation | None) -> str:
    """The hint for a call with the wrong number of arguments, from the definition at `location`."""
    definition = _index_definitions(location.file).get(location.line) if location else None
    if definition and "classmethod" in map(ast.unparse, definition.decorator_list):
        return "graph mode does not pass `cls` to a classmethod; make it a staticmethod that names the class"
    names = [argument.arg for argument in definition.args.args] if definition else []
    if definition and definition.name == "construct" and names[:1] != ["self"]:
        return "the first parameter of `construct` must be named `self`"
    return "graph mode checks the arguments of every call, in each branch that depends on a tensor"


def find_definition(code: CodeType) -> ast.FunctionDef | None:
    return _index_definitions(code.co_filename).get(code.co_firstlineno)


def list_nodes(code: Sequence[CodeType]) -> Iterator[tuple[SourceLocation, ast.AST]]:
    for function_code in code:
        definition = find_definition(function_code)
        nodes = ast.walk(definition) if definition else ()
        lines = [(line, node) for node in nodes if (line := getattr(node, "lineno", 0))]
        for line, node in sorted(lines, key=lambda item: item[0]):
            yield get_location(function_code.co_filename, line), node


@cache_source_data
def _index_definitions(file: str) -> dict[int, ast.FunctionDef]:
    """By the line of `def`, and by that of each decorator."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    definitions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {
        line: node
        for node in definitions
        for line in (node.lineno, *(item.lineno for item in node.decorator_list))
    }
