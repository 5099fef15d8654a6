"""What can be read from a layer's Python object and source code, in either framework."""

import inspect
import itertools
import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any
from unittest import mock

from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.trace import RANDOM_VALUES, CallSite, Layer, get_attribute_name
from tierkit.models.source_locations import (
    SourceLocation,
    cache_source_data,
    get_location,
    get_user_code,
    is_user_file,
)

DefinitionSources = IdentityMap[tuple[CallSite, ...]]
_MAX_STACK_DEPTH = 6


@contextmanager
def record_definition_sources(layer_type: Any, sources: DefinitionSources) -> Iterator[None]:
    """Record the user's calls that construct each instance of `layer_type`."""
    original_init = layer_type.__init__

    def initialize_layer(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        sources[self] = tuple(itertools.islice(_list_call_sites(self), _MAX_STACK_DEPTH))

    with mock.patch.object(layer_type, "__init__", initialize_layer):
        yield


def _list_call_sites(layer: Any) -> Iterator[CallSite]:
    parameters = _list_parameters(inspect.unwrap(type(layer).__init__).__code__)
    is_in_comprehension = False  # whose frame is part of the next one
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if is_user_file(code.co_filename) and not (
            code.co_argcount and frame.f_locals.get(code.co_varnames[0]) is layer
        ):
            if not is_in_comprehension:
                yield CallSite(code.co_filename, line, _find_call_end(code, frame.f_lasti), parameters)
            parameters, is_in_comprehension = _list_parameters(code), code.co_varnames[:1] == (".0",)


def _list_parameters(code: CodeType) -> tuple[str, ...]:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return names[1:] if names[:1] in (("self",), ("cls",)) else names


@cache_source_data
def _find_call_end(code: Any, offset: int) -> tuple[int, int] | None:
    positions = code.co_positions() if hasattr(code, "co_positions") else ()
    return next((position[1::2] for position in itertools.islice(positions, offset // 2, None)), None)


def describe_layer(
    layer: Any,
    forward: Any,
    kind: str,
    path: str,
    parent_path: str | None,
    parent: Any,
    sources: DefinitionSources,
) -> Layer:
    """`forward` is the class's `forward` or `construct`. The caller adds the weights."""
    codes = map(get_user_code, [forward, *filter(inspect.isfunction, vars(layer).values())])
    files = tuple(dict.fromkeys(code.co_filename for code in codes if code))
    layer_type: type = type(layer)
    stack = sources.get(layer) or ()
    return Layer(
        path,
        layer_type.__name__,
        kind,
        parent_path,
        definition_source=get_location(stack[0].file, stack[0].line)
        if stack
        else (find_assignment(parent, get_attribute_name(path)) if path else None),
        construction_stack=stack,
        return_source=find_return_source(forward),
        files=files,
    )


def get_numeric_attributes(layer: Any, ignored_names: Collection[str]) -> dict[str, Any]:
    """The attributes of a custom layer that may be its settings."""
    return {
        name: value
        for name, value in vars(layer).items()
        if type(value) in (int, float, bool) and name not in ignored_names and not name.startswith("_")
    }


def list_source_lines(function: Any) -> list[SourceLocation]:
    """Empty for a function that is not the user's."""
    code = get_user_code(function)
    return _list_code_lines(code) if code else []


def find_return_source(function: Any) -> SourceLocation | None:
    lines = list_source_lines(function)[::-1]
    return next((line for line in lines if line.code.startswith("return")), next(iter(lines), None))


@cache_source_data
def _list_code_lines(code: CodeType) -> list[SourceLocation]:
    return [
        get_location(code.co_filename, line)
        for line in sorted({line for *_, line in code.co_lines() if line})
    ]


def find_assignment(layer: Any, attribute: str) -> SourceLocation | None:
    """The last line of the layer's constructors that assigns or registers `attribute`, or writes into it."""
    pattern = re.compile(
        rf"\.{re.escape(attribute)}(\.data|\[.*\])* =|register_\w+\(\s*[\"']{re.escape(attribute)}[\"']"
    )
    lines = [
        line
        for base in reversed(type(layer).__mro__)
        for line in list_source_lines(vars(base).get("__init__"))
    ]
    return next((line for line in reversed(lines) if pattern.search(line.code)), None)


def describe_initial_value(array: Any) -> str:
    """For `Weight.initial_value`."""
    values = array.reshape(-1)
    if not values.size:
        return ""
    is_uniform = values[0] == values[-1] and (values == values[0]).all()
    return f"{float(values[0]):.3g}" if is_uniform else RANDOM_VALUES
