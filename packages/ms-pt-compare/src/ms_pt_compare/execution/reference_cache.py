"""The reference's tensors during one run. They arrive as a stream, and are kept only while needed."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.plan import ExpectedTensor, Plan
from ms_pt_compare.protocols.reference import Items
from tierkit.errors import NotCheckedError


class ItemStream:
    """A response's items by key. An item that arrives early is buffered until it is dropped."""

    def __init__(self, items: Items):
        self._items = items
        self._buffer: dict[str, Any] = {}
        self._dropped_keys: set[str] = set()

    def get_item(self, key: str) -> Any:
        """None if the response has no such item."""
        while key not in self._buffer:
            next_key, value = next(self._items, (None, None))
            if next_key is None:
                return None
            if next_key not in self._dropped_keys:
                self._buffer[next_key] = value
        return self._buffer[key]

    def drop_item(self, key: str) -> None:
        self._dropped_keys.add(key)
        self._buffer.pop(key, None)

    def pop_item(self, key: str) -> Any:
        value = self.get_item(key)
        self.drop_item(key)
        return value

    def iter_remaining_items(self) -> Items:
        yield from self._buffer.items()
        yield from self._items


def count_node_uses(plan: Plan, *, include_inputs: bool = True) -> Counter[int]:
    return Counter(
        node
        for expectation in plan.expectations.values()
        if not expectation.is_advisory
        for expected in (expectation.inputs if include_inputs else ()) + expectation.outputs
        for node in expected.nodes
    )


class ReferenceTensorCache:
    def __init__(self, stream: ItemStream, use_counts: Counter[int]):
        self._stream, self._use_counts = stream, use_counts

    def get_array(self, expected: ExpectedTensor) -> Array:
        arrays = [self._stream.get_item(str(node)) for node in expected.nodes]
        if any(array is None for array in arrays):
            raise NotCheckedError("the PyTorch net takes another path each time it runs on the same input")
        return expected.combine_arrays(arrays)

    def release_arrays(self, expected_tensors: Iterable[ExpectedTensor]) -> None:
        for node in (node for expected in expected_tensors for node in expected.nodes):
            self._use_counts[node] -= 1
            if not self._use_counts[node]:
                self._stream.drop_item(str(node))
