"""The owner of the target's weights: it copies the reference's into them, and knows what they hold."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ms_pt_compare.execution.progress import Progress
from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import TensorComparator, TensorComparison
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.pairing.weight_mapping import WeightMapping
from ms_pt_compare.protocols.backend import TargetModel
from ms_pt_compare.protocols.reference import Reference, RequestType
from ms_pt_compare.schema.trace import Call
from tierkit.models.noise import generate_noise

_UNPAIRED_WEIGHT_STD = 0.5
_MIN_TESTED_SIZE, _MAX_TESTED_SIZE, _MIN_DISTINCT_FRACTION, _MAX_STANDARD_ERRORS = 8, 4096, 0.99, 4


class ConstantDifference(NamedTuple):
    actual: Array
    expected: Array
    comparison: TensorComparison
    is_random: bool
    is_copied: bool


class WeightLoader:
    def __init__(
        self, model: TargetModel, reference: Reference, comparator: TensorComparator, progress: Progress
    ):
        self._model, self._reference, self._comparator, self._progress = (
            model,
            reference,
            comparator,
            progress,
        )
        self.constant_differences: dict[str, ConstantDifference] = {}
        self._original_constants: dict[str, Array] = {}
        self._loaded: dict[str, WeightMapping | None] = {}
        """None for a weight that holds something else than the reference's."""

    def fetch_weights(self, mappings: dict[str, WeightMapping]) -> Iterator[tuple[str, Array]]:
        """Yield each value as soon as its sources have arrived, so that few are in memory at once."""
        names_by_source = defaultdict(list)
        for name, mapping in mappings.items():
            for source in mapping.sources:
                names_by_source[source].append(name)
        use_counts = Counter({source: len(names) for source, names in names_by_source.items()})
        arrays: dict[str, Array] = {}
        for source, array in self._reference.request_items(RequestType.WEIGHTS, names_by_source):
            self._progress.count_step()
            arrays[source] = array
            for name in names_by_source[source]:
                sources = mappings[name].sources
                if all(other in arrays for other in sources):
                    yield name, mappings[name].convert_arrays([arrays[other] for other in sources])
                    use_counts.subtract(sources)
                    arrays = {other: value for other, value in arrays.items() if use_counts[other]}

    def load_weights(self, plan: Plan) -> None:
        stale = {
            name: mapping
            for name, mapping in plan.weight_map.by_name.items()
            if self._loaded.get(name) != mapping
        }
        if stale:
            self._progress.start_stage("copying weights", len(stale))
            for name, array in self.fetch_weights(stale):
                if self._should_copy(plan, name, array):
                    self._model.write_weight(name, array)
        self._loaded |= stale
        # Randomize unpaired trainable weights: default values can make an extra layer an identity.
        for seed, (name, weight) in enumerate(self._model.weights.items()):
            is_paired_norm = (
                get_family(self._model.layers[weight.owner].kind) == "norm"
                and weight.owner in plan.reference_paths
            )
            if name not in self._loaded and weight.is_trainable and not is_paired_norm:
                self._model.write_weight(name, generate_noise(weight.shape, seed, _UNPAIRED_WEIGHT_STD))
                self._loaded[name] = None

    def swap_weights(self, first: Call, second: Call) -> None:
        for role, first_name in first.weights.items():
            names = first_name, second.weights[role]
            arrays = [self._model.read_weight(name).copy() for name in names]
            for name, array in zip(names, reversed(arrays), strict=True):
                self._model.write_weight(name, array)
        self._loaded |= dict.fromkeys([*first.weights.values(), *second.weights.values()])

    def _should_copy(self, plan: Plan, name: str, array: Array) -> bool:
        """A constant is compared first, and is overwritten only if a checkpoint would do that, or if it
        is random."""
        source, weight = plan.get_source_weight(name), self._model.weights[name]
        if not source.is_constant:
            return True
        original = self._original_constants.setdefault(name, self._model.read_weight(name).copy())
        expected = array.reshape(original.shape)
        comparison = self._comparator.compare_tensors(
            original, expected, array.dtype.name, multiplier=tolerances.END_TO_END_MULTIPLIER
        )
        self.constant_differences.pop(name, None)
        is_random = _look_random(original, expected) if source.is_random is None else source.is_random
        # Two constants with other names may have been mapped only because their shapes are equal.
        is_copied = is_random or (
            source.is_persistent and weight.role == source.role and not comparison.is_match
        )
        if not comparison.is_match:
            self.constant_differences[name] = ConstantDifference(
                original, expected, comparison, is_random, is_copied
            )
        if not is_copied and not np.array_equal(original, self._model.read_weight(name)):
            self._model.write_weight(name, original)  # an earlier plan has overwritten it
        return is_copied


def _look_random(actual: Array, expected: Array) -> bool:
    """For a model that cannot be constructed again: no repeated values, and no order or correlation."""
    values = expected.reshape(-1)[:_MAX_TESTED_SIZE].astype(np.float64)
    if len(np.unique(values)) < max(_MIN_DISTINCT_FRACTION * values.size, 2):
        return False
    if values.size < _MIN_TESTED_SIZE:
        return not all(len(set(np.diff(array.reshape(-1)) > 0)) == 1 for array in (actual, expected))
    centered = values - values.mean()
    limit = _MAX_STANDARD_ERRORS / values.size**0.5
    is_monotonic = len(set(np.diff(values) > 0)) == 1
    return not is_monotonic and bool(abs(centered[1:] @ centered[:-1]) < limit * (centered @ centered))
