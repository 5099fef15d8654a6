"""Replacement of the target's tensors with the reference's values."""

from typing import NamedTuple

from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.numerics.sampling import Array, take_sample
from ms_pt_compare.protocols.backend import TensorOperations
from ms_pt_compare.protocols.observer import Tensor
from ms_pt_compare.schema.identity_map import IdentityMap
from ms_pt_compare.schema.trace import Direction


class Substitution(NamedTuple):
    tensor: Tensor
    is_complete: bool
    """False if the model may still reference the tensor that was replaced."""


class TensorSubstitutor:
    """An input is overwritten in place where that is safe, because a skip connection references it too."""

    def __init__(self, tensors: TensorOperations, graph: ReferenceGraph, *, keep_gradients: bool):
        self._tensors, self._graph, self._keep_gradients = tensors, graph, keep_gradients
        self._original_values: IdentityMap[Array] = IdentityMap()

    def substitute_tensor(
        self, tensor: Tensor, array: Array, node: int, direction: Direction, is_match: bool
    ) -> Substitution:
        """`array` holds the values of the reference's `node`."""
        shape, is_output = tuple(tensor.shape), direction == "output"
        if not is_output and array.squeeze().shape == tuple(size for size in shape if size != 1):
            array = array.reshape(shape)  # a 1x1 convolution that replaces a dense layer
        can_overwrite = array.shape == shape and (is_match or not self._is_needed_later(tensor, node))
        if self._keep_gradients and array.shape == shape and self._tensors.is_floating_point(tensor):
            new_tensor = self._tensors.replace_value_keep_gradient(tensor, array, in_place=can_overwrite)
            return Substitution(new_tensor, is_output or new_tensor is tensor)
        if is_output or not can_overwrite or self._tensors.is_parameter(tensor):
            return Substitution(self._tensors.create_tensor(array, tensor), is_output)
        if self._original_values.get(tensor) is None:
            self._original_values[tensor] = self._tensors.read_tensor(tensor).copy()
        self._tensors.write_tensor(tensor, array)
        return Substitution(tensor, True)

    def restore_tensors(self) -> None:
        """An overwritten tensor that outlives the run belongs to the model."""
        for tensor, array in self._original_values.items():
            self._tensors.write_tensor(tensor, array)

    def _is_needed_later(self, tensor: Tensor, node: int) -> bool:
        """Whether the tensor equals one that the reference uses again after `node`."""
        sample = take_sample(self._tensors.read_tensor(tensor))
        equal_nodes = self._graph.find_matching_nodes(sample, tuple(tensor.shape))
        return any(consumer > node for other in equal_nodes for consumer in self._graph.consumers[other])
