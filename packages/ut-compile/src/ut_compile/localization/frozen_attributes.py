"""Attributes that compiled code reads and that a method assigns later, as a `set_temperature` does."""

import ast
from collections.abc import Iterator
from types import CodeType
from typing import Any

import mindspore as ms
from mindspore import nn

from tierkit.models.source_locations import SourceLocation, get_user_code
from ut_compile.execution.arguments import Arguments, is_float
from ut_compile.execution.code_trace import CodeTrace
from ut_compile.execution.runner import CallError, CellRunner, RunRecord
from ut_compile.localization.source_rules import list_nodes
from ut_compile.numerics.values import find_differences
from ut_compile.schema.report import Finding

_HINT = "keep the value in a Parameter (requires_grad=False) and update that, or pass it as a tensor argument"


def find_frozen_attributes(
    runner: CellRunner, trace: CodeTrace, reference: RunRecord
) -> Iterator[tuple[nn.Cell, Finding]]:
    """`runner` holds the compiled graph. Each candidate is confirmed by assigning another value."""
    classes = dict.fromkeys(map(type, runner.start.cells))
    stores = [store for cell_class in classes for store in _list_later_stores(cell_class)]
    tried = set()
    for cell, code in trace.methods.items() if stores else ():
        reads = {
            name: location for name, is_self, location in _list_attributes(list(code), ast.Load) if is_self
        }
        for owner, name, method, store in stores:
            is_candidate = name in reads and isinstance(cell, owner) and method not in code
            if not is_candidate or (type(cell), name) in tried:
                continue
            tried.add((type(cell), name))
            if _is_frozen(runner, cell, name, reference):
                reason = (
                    f"{method.co_name} assigns {name} ({store}), and the compiled graph keeps the old value"
                )
                read = reads[name]
                yield cell, Finding(
                    "frozen_attribute", runner.watchdog.phase, reason,
                    file=read.file, line=read.line, code=read.code, hint=_HINT,
                )  # fmt: skip


def _list_later_stores(cell_class: type) -> Iterator[tuple[type, str, CodeType, SourceLocation]]:
    """The class that an assigned attribute belongs to, its name, and the method and line that assign it."""
    methods = {
        name: code
        for base in reversed(cell_class.__mro__)
        for name, member in vars(base).items()
        if (code := get_user_code(member.fset if isinstance(member, property) else member))
    }
    # `set_train` also selects another graph. A setter may be called by the constructor and again later.
    excluded, pending = set(), ["__init__", "construct", "set_train"]
    while pending:
        if (name := pending.pop()) in methods and name not in excluded:
            excluded.add(name)
            pending += (
                other for other in methods[name].co_names if not other.startswith(("set_", "update_"))
            )
    for method in (code for name, code in methods.items() if name not in excluded):
        for name, is_self, location in _list_attributes([method], ast.Store):
            yield cell_class if is_self else nn.Cell, name, method, location


def _list_attributes(code: list[CodeType], context: type) -> Iterator[tuple[str, bool, SourceLocation]]:
    for location, node in list_nodes(code):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, context):
            yield node.attr, ast.unparse(node.value) == "self", location


def _is_frozen(runner: CellRunner, cell: nn.Cell, name: str, reference: RunRecord) -> bool:
    runner.start.restore_state()
    if (new_value := _derive_other_value(getattr(cell, name, None))) is None:
        return False

    def assign_attribute(calls_arguments: list[Arguments]) -> list[Arguments]:
        setattr(cell, name, new_value)
        return calls_arguments[:1]

    try:
        eager, compiled = (runner.run(mode, modify_run=assign_attribute) for mode in ("pynative", "graph"))
    except CallError:  # not a valid value
        return False
    expected = {key: value for key, value in eager.values.items() if key.part == "outputs"}
    return not any(compiled.compiled) and all(
        find_differences(
            {key: run.values[key] for key in expected if key in run.values}, expected, runner.precision
        )
        for run in (reference, compiled)
    )


def _derive_other_value(value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    is_plain_tensor = is_float(value) and not isinstance(value, ms.Parameter)
    return value / 2 + 0.125 if isinstance(value, float) or is_plain_tensor else None
