"""How the reference uses each of its inputs, as its trace shows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.schema.trace import Node, Trace

LAYOUT_OPERATIONS = frozenset(
    {
        *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "t", "permute", "contiguous"),
        *("getitem", "to", "long", "int", "float", "clone", "expand", "cat", "split", "chunk", "unbind"),
        *("type", "type_as", "expand_as", "repeat", "detach", "cpu"),
    }
)
ORDER_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})
_INDEXING_OPERATIONS = frozenset(
    {"gather", "cross_entropy", "nll_loss", "one_hot", "index_select", "scatter", "take_along_dim"}
)
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip"})
_SELECTIONS = frozenset({"argmax", "topk", "max", "sort", "argsort"})
_MONOTONIC_OPERATIONS = frozenset({"softmax", "sigmoid", "logsoftmax", "add", "div", "mul"})
_MASK_NAME = re.compile(r"mask|pad|valid|keep|^is_", re.IGNORECASE)


@dataclass(frozen=True)
class InputUsage:
    vocabulary_size: int | None = None
    """Of the smallest embedding that it indexes."""
    padding_id: int = 0
    is_mask: bool = False
    is_index: bool = False
    max_length: int | None = None
    """The size of the positions that it is compared with."""
    special_values: tuple[float, ...] = ()


class DataFlow:
    def __init__(self, trace: Trace):
        self._trace = trace
        self._consumers: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(trace.nodes):
            for parent in node.parents:
                self._consumers[parent].append(index)

    def list_consumers(self, start: int, transparent_operations: Collection[str]) -> Iterator[Node]:
        """The operations on a tensor, and on what `transparent_operations` make of it."""
        pending, visited = [start], {start}
        while pending:
            for index in self._consumers[pending.pop()]:
                if index not in visited:
                    visited.add(index)
                    yield (node := self._trace.nodes[index])
                    if node.operation in transparent_operations:
                        pending.append(index)

    def describe_input(self, index: int, array: Array, name: str) -> InputUsage:
        consumers = list(self.list_consumers(index, LAYOUT_OPERATIONS | _CLAMPS))
        calls = [self._trace.calls[node.call_index] for node in consumers]
        comparisons = [node for node in consumers if node.operation in {"eq", "ne", *ORDER_COMPARISONS}]
        special_values = [value for node in comparisons for value in node.scalars]
        special_values += [call.settings["ignore_index"] for call in calls if "ignore_index" in call.settings]
        special_values += [
            value
            for node in consumers
            if node.operation in ("cross_entropy", "nll_loss")
            for value in node.scalars
            if value and value == int(value)
        ]
        values = tuple(dict.fromkeys(special_values))
        if array.dtype.kind == "f":
            return InputUsage(special_values=values)
        if embeddings := [call.settings for call in calls if call.kind == "embedding"]:
            size = min(settings["num_embeddings"] for settings in embeddings)
            return InputUsage(size, embeddings[0]["padding_idx"] or 0, special_values=values)
        is_index = any(node.operation in _INDEXING_OPERATIONS for node in consumers) or any(
            get_family(call.kind) == "loss" for call in calls
        )
        lengths = [max(node.shape[1:]) for node in comparisons if len(node.parents) > 1 and node.shape[1:]]
        has_other_values = is_index or lengths or any(not 0 <= value <= 1 for value in values)
        is_mask = array.dtype.kind == "b" or is_mask_name(name) or (array.ndim > 1 and not has_other_values)
        return InputUsage(None, 0, is_mask, is_index, min(lengths, default=None), () if is_mask else values)

    def find_router_weights(self) -> set[str]:
        """The weights of the linear layers whose largest outputs select something, such as experts."""
        transparent_operations = LAYOUT_OPERATIONS | _MONOTONIC_OPERATIONS
        if not any(node.operation in _SELECTIONS for node in self._trace.nodes):
            return set()
        return {
            call.weights["weight"]
            for call in self._trace.calls
            if call.kind == "linear" and "weight" in call.weights and call.outputs
            if any(
                node.operation in _SELECTIONS
                for node in self.list_consumers(call.outputs[0].node, transparent_operations)
            )
        }


def is_mask_name(name: str) -> bool:
    return bool(_MASK_NAME.search(name))
