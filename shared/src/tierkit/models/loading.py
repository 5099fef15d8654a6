"""Building a user's net from `file.py`, `file.py:Name` or `package.module:factory`."""

import ast
import importlib
import importlib.util
import inspect
import json
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from tierkit.errors import InputError
from tierkit.models.source_locations import describe_error
from tierkit.system.files import StrPath
from tierkit.system.suggestions import format_suggestion

DEFAULT_NAME = "TestNet"


@dataclass(frozen=True)
class NetSpec:
    """Where a net is defined and what its constructor gets; plain data, so a worker can be sent it."""

    source: str
    name: str = DEFAULT_NAME
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")

    def __str__(self) -> str:
        return f"{self.source}:{self.name}"


def parse_net(text: StrPath, arguments: str | None = None) -> NetSpec:
    """Read a net's name and its constructor arguments (`10, act='relu'`, or a JSON object).

    Nothing is imported. A file's path is made absolute, and must exist.
    """
    source, colon, name = str(text).strip().rpartition(":")
    if not colon or not name.isidentifier():
        source, name = str(text).strip(), DEFAULT_NAME
    if source.endswith(".py"):
        path = Path(source).expanduser().absolute()
        if not path.is_file():
            siblings = (sibling.name for sibling in path.parent.glob("*.py"))
            raise InputError(f"no such file: {source}{format_suggestion(path.name, siblings)}")
        source = str(path)
    elif not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"{str(text)!r} is not file.py, file.py:Name or package.module:factory")
    return NetSpec(source, name, *parse_arguments(arguments or ""))


def load_net(spec: NetSpec, *, accepts_function: bool = False) -> Any:
    """Import the net's module and build the net. An error in the user's code names the user's line.

    With `accepts_function`, a function that needs arguments and is given none is the net, not its factory.
    """
    try:
        module = _import_module(spec)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {spec.source}: {describe_error(error)}") from error
    if not hasattr(module, spec.name):
        local_names = [
            name for name, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__
        ]
        hint = (
            f"; it defines {', '.join(local_names)} (choose one with {Path(spec.source).name}:Name)"
            if local_names
            else ""
        )
        raise InputError(f"{spec.source} defines no {spec.name}{hint}")
    target = getattr(module, spec.name)
    if not isinstance(target, type) and (hasattr(target, "construct") or hasattr(target, "forward")):
        return target  # already built
    if accepts_function and inspect.isfunction(target) and not (spec.args or spec.kwargs):
        try:
            inspect.signature(target).bind()
        except TypeError:
            return target
    try:
        return target(*spec.args, **spec.kwargs)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot build {spec}: {describe_error(error)}") from error


def _import_module(spec: NetSpec) -> ModuleType:
    directory = str(Path(spec.source).parent if spec.is_file else Path.cwd())
    if directory not in sys.path:
        sys.path.insert(0, directory)
    if not spec.is_file:
        return importlib.import_module(spec.source)
    # The name depends on the whole path, so that two files called net.py can both be loaded. Graph mode
    # finds a net's source through sys.modules.
    name = f"{Path(spec.source).stem.replace('.', '_')}_{zlib.crc32(spec.source.encode()):08x}"
    module_spec = importlib.util.spec_from_file_location(name, spec.source)
    assert module_spec is not None
    assert module_spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


def parse_arguments(text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    text = text.strip()
    try:
        if text.startswith("{"):
            return (), dict(json.loads(text) if '"' in text else ast.literal_eval(text))
        call = ast.parse(f"f({text})", mode="eval").body
        if not isinstance(call, ast.Call) or any(keyword.arg is None for keyword in call.keywords):
            raise ValueError(text)
        kwargs = {str(keyword.arg): _parse_literal(keyword.value) for keyword in call.keywords}
        return tuple(_parse_literal(node) for node in call.args), kwargs
    except (ValueError, SyntaxError, TypeError):
        raise InputError(
            f"cannot read the constructor arguments {text!r}: give literals, such as \"10, act='relu'\""
        ) from None


def _parse_literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):  # the shell has removed the quotes of act='relu'
        return {"true": True, "false": False, "null": None, "none": None}.get(node.id.lower(), node.id)
    return ast.literal_eval(node)
