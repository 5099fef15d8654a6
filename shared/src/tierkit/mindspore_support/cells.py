"""Traversal of a model's cells, and interception of their calls."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from mindspore import nn

from tierkit.mindspore_support import private_api
from tierkit.models.source_locations import get_user_code

CallHandler = Callable[[Callable[..., Any], nn.Cell, tuple[Any, ...], dict[str, Any]], Any]
"""Gets the original `Cell.__call__`, the cell, and the call's args and kwargs."""


class CellEntry(NamedTuple):
    path: str
    parent_path: str | None
    cell: nn.Cell
    is_unregistered: bool = False
    """The parent holds it in a plain list, tuple or dict, where MindSpore does not see it."""


def list_cells(net: nn.Cell) -> list[CellEntry]:
    """Each cell once, parents first: the registered cells, then those in plain containers."""
    entries: dict[int, CellEntry] = {}

    def add_subtree(entry: CellEntry) -> None:
        if entries.setdefault(id(entry.cell), entry) is entry:
            pending.append(entry)
            for name, child in private_api.get_child_cells(entry.cell).items():
                add_subtree(CellEntry(f"{entry.path}.{name}".lstrip("."), entry.path, child))

    pending: list[CellEntry] = []
    add_subtree(CellEntry("", None, net))
    for path, _, cell, _ in pending:  # grows during the loop
        if get_user_code(type(cell).construct):
            ignored_names = private_api.get_cell_attribute_names()
            attributes = {name: value for name, value in vars(cell).items() if name not in ignored_names}
            for child_path, child in _find_contained_cells(attributes, path):
                add_subtree(CellEntry(child_path, path, child, is_unregistered=True))
    return list(entries.values())


def _find_contained_cells(value: Any, path: str) -> Iterator[tuple[str, nn.Cell]]:
    if isinstance(value, nn.Cell):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        # dict.items, because a subclass may build its values on access
        for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
            yield from _find_contained_cells(item, f"{path}.{key}".lstrip("."))


@contextlib.contextmanager
def intercept_cell_calls(handle_call: CallHandler) -> Iterator[None]:
    """Route this thread's calls of cells to `handle_call`.

    Unlike hooks, this leaves the model unchanged, reaches unregistered cells and cells with a `bprop`, and
    lets the handler repeat or replace a call.
    """
    original_call, thread_id = nn.Cell.__call__, threading.get_ident()

    def call_cell(cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id:
            return original_call(cell, *args, **kwargs)
        return handle_call(original_call, cell, args, kwargs)

    with mock.patch.object(nn.Cell, "__call__", call_cell):
        yield


@contextlib.contextmanager
def disable_jit() -> Iterator[None]:
    """Run `@ms.jit` functions as Python, since calls inside compiled code cannot be intercepted."""
    with mock.patch.dict(os.environ, MS_JIT="0"), private_api.disable_bytecode_capture():
        yield
