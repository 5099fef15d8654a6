"""Recognition, from tensor samples, of what the target computed instead of the reference's tensor."""

import math
from collections.abc import Callable

import numpy as np

from ms_pt_compare.execution.reference_graph import ReferenceGraph
from ms_pt_compare.layers.registry import build_layer_spec, get_family
from ms_pt_compare.numerics.comparison import MIN_MASK_MAGNITUDE
from ms_pt_compare.numerics.sampling import Array, are_samples_equal, measure_distance

_MIN_FACTOR_DEVIATION = 1e-3  # a factor closer to 1 would print as 1
_MIN_DISTANCE_RATIO = 4  # another activation must fit this much better than the reference's own
_erf = np.vectorize(math.erf)
# What MindSpore's functions compute when they are called as their PyTorch namesakes would be.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "the tanh form of GELU (ops.GeLU())": lambda x: (
        x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))
    ),
    "the exact GELU (ops.gelu)": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "FastGelu (ops.fast_gelu)": lambda x: x / (1 + np.exp(-1.702 * x)),
    "LeakyReLU with a slope of 0.2 (ops.leaky_relu's default)": lambda x: np.where(x > 0, x, 0.2 * x),
    "ReLU (ops.relu)": lambda x: np.maximum(x, 0),
    "ReLU6 (ops.relu6)": lambda x: np.clip(x, 0, 6),
    "SiLU (ops.silu)": lambda x: x / (1 + np.exp(-x)),
    "a sigmoid (ops.sigmoid)": lambda x: 1 / (1 + np.exp(-x)),
    "tanh (ops.tanh)": np.tanh,
}


def find_scale_factor(actual: Array, expected: Array) -> float | None:
    is_usable = np.isfinite(expected) & (expected != 0) & (np.abs(expected) < MIN_MASK_MAGNITUDE)
    actual, expected = actual[is_usable], expected[is_usable]
    if len(np.unique(expected)) < 2:
        return None
    factor = float(np.median(actual / expected))
    is_scaled = (
        abs(factor - 1) > _MIN_FACTOR_DEVIATION and factor and are_samples_equal(actual, factor * expected)
    )
    return factor if is_scaled else None


def is_rounded_to_float16(actual: Array, expected: Array) -> bool:
    with np.errstate(all="ignore"):
        is_exact, is_expected_exact = (
            np.array_equal(item, item.astype(np.float16)) for item in (actual, expected)
        )
    return is_exact and not is_expected_exact and bool(np.allclose(actual, expected, rtol=0.01, atol=0.01))


def describe_other_activation(graph: ReferenceGraph, expected_node: int, actual: Array) -> str | None:
    """The cause, if the target applied another activation to a tensor that the reference has too."""
    node = graph.trace.nodes[expected_node]
    is_activation = get_family(node.operation) == "activation"
    operand = graph.samples[node.parents[0] if is_activation and node.parents else expected_node]
    with np.errstate(all="ignore"):
        results = {name: function(operand) for name, function in _ACTIVATIONS.items()}
    name = min(results, key=lambda name: measure_distance(actual, results[name]))
    max_distance = measure_distance(actual, graph.samples[expected_node]) / _MIN_DISTANCE_RATIO
    if not (
        are_samples_equal(actual, results[name]) and measure_distance(actual, results[name]) < max_distance
    ):
        return None
    call = graph.trace.calls[node.call_index]
    expected = (
        f"PyTorch's is {build_layer_spec(call) or call.type_name}"
        if is_activation
        else "PyTorch applies none"
    )
    return f"its code applies {name}, where {expected}"
