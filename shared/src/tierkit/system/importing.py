"""Lazy imports, and commands that run a module as a program. It needs only the standard library."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

# `python -m` would let a random.py or a numpy.py in the current directory shadow the real one.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def create_lazy_getattr(package: str, **names_by_module: list[str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each name's module on first use: frameworks take seconds."""
    modules_by_name = {name: module for module, names in names_by_module.items() for name in names}

    def get_attribute(name: str) -> Any:
        if name in modules_by_name:
            return getattr(importlib.import_module(f"{package}.{modules_by_name[name]}"), name)
        if name in names_by_module:
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get_attribute


def build_module_command(module: str, *arguments: Any, python: str = sys.executable) -> list[str]:
    """The command that runs a module as a program, with unbuffered output."""
    return [python, "-u", "-c", _RUN_MODULE, module, *map(str, arguments)]
