"""A mapping whose keys are compared by identity and are not kept alive."""

import weakref
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class IdentityMap(Generic[_T]):
    """Tensors overload `==`, which rules out `WeakKeyDictionary`, and a bare `id()` is reused once freed."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _T]] = {}

    def __setitem__(self, key: Any, value: _T) -> None:
        key_id, entries = id(key), self._entries
        entries[key_id] = weakref.ref(key, lambda _: entries.pop(key_id, None)), value

    def get(self, key: Any) -> _T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry and entry[0]() is key else None

    def items(self) -> list[tuple[Any, _T]]:
        return [(key, value) for ref, value in list(self._entries.values()) if (key := ref()) is not None]
