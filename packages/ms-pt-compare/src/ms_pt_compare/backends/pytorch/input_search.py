"""The first traced runs, which set the test weights and find generated inputs that the model accepts."""

import linecache
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ms_pt_compare.backends.pytorch.initialization import balance_router, calibrate_weight, initialize_weights
from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.tensors import list_tensors, sample_tensor
from ms_pt_compare.backends.pytorch.tracer import TorchTracer
from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.scenarios.generation import generate_token_ids
from ms_pt_compare.scenarios.input_usage import DataFlow, InputUsage
from ms_pt_compare.schema.trace import Call
from tierkit.errors import InputError
from tierkit.models.inputs import ModelInputs, generate_padding_mask

_CACHE_DECORATOR = re.compile(r"\s*@.*cache")


@dataclass(frozen=True)
class SampledRun:
    inputs: ModelInputs
    tracer: TorchTracer
    samples: list[Array]
    has_nan: bool
    notes: tuple[str, ...] = ()
    nan_inputs: ModelInputs | None = None


class _FallbackInputs(NamedTuple):
    arrays: list[Array]
    description: str
    changes_floats: bool = False


def sample_model(
    model: TorchModel,
    inputs: ModelInputs,
    report_progress: Callable[[], None],
    init_mode: str = "keep",
    seed: int = 0,
    router_weights: Collection[str] = (),
) -> SampledRun:
    """Set the weights as `init_mode` says, and trace one run with a sample of each tensor."""
    samples: list[Array] = []
    use_counts = Counter(name for layer in model.layers.values() for name in layer.weights.values())

    def record_sample(_node: int, tensor: torch.Tensor) -> None:
        report_progress()
        samples.append(sample_tensor(tensor))

    def calibrate_layer(call: Call, args: Any) -> None:
        name = call.weights.get("weight")
        if (
            name
            and get_family(call.kind) == "linear"
            and use_counts[name] == 1
            and name not in tracer.used_weights
        ):
            calibrate_weight(call, model.tensors[name], samples[call.inputs[0].node])
            if name in router_weights and args:
                balance_router(model, call, args[0])

    if init_mode != "keep":
        initialize_weights(model, init_mode, seed)
    tracer = TorchTracer(model, record_sample, calibrate_layer if init_mode == "random" else None)
    with model.enter_execution_context(inputs), model.line_coverage.record_lines():
        has_nan = any(tensor.isnan().any() for tensor in list_tensors(tracer.run_model(inputs)))
    return SampledRun(inputs, tracer, samples, has_nan)


def search_inputs(
    model: TorchModel,
    run_model: Callable[..., SampledRun],
    inputs: ModelInputs,
    seed: int,
    *,
    are_generated: bool,
) -> SampledRun:
    """The run on `inputs`, or for generated ones on others of the same shapes that suit the model better."""
    run = _avoid_invalid_values(run_model, inputs) if are_generated else run_model(inputs)
    arrays, generator = list(run.inputs.arrays), np.random.default_rng(seed)
    names = inputs.list_parameter_names(model.net.forward)
    for index, usage in enumerate(describe_inputs(model, run) if are_generated else ()):
        if usage.vocabulary_size and arrays[index].dtype.kind in "iu":
            arrays[index] = generate_token_ids(arrays[index], usage, generator)
        elif usage.is_mask and arrays[index].ndim == 2 and "attention_mask" in names[index] and not run.notes:
            arrays[index] = generate_padding_mask(arrays[index].shape).astype(arrays[index].dtype)
    router_weights = DataFlow(run.tracer.trace).find_router_weights()
    # A function under `functools.cache` computes only in the first run, whose trace then fits no other.
    is_repeatable = not _uses_function_cache(model)
    if is_repeatable and not router_weights and all(map(operator.is_, arrays, run.inputs.arrays)):
        return run
    try:
        final_run = run_model(inputs.replace_arrays(arrays), router_weights=router_weights)
    except InputError:
        final_run = run_model(run.inputs)  # the weights are calibrated to the last run
    return replace(final_run, notes=run.notes, nan_inputs=run.nan_inputs)


def _uses_function_cache(model: TorchModel) -> bool:
    files = {file for layer in model.layers.values() for file in layer.files}
    return any(_CACHE_DECORATOR.match(line) for file in files for line in linecache.getlines(file))


def _avoid_invalid_values(run_model: Callable[[ModelInputs], SampledRun], inputs: ModelInputs) -> SampledRun:
    gives_nan = False
    with suppress(InputError):
        if not (run := run_model(inputs)).has_nan:
            return run
        gives_nan = True
    for fallback in _generate_fallback_inputs(inputs.arrays):
        with suppress(InputError):
            if not (run := run_model(inputs.replace_arrays(fallback.arrays))).has_nan:
                note = (
                    f"PyTorch {'gives NaN' if gives_nan else 'raises'} on the usual random inputs, "
                    f"so {fallback.description} were used"
                )
                return replace(
                    run, notes=(note,), nan_inputs=inputs if gives_nan and fallback.changes_floats else None
                )
    return run_model(inputs)  # raises again, or leaves the NaN to be reported


def _generate_fallback_inputs(arrays: list[Array]) -> Iterator[_FallbackInputs]:
    if any(map(_is_mask, arrays)):
        for first_value in (1, 0):
            masks = [_set_row_ends(array, first_value) if _is_mask(array) else array for array in arrays]
            yield _FallbackInputs(masks, "masks without an empty row")
    if any(array.dtype.kind == "f" for array in arrays):
        fractions = [
            np.asarray(1 / (1 + np.exp(-array))) if array.dtype.kind == "f" else array for array in arrays
        ]
        yield _FallbackInputs(fractions, "floats between 0 and 1", changes_floats=True)


def _is_mask(array: Array) -> bool:
    return array.dtype.kind != "f" and array.ndim > 0 and array.max() <= 1


def _set_row_ends(mask: Array, first_value: int) -> Array:
    mask = mask.copy()
    mask[..., -1], mask[..., 0] = 1 - first_value, first_value
    return mask


def describe_inputs(model: TorchModel, run: SampledRun) -> list[InputUsage]:
    flow, names = DataFlow(run.tracer.trace), run.inputs.list_parameter_names(model.net.forward)
    return [flow.describe_input(index, array, names[index]) for index, array in enumerate(run.inputs.arrays)]
