"""PyTorch expressions as MindSpore code, in the API family and the names that the port uses."""

import ast
import builtins
import copy
from collections.abc import Mapping
from typing import Any

from ms_pt_compare.layers.operator_differences import OPERATOR_DIFFERENCES
from ms_pt_compare.patching.edits import IMPORTS
from ms_pt_compare.patching.source_file import get_self_attribute, list_assigned_names
from ms_pt_compare.patching.terms import FunctionTerms, get_root_name, split_call
from ms_pt_compare.schema.fixes import format_literal

# For what `ops` only spells differently: PyTorch's parameters, and the code. `shape` collects `*args`.
_SPELLINGS = {
    "transpose": ("x, dim0, dim1", "x.swapaxes(dim0, dim1)"),
    "contiguous": ("x", "x"),
    "size": ("x, dim", "x.shape[dim]"),
    "view": ("x, *shape", "x.reshape(shape)"),
    "expand": ("x, *shape", "x.broadcast_to(shape)"),
    "detach": ("x", "ops.stop_gradient(x)"),
    "type": ("x, dtype", "x.astype(dtype)"),
    "zeros": ("*shape", "ops.zeros(shape)"),
    "ones": ("*shape", "ops.ones(shape)"),
    "tensor": ("data", "ms.Tensor(data)"),
    "softmax": ("x, dim", "ops.softmax(x, dim)"),
    "log_softmax": ("x, dim", "ops.log_softmax(x, dim)"),
    "mean": ("x, dim, keepdim=False", "x.mean(dim, keepdim)"),
    "Parameter": ("data", "ms.Parameter(data)"),
}
_TEMPLATES = _SPELLINGS | {
    name: (item.parameters, item.code) for name, item in OPERATOR_DIFFERENCES.items() if item.code
}
_OPS_WITH_DIM = ("sum", "unsqueeze", "argmax", "unbind")  # the other functions of `ops` call it `axis`
_MAX_INLINED_NODE_COUNT = 200


class TranslationError(Exception):
    """The expression uses something that the port does not have."""


class Translator:
    def __init__(
        self,
        target: FunctionTerms,
        reference: FunctionTerms,
        renames: Mapping[str, str],
        attributes: Mapping[str, str],
    ):
        """`attributes` has the code for each attribute of the reference's `self` that the port can
        provide."""
        self._target, self._reference, self._renames, self._attributes = (
            target,
            reference,
            renames,
            attributes,
        )
        self._names = {*list_assigned_names(target.function), *target.file.global_names, *dir(builtins)}
        self._uses_mint = any(get_root_name(node) == "mint" for node in ast.walk(target.function))

    def translate_node(self, node: ast.AST, known_code: Mapping[int, ast.AST]) -> str:
        """`known_code` has the port's own code for terms of the reference, by key."""
        self._known_code, self._node_count = known_code, 0
        self._bound_names = list_assigned_names(node) if isinstance(node, ast.expr) else set()
        return ast.unparse(ast.fix_missing_locations(self._translate(node)))

    def _translate(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self._translate, node))
        if not isinstance(node, ast.AST):
            return node
        self._node_count += 1
        if self._node_count > _MAX_INLINED_NODE_COUNT:
            raise TranslationError
        term = self._reference.terms.get(node)
        if term and term.key in self._known_code and not isinstance(node, ast.keyword):
            return _LiteralFormatter().visit(copy.deepcopy(self._known_code[term.key]))
        if term and term.variable is node:
            if not isinstance(term.node, ast.expr):
                raise TranslationError
            return self._translate(term.node)
        match node:
            case ast.Constant():
                return _LiteralFormatter().visit(node)
            case ast.Name(id=name):
                return self._translate_name(self._renames.get(name, name), node)
            case ast.Attribute(attr=name) if get_self_attribute(node):
                if name not in self._attributes:
                    raise TranslationError
                return _parse_expression(self._attributes[name])
            case ast.Attribute(attr=name) if self._is_from_torch(node):
                return _parse_expression(f"ms.{name}")  # a dtype
            case ast.Call() if (
                self._is_from_torch(node.func) or get_root_name(node.func) not in self._reference.file.imports
            ):
                return self._translate_call(node)
        return self._translate_fields(node)

    def _translate_fields(self, node: ast.AST) -> Any:
        return type(node)(**{name: self._translate(value) for name, value in ast.iter_fields(node)})

    def _translate_name(self, name: str, node: ast.Name) -> ast.Name:
        if isinstance(node.ctx, ast.Load) and name not in {*self._names, *self._bound_names, *IMPORTS}:
            raise TranslationError
        return ast.Name(name)

    def _is_from_torch(self, node: ast.AST) -> bool:
        return self._reference.file.imports.get(get_root_name(node), "").partition(".")[0] == "torch"

    def _translate_call(self, call: ast.Call) -> ast.AST:
        (name, operands), is_function = split_call(self._reference.file, call), self._is_from_torch(call.func)
        if not is_function and (name == "call" or isinstance(call.func, ast.Name)):
            return self._translate_fields(call)
        operands = self._translate(operands)
        keywords = self._translate([item for item in call.keywords if item.arg not in ("device", "inplace")])
        is_mint_function = self._uses_mint and is_function and name not in ("tensor", "Parameter")
        if name in _TEMPLATES and not is_mint_function and (code := _fill_template(name, operands, keywords)):
            return code
        if not is_function:
            return ast.Call(ast.Attribute(operands[0], name), operands[1:], keywords)
        if name[0].isupper():  # a layer is built from its settings instead
            raise TranslationError
        if self._uses_mint:
            is_functional = ast.unparse(call.func).rpartition(".")[0] != "torch"
            function = f"mint.nn.functional.{name}" if is_functional else f"mint.{name}"
        else:
            function = f"ops.{name}"
            for keyword in keywords:
                keyword.arg = "axis" if keyword.arg == "dim" and name not in _OPS_WITH_DIM else keyword.arg
        return ast.Call(_parse_expression(function), operands, keywords)


def _fill_template(name: str, operands: list[ast.expr], keywords: list[ast.keyword]) -> ast.AST | None:
    """None if the arguments do not fit the template's parameters."""
    parameters, code = _TEMPLATES[name]
    signature = vars(_parse_expression(f"lambda {parameters}: 0"))["args"]
    names = [parameter.arg for parameter in signature.args]
    values = dict(zip(reversed(names), reversed(signature.defaults), strict=False))
    values |= dict(zip(names, operands, strict=False)) | {item.arg: item.value for item in keywords}
    rest = operands[len(names) :]
    if values.keys() != set(names) or bool(rest) != bool(signature.vararg):
        return None
    if rest:
        is_sequence = len(rest) == 1 and not isinstance(rest[0], ast.Constant | ast.Starred)
        values[signature.vararg.arg] = rest[0] if is_sequence else ast.Tuple(rest)
    return _NameReplacer(values).visit(_parse_expression(code))


def _parse_expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


class _NameReplacer(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, ast.AST]):
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._values.get(node.id, node)


class _LiteralFormatter(ast.NodeTransformer):
    """The unparser would write 1e-06 and single quotes."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        is_exact_float = isinstance(node.value, float) and float(format_literal(node.value)) == node.value
        is_word = isinstance(node.value, str) and node.value.isidentifier()
        return ast.Name(format_literal(node.value)) if is_exact_float or is_word else node
