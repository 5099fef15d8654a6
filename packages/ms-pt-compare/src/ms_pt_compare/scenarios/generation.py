"""Candidate scenarios. They depend on the reference alone, so that a recording can hold them."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.scenarios.input_usage import ORDER_COMPARISONS, InputUsage
from ms_pt_compare.schema.scenario import Scenario
from ms_pt_compare.schema.trace import Shape, Trace
from tierkit.models.inputs import ModelInputs

Alternatives = Iterator[Scenario]
"""The first that the reference accepts is kept."""
# Above this count of activations and weights, scenarios use one sample and a small image.
_MAX_SMALL_MODEL_ELEMENTS = 1 << 22
# Odd sizes show padding and rounding. The others suit a model that needs multiples of 32 or 56.
_SMALL_ODD_IMAGE, _SMALL_EVEN_IMAGES = (45, 67), ((64, 96), (56, 112))
_SHORT_LENGTH, _MAX_DOUBLED_LENGTH, _MAX_WINDOW, _WINDOW_MARGIN = 37, 64, 1024, 5
_LARGE_INPUT_FACTOR, _SMALL_INPUT_FACTOR = 100, 1e-3  # exp overflows at 88; an eps of 1e-6 shows
_LARGE_WEIGHT_FACTOR, _SMALL_WEIGHT_FACTOR = 16, 1 / 128  # the same, behind a normalization layer
_MAX_TIMESTEP = 1000  # as in diffusion models
_SPECIAL_VALUE_STRIDE = 3
_COVERAGE_BATCH_FACTOR, _MAX_COVERAGE_ELEMENTS = 16, 1 << 25


class ScenarioGenerator:
    def __init__(self, inputs: ModelInputs, trace: Trace, usages: list[InputUsage], seed: int):
        self._inputs, self._trace, self._usages = inputs, trace, usages
        self._random = np.random.default_rng([seed, 1])
        self._activation_count = sum(math.prod(node.shape) for node in trace.nodes)
        weight_count = sum(weight.size for weight in trace.weights.values())
        self.is_small_model = self._activation_count + weight_count <= _MAX_SMALL_MODEL_ELEMENTS
        self._batch_size = next((len(array) for array in inputs.arrays if array.ndim), 0)

    def generate_shape_scenarios(self) -> Iterator[Alternatives]:
        """For a large model one scenario changes several axes, which saves runs."""
        other_batch = self._resize_batch(self._inputs, 1 if self._batch_size > 1 else 2)
        base = self._inputs if self.is_small_model else other_batch
        if self.is_small_model:
            yield self._name_shapes(iter([other_batch]))
            yield self._name_shapes(self._resize_images(base))
            yield self._name_shapes(self._resize_sequences(base))
        else:
            resized = [*self._resize_images(base), *self._resize_sequences(base), other_batch]
            yield self._name_shapes(iter(resized))

    def generate_value_scenarios(
        self, base: ModelInputs, read_weight: Callable[[str], Array]
    ) -> Iterator[Alternatives]:
        yield self._widen_integers(base)
        yield self._insert_special_values(base)
        yield self._vary_buffers(base, read_weight)
        yield iter(
            [Scenario("a second call on other values", self._resample_inputs(base), previous_inputs=base)]
        )
        if any(map(_is_continuous, base.arrays)):
            for factor in (_LARGE_INPUT_FACTOR, _SMALL_INPUT_FACTOR):
                arrays = [array * factor if _is_continuous(array) else array for array in base.arrays]
                inputs = base.replace_arrays([np.asarray(array) for array in arrays])
                yield iter([Scenario(f"inputs times {factor:g}", inputs, is_extreme=True)])
        names = [
            name
            for layer in self._trace.layers.values()
            if get_family(layer.kind) in ("linear", "embedding")
            for name in layer.weights.values()
            if not self._trace.weights[name].is_constant
        ]
        for factor in (_LARGE_WEIGHT_FACTOR, _SMALL_WEIGHT_FACTOR) if self.is_small_model and names else ():
            weights = {name: read_weight(name) * factor for name in names}
            yield iter([Scenario(f"weights times {factor:.3g}", base, weights=weights, is_extreme=True)])

    def generate_more_samples(self) -> Scenario:
        """For layers that only some inputs reach."""
        factor = min(max(_MAX_COVERAGE_ELEMENTS // max(self._activation_count, 1), 1), _COVERAGE_BATCH_FACTOR)
        inputs = self._resample_inputs(self._resize_batch(self._inputs, self._batch_size * factor))
        return Scenario(f"more samples, {inputs}", inputs)

    def _name_shapes(self, candidates: Iterator[ModelInputs]) -> Alternatives:
        return (Scenario(str(inputs), inputs) for inputs in candidates if str(inputs) != str(self._inputs))

    def _resize_batch(self, inputs: ModelInputs, size: int) -> ModelInputs:
        return self._resize_inputs(
            inputs, lambda shape: (size, *shape[1:]) if shape[:1] == (self._batch_size,) else shape
        )

    def _resize_images(self, inputs: ModelInputs) -> Iterator[ModelInputs]:
        image = next((array for array in inputs.arrays if array.ndim > 3 and array.dtype.kind == "f"), None)
        if image is None:
            return
        height, width = old_size = image.shape[-2:]
        sizes = [((height + 1) | 1, (width + 4) | 1), (height, width * 2)]
        if not self.is_small_model and height * width > math.prod(_SMALL_ODD_IMAGE):
            sizes = [_SMALL_ODD_IMAGE, *_SMALL_EVEN_IMAGES]
        has_patches = any(
            call.kind == "conv" and (1,) < call.settings["kernel_size"][:1] == call.settings["stride"][:1]
            for call in self._trace.calls
        )
        for size in sizes[has_patches:]:  # such a model takes only multiples of its patch size
            yield self._resize_inputs(
                inputs,
                lambda shape, size=size: (*shape[:-2], *size) if shape[1:][-2:] == old_size else shape,  # type: ignore[misc]
            )

    def _resize_sequences(self, inputs: ModelInputs) -> Iterator[ModelInputs]:
        sequence = next(
            (array for array in inputs.arrays if array.ndim == (3 if array.dtype.kind == "f" else 2)), None
        )
        for axis in range(1, sequence.ndim) if sequence is not None else ():
            length = sequence.shape[axis]  # type: ignore[union-attr]
            lengths = [
                size + max(size // 2, _WINDOW_MARGIN) for size in self._list_windows() if size >= length - 1
            ][-1:]
            lengths += [2 * length + 1 if length <= _MAX_DOUBLED_LENGTH else _SHORT_LENGTH, length - 1]
            for new_length in filter(None, lengths):
                yield self._resize_inputs(inputs, _replace_length(axis, length, new_length))

    def _list_windows(self) -> list[int]:
        """The distances at which the model may begin to treat positions differently."""
        sizes = {
            abs(value)
            for node in self._trace.nodes
            if node.operation in {"tril", "triu", "clamp", "clip", *ORDER_COMPARISONS}
            for value in node.scalars
        }
        sizes |= {
            value
            for call in self._trace.calls
            for name, value in call.settings.items()
            if call.is_custom and ("window" in name or "chunk" in name)
        }
        return sorted(size for size in sizes if type(size) is int and size <= _MAX_WINDOW)

    def _resize_inputs(self, inputs: ModelInputs, get_shape: Callable[[Shape], Shape]) -> ModelInputs:
        return inputs.replace_arrays(
            [self._resize_array(item, get_shape(item.shape)) for item in inputs.arrays]
        )

    def _resize_array(self, array: Array, shape: Shape) -> Array:
        if _is_continuous(array) and any(new > old for new, old in zip(shape, array.shape, strict=True)):
            return self._interpolate_values(array, shape)
        for axis, size in enumerate(shape):
            array = array.take(np.arange(size), axis, mode="wrap")
        return array

    def _interpolate_values(self, array: Array, shape: Shape) -> Array:
        """New values within the array's range. Repeated ones would be ties, which a model may break
        freely."""
        first, second = (self._random.choice(array.ravel(), shape) for _ in range(2))
        return np.asarray(first + (second - first) * self._random.random(shape), array.dtype)

    def _resample_inputs(self, inputs: ModelInputs) -> ModelInputs:
        def resample_array(array: Array, usage: InputUsage) -> Array:
            if usage.vocabulary_size:
                return generate_token_ids(array, usage, self._random)
            return self._interpolate_values(array, array.shape) if _is_continuous(array) else array

        return inputs.replace_arrays(list(map(resample_array, inputs.arrays, self._usages)))

    def _widen_integers(self, inputs: ModelInputs) -> Alternatives:
        """Lengths, labels and timesteps. The largest limit that the reference accepts is the label count."""
        indices = [
            index
            for index, (array, usage) in enumerate(zip(inputs.arrays, self._usages, strict=True))
            if array.dtype.kind in "iu" and not (usage.is_mask or usage.vocabulary_size)
        ]
        sizes = {size for call in self._trace.calls for spec in call.outputs for size in spec.shape[1:]}
        for limit in sorted({_MAX_TIMESTEP, *sizes} - {0, 1, 2}, reverse=True) if indices else ():
            arrays = list(inputs.arrays)
            for index in indices:
                array, usage = arrays[index], self._usages[index]
                low, high = (1, min(usage.max_length + 1, limit)) if usage.max_length else (0, limit)
                high = min(high, np.iinfo(array.dtype).max)
                arrays[index] = np.asarray(self._random.integers(low, high, array.shape, array.dtype))
                arrays[index].flat[0] = high - 1
            description = f"integers up to {max(arrays[index].max() for index in indices)}"
            yield Scenario(description, inputs.replace_arrays(arrays))

    def _insert_special_values(self, inputs: ModelInputs) -> Alternatives:
        """The values that an input is compared with, such as a padding id or a threshold."""
        arrays, inserted = [array.copy() for array in inputs.arrays], []
        for array, usage in zip(arrays, self._usages, strict=True):
            values = [value for value in usage.special_values if _can_hold(array, value)]
            if values and array.size:
                positions = np.arange(array.size)[min(array.size - 1, 1) :: _SPECIAL_VALUE_STRIDE]
                array.flat[positions] = np.resize(values, len(positions))
                inserted += values
        if inserted:
            description = f"inputs that contain {', '.join(f'{value:g}' for value in inserted)}"
            yield Scenario(description, inputs.replace_arrays(arrays))

    def _vary_buffers(self, inputs: ModelInputs, read_weight: Callable[[str], Array]) -> Alternatives:
        """Buffers that start as zeros or ones hold data once a checkpoint has filled them."""
        weights = {}
        for name, weight in self._trace.weights.items():
            if weight.is_constant and weight.is_persistent and weight.size > 1:
                array = read_weight(name)
                if not array.any() or (array == 1).all():
                    weights[name] = array + self._random.uniform(0.1, 0.6, array.shape).astype(array.dtype)
        if weights:
            yield Scenario(f"other values in {', '.join(weights)}", inputs, weights=weights)


def generate_token_ids(array: Array, usage: InputUsage, generator: np.random.Generator) -> Array:
    """Ids over the whole vocabulary, and the padding id, which models treat specially."""
    limit = min(np.iinfo(array.dtype).max + 1, usage.vocabulary_size or 1)
    ids = np.asarray(generator.integers(0, limit, array.shape, dtype=array.dtype))
    if ids.size > 1:
        ids.flat[-1] = min(usage.padding_id, limit - 1)
    return ids


def _replace_length(axis: int, old: int, new: int) -> Callable[[Shape], Shape]:
    def get_shape(shape: Shape) -> Shape:
        if shape[1:][-2:] == (old, old) and len(shape) > 3:  # an attention mask
            return (*shape[:-2], new, new)
        index = min(axis, len(shape) - 1)
        return (*shape[:index], new, *shape[index + 1 :]) if index > 0 and shape[index] == old else shape

    return get_shape


def _is_continuous(array: Array) -> bool:
    """As opposed to floats that hold a mask or labels."""
    return array.dtype.kind == "f" and bool(np.isfinite(array).all() and (array != array.round()).any())


def _can_hold(array: Array, value: float) -> bool:
    if array.dtype.kind not in "iu":
        return array.dtype.kind == "f" and math.isfinite(value)
    limits = np.iinfo(array.dtype)
    return bool(limits.min <= value <= limits.max and value == int(value))
