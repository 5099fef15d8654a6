"""Mutants of the architectures' MindSpore source, and a plain run that says which of them differ."""

import ast
import contextlib
import copy
import runpy
import subprocess
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_SOURCE = (
    Path(__file__)
    .with_name("architectures.py")
    .read_text()
    .replace("pytorch_api", "mindspore_api")
    .replace("def forward", "def construct")
)
_OPERATORS = {
    ast.Add: [ast.Sub, ast.Mult, ast.Div],
    ast.Sub: [ast.Add, ast.Mult],
    ast.Mult: [ast.Add, ast.Sub, ast.Div],
    ast.Div: [ast.Mult, ast.Add],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.GtE: [ast.Gt, ast.Lt],
}
_FUNCTIONS = {
    **{
        "relu": ["gelu", "tanh"],
        "gelu": ["relu", "tanh"],
        "sigmoid": ["tanh", "relu"],
        "tanh": ["sigmoid", "gelu"],
    },
    **{"mean": ["sum"], "sum": ["mean"], "cos": ["sin"], "sin": ["cos"], "sqrt": ["abs"], "exp": ["abs"]},
}
_INPUT_SCALES, _WEIGHT_SEEDS, _MIN_DIFFERENCE = (1, 1e-2, 1e-3, 30), (0, 1), 1e-3


@dataclass(frozen=True)
class Mutant:
    architecture: str
    line: int
    code: str
    """What replaces that line; empty for the correct port."""
    source: str = field(default="", repr=False)
    """The whole file, if it is not the original."""

    def write_source(self, directory: Path) -> Path:
        lines = (self.source or _SOURCE).splitlines()
        if self.code:
            indent = lines[self.line - 1].removesuffix(lines[self.line - 1].lstrip())
            lines[self.line - 1] = indent + self.code
        path = directory / f"mutant_{zlib.crc32(str(lines).encode())}.py"
        path.write_text("\n".join(lines))
        return path

    def apply_patch(self, diff: str, directory: Path) -> "Mutant | None":
        """None if the patch changes another file than the mutated one."""
        path = self.write_source(directory)
        status = subprocess.run(
            ["git", "apply"], input=diff, text=True, cwd=directory, check=False
        ).returncode
        return None if status else Mutant(self.architecture, 0, "", path.read_text())

    def build_net(self, directory: Path) -> Any:
        return runpy.run_path(str(self.write_source(directory)))[self.architecture]()


def list_architectures() -> list[str]:
    return [node.name for node in ast.parse(_SOURCE).body if isinstance(node, ast.ClassDef)]


def list_mutants() -> list[Mutant]:
    mutants = []
    for definition in (node for node in ast.parse(_SOURCE).body if isinstance(node, ast.ClassDef)):
        for method in (node for node in definition.body if isinstance(node, ast.FunctionDef)):
            variables = sorted(
                {
                    node.id
                    for node in ast.walk(method)
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
                }
                | {argument.arg for argument in method.args.args[1:]}
            )
            for statement in (node for node in ast.walk(method) if isinstance(node, ast.Assign | ast.Return)):
                codes = dict.fromkeys(["pass", *_mutate_statement(statement, variables)])
                mutants += [Mutant(definition.name, statement.lineno, code) for code in codes]
    return mutants


def _mutate_statement(statement: ast.stmt, variables: list[str]) -> Iterator[str]:
    for index, node in enumerate(ast.walk(statement)):
        for changes in _list_changes(node, variables):
            mutated = copy.deepcopy(statement)
            vars(list(ast.walk(mutated))[index]).update(changes)
            yield ast.unparse(mutated)


def _list_changes(node: ast.AST, variables: list[str]) -> list[dict[str, Any]]:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return [{"value": other} for other in (value + 1, value - 1, value * 2, -value) if other != value]
        case ast.Constant(value=float(value)):
            return [{"value": value * factor} for factor in (0, 0.1, 0.5, 1.1, 10, -1)]
        case ast.BinOp(op=operator, left=left, right=right):
            operators = [{"op": other()} for other in _OPERATORS.get(type(operator), [])]
            return [*operators, {"left": right, "right": left}]
        case ast.Compare(ops=[operator]):
            return [{"ops": [other()]} for other in _OPERATORS[type(operator)]]
        case ast.Attribute(attr=name):
            return [{"attr": other} for other in _FUNCTIONS.get(name, [])]
        case ast.Name(id=name, ctx=ast.Load()) if name in variables:
            return [{"id": other} for other in variables if other != name]
    return []


def run_plainly(mutant: Mutant, directory: Path) -> list[list[Any] | None] | None:
    """The outputs for many inputs and two sets of weights, or None if it does not run on its usual shapes."""
    import mindspore as ms

    results: list[list[Any] | None] = []
    with contextlib.suppress(Exception):
        net = mutant.build_net(directory)
        for seed in _WEIGHT_SEEDS:
            for name, parameter in net.parameters_and_names():
                values = (
                    np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(parameter.shape)
                    * 0.3
                )
                parameter.set_data(ms.Tensor(np.exp(values) if "variance" in name else values, ms.float32))
            for shapes in _list_shapes(net.shapes):
                results += [_call_net(net, shapes, scale) for scale in _INPUT_SCALES]
                if results[0] is None:
                    return None
    return results or None


def _list_shapes(shapes: tuple[tuple[int, ...], ...]) -> list[list[tuple[int, ...]]]:
    other = [(3, 20, *shape[2:]) if len(shape) == 3 else (3, *shape[1:]) for shape in shapes]
    return [list(shapes), [(*shape[:2], 7, 10) if len(shape) == 4 else shape for shape in other]]


def _call_net(net: Any, shapes: list[tuple[int, ...]], scale: float) -> list[Any] | None:
    import mindspore as ms

    from tierkit.mindspore_support.private_api import discard_pending_errors

    generator = np.random.default_rng(7)
    try:
        result = net(*(ms.Tensor(generator.standard_normal(shape) * scale, ms.float32) for shape in shapes))
        return [tensor.asnumpy().copy() for tensor in (result if isinstance(result, tuple) else [result])]
    except Exception:
        discard_pending_errors()
        return None


def differ_in_plain_runs(actual: list[Any], expected: list[Any]) -> bool:
    for actual_outputs, expected_outputs in zip(actual, expected, strict=True):
        for one, other in zip(actual_outputs or (), expected_outputs or (), strict=False):
            is_close = (
                one.shape == other.shape
                and np.abs(one - other).max() <= _MIN_DIFFERENCE * np.abs(other).max()
            )
            if np.isfinite(other).all() and not is_close:
                return True
    return False
