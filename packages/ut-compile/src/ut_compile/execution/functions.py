"""A plain or `@jit` function as a cell, so that it is checked as a net is."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
from mindspore import nn

from tierkit.models.source_locations import is_user_file


class FunctionCell(nn.Cell):
    """The cells and parameters that the function refers to are registered, so that they are restored and
    their gradients compared."""

    def __init__(self, function: Callable[..., Any]):
        super().__init__(auto_prefix=False)
        self.function = function
        for name, value in _find_references("self", function, set()):
            setattr(self, f"{name}_" if hasattr(self, name) else name, value)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def get_model_name(net: Any) -> str:
    target = net.function if isinstance(net, FunctionCell) else net
    return getattr(target, "__name__", type(target).__name__)


def _find_references(name: str, value: Any, visited: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in visited:
        return
    visited.add(id(value))
    references: dict[str, Any] = {}
    if isinstance(value, nn.Cell | ms.Parameter):
        yield name, value
    elif isinstance(value, functools.partial):
        references = {name: value.func, **{f"argument{n}": item for n, item in enumerate(value.args)}}
        references |= value.keywords
    elif inspect.ismethod(value):
        references = {"model": value.__self__, name: value.__func__}
    elif inspect.isfunction(value):
        # A wrapper of MindSpore's holds the user's function in its closure.
        variables = inspect.getclosurevars(value)
        references = {
            **variables.nonlocals,
            **(variables.globals if is_user_file(value.__code__.co_filename) else {}),
        }
    for reference_name, reference in references.items():
        yield from _find_references(reference_name, reference, visited)
