"""Taint tracking, which tells a new difference from one that lies downstream of a known one."""

from collections.abc import Collection, Iterable
from typing import Generic, TypeVar

_Cause = TypeVar("_Cause")


class TaintMap(Generic[_Cause]):
    """`dependencies` lists the nodes from which each node is computed; for gradients, its consumers."""

    def __init__(self, dependencies: list[tuple[int, ...]]):
        self._dependencies = dependencies
        self._verified_nodes: set[int] = set()
        self._causes: dict[int, list[_Cause]] = {}

    def mark_verified(self, node: int) -> None:
        self._verified_nodes.add(node)
        self._causes.pop(node, None)

    def mark_tainted(self, nodes: Iterable[int], causes: list[_Cause]) -> None:
        self._causes.update(dict.fromkeys(nodes, causes))

    def is_tainted(self, node: int) -> bool:
        return node in self._causes

    def list_unverified_nodes(self, node: int) -> list[int]:
        """`node` and its dependencies, nearest first, back to verified or tainted nodes."""
        nodes, visited = [node], {node}
        for index in nodes:  # grows during the loop
            for dependency in () if index in self._causes else self._dependencies[index]:
                if dependency not in visited and not self._is_verified(dependency):
                    visited.add(dependency)
                    nodes.append(dependency)
        return nodes

    def depends_on(self, node: int, sources: Collection[int]) -> bool:
        """Whether `node` is among `sources`, or is computed from one of them through unverified nodes."""
        pending, visited = [node], {node}
        while pending:
            if (index := pending.pop()) in sources:
                return True
            dependencies = {item for item in self._dependencies[index] if not self._is_verified(item)}
            pending += dependencies - visited
            visited |= dependencies
        return False

    def find_causes(self, node: int) -> list[_Cause]:
        nodes = [] if self._is_verified(node) else self.list_unverified_nodes(node)
        return list(dict.fromkeys(cause for index in nodes for cause in self._causes.get(index, ())))

    def _is_verified(self, node: int) -> bool:
        return node in self._verified_nodes and node not in self._causes
