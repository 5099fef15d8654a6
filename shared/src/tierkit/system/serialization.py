"""Conversion of dataclasses to and from JSON types, for messages between processes and for stored files.

A field's name is its key unless it declares another with `map_field`. Unknown keys are an error, so a
renamed field cannot silently fall back to its default.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

from cattrs import Converter
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

_T = TypeVar("_T")
_converter = Converter(detailed_validation=False)


def map_field(key: str | None, **field_options: Any) -> Any:
    """A dataclass field that is stored under `key`, or is not stored if `key` is None."""
    return dataclasses.field(metadata={"key": key}, **field_options)


def serialize_dataclass(value: Any) -> Any:
    return _converter.unstructure(value)


def deserialize_dataclass(dataclass_type: type[_T], document: Any) -> _T:
    return _converter.structure(document, dataclass_type)


def to_tuples(value: Any) -> Any:
    """Replace nested lists with tuples, so that a value compares equal after a round trip through JSON."""
    return tuple(map(to_tuples, value)) if isinstance(value, list | tuple) else value


def _get_overrides(dataclass_type: type) -> dict[str, Any]:
    keys = {field.name: field.metadata.get("key", field.name) for field in dataclasses.fields(dataclass_type)}
    return {name: override(rename=key, omit=key is None) for name, key in keys.items() if key != name}


def _make_serializer(dataclass_type: type) -> Callable[[Any], Any]:
    return make_dict_unstructure_fn(dataclass_type, _converter, **_get_overrides(dataclass_type))


def _make_deserializer(dataclass_type: type) -> Callable[[Any, Any], Any]:
    overrides = _get_overrides(dataclass_type)
    return make_dict_structure_fn(dataclass_type, _converter, _cattrs_forbid_extra_keys=True, **overrides)


_converter.register_unstructure_hook_factory(dataclasses.is_dataclass, _make_serializer)
_converter.register_structure_hook_factory(dataclasses.is_dataclass, _make_deserializer)
# A shape may hold NumPy integers.
_converter.register_unstructure_hook_func(lambda value_type: value_type is int, int)
_converter.register_unstructure_hook_func(
    lambda value_type: getattr(value_type, "__module__", "") == "numpy", lambda value: value.tolist()
)
# Strict JSON stores a non-finite number as null.
_converter.register_structure_hook(float, lambda value, _: math.inf if value is None else value)
_converter.register_structure_hook_func(
    lambda value_type: value_type is Any, lambda value, _: to_tuples(value)
)
