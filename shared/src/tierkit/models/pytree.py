"""Traversal of values nested in lists, tuples, mappings and dataclasses."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class Placeholder(int):
    """The index of a leaf that was taken out of a nested value."""


def get_children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for a leaf."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def find_leaves(value: Any, leaf_type: Any = None, path: str = "") -> list[tuple[str, Any]]:
    """Each instance of `leaf_type` (by default, each leaf except None) with its path: `[0]['logits']`."""
    if leaf_type is not None and isinstance(value, leaf_type):
        return [(path, value)]
    children = get_children(value)
    if children is None:
        return [(path, value)] if leaf_type is None and value is not None else []
    return [leaf for key, child in children for leaf in find_leaves(child, leaf_type, f"{path}[{key!r}]")]


def list_leaves(value: Any, leaf_type: Any = None) -> list[Any]:
    return [leaf for _, leaf in find_leaves(value, leaf_type)]


def map_children(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to a container's items. If none changes, the container keeps its identity."""
    old_items = dict(get_children(value) or ())
    new_items = {key: function(item) for key, item in old_items.items()}
    if all(new_items[key] is item for key, item in old_items.items()):
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(new_items.values())
    return type(value)(**new_items) if dataclasses.is_dataclass(value) else new_items  # type: ignore[misc]


def map_leaves(value: Any, leaf_type: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each leaf that `find_leaves` returns, in the same order."""
    if isinstance(value, leaf_type):
        return function(value)
    return map_children(value, lambda child: map_leaves(child, leaf_type, function))


def replace_leaves(value: Any, leaf_type: Any, new_leaves: Iterable[Any]) -> Any:
    remaining_leaves = iter(new_leaves)
    return map_leaves(value, leaf_type, lambda _: next(remaining_leaves))


def create_template(value: Any, leaf_type: Any) -> Any:
    """`value` with a `Placeholder` for each leaf, so that it can be kept without keeping the leaves."""
    return replace_leaves(value, leaf_type, map(Placeholder, itertools.count()))


def fill_template(template: Any, leaves: list[Any]) -> Any:
    return map_leaves(template, Placeholder, leaves.__getitem__)
