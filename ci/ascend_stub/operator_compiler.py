"""CANN's Python packages, which are installed under each of their names. Any attribute or submodule
exists."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

version = SimpleNamespace(version="9.1.0")
sys_version = SimpleNamespace(__sys_version__=version.version)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()


class _SubmoduleImporter:
    def find_spec(self, name: str, *_arguments: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.startswith(f"{__name__}.") else None

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_SubmoduleImporter())
