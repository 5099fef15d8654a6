"""Replacement of MindSpore's random operators with deterministic stubs."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from mindspore import mint, ops

DROPOUT_PRIMITIVES = (ops.Dropout, ops.Dropout2D, ops.Dropout3D)
DROPOUT_FUNCTIONS = (ops.dropout, ops.dropout1d, ops.dropout2d, ops.dropout3d, mint.nn.functional.dropout)


@contextlib.contextmanager
def replace_functions(stubs: Mapping[Callable[..., Any], Callable[..., Any]]) -> Iterator[None]:
    """Replace each function in every module that binds it, as `from mindspore.ops import dropout` does."""
    stubs_by_id = {id(function): stub for function, stub in stubs.items()}
    # mint exports `dropout_ext` as `dropout`.
    names = {name for function in stubs for name in (function.__name__, function.__name__.split("_ext")[0])}
    with contextlib.ExitStack() as stack:
        for module in list(sys.modules.values()):
            namespace = getattr(module, "__dict__", {})
            for name in names & namespace.keys():
                if stub := stubs_by_id.get(id(namespace[name])):
                    stack.enter_context(mock.patch.object(module, name, stub))
        yield
