"""Conversion of a model's result to nested tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ms_pt_compare.schema.scenario import ModelOutputs
from tierkit.errors import InputError
from tierkit.models.pytree import find_leaves, get_children, map_children

_MAX_OBJECT_DEPTH = 3  # a cache, its layers, their state


def select_outputs(value: Any, keys: Sequence[str] | None) -> Any:
    """The items of a model's result with these keys, or positions; with None, the whole result."""
    if not keys:
        return value
    items = {str(key): item for key, item in get_children(value) or () if item is not None}
    for key in keys:
        if key not in items:
            raise InputError(
                f"--outputs names {key!r}, but the outputs are: {', '.join(items) or 'one value'}"
            )
    return {key: items[key] for key in keys}


def convert_to_tensors(value: Any, tensor_type: type, create_tensor: Callable[[Any], Any]) -> Any:
    """Numbers, arrays and the tensors inside other objects are outputs too."""
    if isinstance(value, int | float | np.ndarray | np.generic):
        return create_tensor(value) if np.asarray(value).dtype.kind in "biuf" else None
    if isinstance(value, tensor_type | str):
        return value
    if (children := get_children(value)) is not None:
        cache = dict(children).get("past_key_values")
        return map_children(
            value,
            lambda child: convert_to_tensors(
                _unstack_cache(child) if child is cache else child, tensor_type, create_tensor
            ),
        )
    return _extract_tensors(value, tensor_type, _MAX_OBJECT_DEPTH)


def _unstack_cache(cache: Any) -> Any:
    """The oldest form has one tensor for each layer's keys and values: (2, batch, heads, length, width)."""
    if not isinstance(cache, list | tuple):
        return cache
    return tuple(
        (item[0], item[1]) if getattr(item, "ndim", 0) == 5 and len(item) == 2 else item for item in cache
    )


def _extract_tensors(value: Any, tensor_type: type, depth: int) -> Any:
    """An object's other attributes are its bookkeeping, which a port need not share."""
    if isinstance(value, tensor_type):
        return value
    if hasattr(value, "to_legacy_cache"):  # the form that every release of transformers can give
        with suppress(AttributeError, IndexError):
            value = value.to_legacy_cache()
    if (children := get_children(value)) is not None:
        items = {key: _extract_tensors(child, tensor_type, depth) for key, child in children}
        return tuple(items.values()) if isinstance(value, list | tuple) else items
    if depth and hasattr(value, "__dict__") and not callable(value):
        return _extract_tensors(vars(value), tensor_type, depth - 1)
    return None


def find_texts(value: Any) -> dict[str, str]:
    return dict(find_leaves(value, str))


def describe_outputs(
    value: Any, tensor_type: type, create_tensor: Callable[[Any], Any], to_array: Callable[[Any], Any]
) -> ModelOutputs:
    """The arrays are copies, because an output may be part of the model's state."""
    value = convert_to_tensors(value, tensor_type, create_tensor)
    arrays = {path: to_array(tensor).copy() for path, tensor in find_leaves(value, tensor_type)}
    return ModelOutputs(arrays, find_texts(value))
