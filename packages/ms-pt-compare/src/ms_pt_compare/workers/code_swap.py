"""Replacement of a loaded module's function bodies, for a package that takes seconds to import again."""

import ast
import functools
import gc
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType


def swap_code(path: str, old_source: bytes, new_source: bytes) -> bool:
    """Give the live functions of `old_source` the code of `new_source`. Return False, with nothing changed,
    if that would differ from an import of `new_source`."""
    try:
        if _dump_outline(old_source) != _dump_outline(new_source):
            return False
        old_codes, new_codes = (
            _list_functions(compile(source, path, "exec", dont_inherit=True))
            for source in (old_source, new_source)
        )
        replacements = {old: new for old, new in zip(old_codes, new_codes, strict=True) if old != new}
    except SyntaxError:
        return False
    functions = [
        item
        for item in gc.get_objects()
        if type(item) is FunctionType and item.__code__.co_filename == path and item.__code__ in replacements
    ]
    # A function that has only moved may be dead. One that was edited must be found.
    edited_codes = {old for old, new in replacements.items() if old.co_code != new.co_code}
    if not edited_codes <= {function.__code__ for function in functions} or any(
        old.co_freevars != new.co_freevars for old, new in replacements.items()
    ):
        return False
    for function in functions:
        function.__code__ = replacements[function.__code__]
    return True


@functools.lru_cache(maxsize=4)
def _dump_outline(source: bytes) -> str:
    """The syntax tree without the bodies of its functions."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = []
    return ast.dump(tree)


def _list_functions(code: CodeType) -> Iterator[CodeType]:
    """Those of a module and its classes. A nested function is a constant of its parent."""
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from [item] if item.co_flags & inspect.CO_OPTIMIZED else _list_functions(item)
