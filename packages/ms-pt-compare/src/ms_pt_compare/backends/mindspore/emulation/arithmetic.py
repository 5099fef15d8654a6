"""Elementwise functions, reductions and matrix products."""

import math
import string
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint, ops

from ms_pt_compare.backends.mindspore.emulation.table import (
    list_axes,
    register_operator,
    to_number,
    to_tensor,
)


def _register_float_function(function: Callable[[Any], Any], *names: str) -> None:
    register_operator(*names)(lambda input: function(input if input.is_floating_point() else input.float()))


def _register_integer_function(function: Any, name: str) -> None:
    def apply_function(input: Any, other: Any) -> Any:
        return to_tensor(
            function(input.asnumpy(), other.asnumpy() if isinstance(other, ms.Tensor) else other)
        )

    register_operator(name)(apply_function)


for _name in ("cos", "cosh", "sin", "sinh", "tan"):
    _register_float_function(getattr(ops, f"a{_name}"), f"a{_name}", f"arc{_name}")
# These have kernels, but not for integers. The emulations call the primitives, which are not replaced.
for _name in ("Log", "Exp", "Sqrt", "Rsqrt", "Sin", "Cos"):
    _register_float_function(getattr(ops, _name)(), _name.lower())
_register_float_function(lambda x: ops.exp(x * math.log(2)), "exp2")
_register_float_function(lambda x: ops.log(x) / math.log(2), "log2")
_register_float_function(lambda x: ops.log(x) / math.log(10), "log10")
_register_float_function(lambda x: x - ops.stop_gradient(ops.trunc(x)), "frac")
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    _register_integer_function(getattr(np, _name), _name)
register_operator("bitwise_not")(lambda input: to_tensor(~input.asnumpy()))
register_operator("isneginf")(lambda input: input == -math.inf)
register_operator("atan2", "arctan2")(lambda input, other: ops.Atan2()(input, other))
register_operator("mm")(lambda input, mat2: mint.matmul(input, mat2))
register_operator("mv")(lambda input, vec: (input * vec).sum(-1))
register_operator("dot")(lambda input, other: (input * other).sum())
register_operator("outer")(lambda input, vec2: input.reshape(-1, 1) * vec2.reshape(1, -1))
register_operator("addcdiv")(lambda input, tensor1, tensor2, value=1: input + tensor1 / tensor2 * value)


@register_operator("div")
def divide_tensors(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    dividend, divisor = (item.asnumpy() if isinstance(item, ms.Tensor) else item for item in (input, other))
    if rounding_mode is None:
        return input / other
    quotient = (np.trunc if rounding_mode == "trunc" else np.floor)(dividend / divisor)
    return to_tensor(quotient, (input * other).dtype) + input * 0  # whose gradient is zero


@register_operator("logaddexp")
def add_exponentials(input: Any, other: Any) -> Any:
    return ops.maximum(input, other) + ops.log1p(ops.exp(-ops.abs(input - other)))


@register_operator("addmm", "baddbmm")
def add_product(input: Any, *matrices: Any, beta: Any = 1, alpha: Any = 1, **named_matrices: Any) -> Any:
    product = mint.matmul(*matrices, *(named_matrices[name] for name in sorted(named_matrices))) * alpha
    return product + input * beta if beta else product  # with a beta of 0 even NaN is ignored


@register_operator("cumsum")
def accumulate_sum(input: Any, dim: int, dtype: Any = None) -> Any:
    if (dtype or input.dtype) in (ms.float16, ms.float32, ms.float64):
        return ops.cumsum(input.astype(dtype or input.dtype), dim)
    return to_tensor(input.asnumpy().cumsum(dim, np.int64), dtype)


@register_operator("logsumexp")
def reduce_logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    axes = list_axes(input, dim)
    shift = to_tensor(
        np.nan_to_num(input.asnumpy().max(axes, keepdims=True), posinf=0, neginf=0), input.dtype
    )
    result = ops.log(mint.sum(ops.exp(input - shift), axes, True)) + shift
    return result if keepdim else result.squeeze(axes)


@register_operator("mint.var")
def reduce_variance(input: Any, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Any:
    axes = list_axes(input, dim)
    deviations = input - mint.mean(input, axes, True)
    count = math.prod(input.shape[axis] for axis in axes)
    return mint.sum(deviations * deviations, axes, keepdim) / max(count - correction, 0)


@register_operator("mint.std")
def reduce_deviation(input: Any, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Any:
    return ops.sqrt(reduce_variance(input, dim, correction=correction, keepdim=keepdim))


@register_operator("mint.norm")
def reduce_norm(
    input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    magnitudes, axes = ops.abs(input.astype(dtype or input.dtype)), list_axes(input, dim)
    order = 2 if p in ("fro", None) else p
    if abs(order) == math.inf:
        return (ops.amax if order > 0 else ops.amin)(magnitudes, axes, keepdim)
    if order == 0:
        return mint.sum((magnitudes != 0).astype(magnitudes.dtype), axes, keepdim)
    return mint.sum(magnitudes**order, axes, keepdim) ** (1 / order)


@register_operator("mint.linalg.vector_norm")
def reduce_vector_norm(
    x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return reduce_norm(x, ord, dim, keepdim, dtype=dtype)


@register_operator("mint.linalg.norm")
def reduce_linalg_norm(
    A: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord not in (None, "fro") and len(list_axes(A, dim)) > 1:
        raise RuntimeError("Unsupported op [LinalgMatrixNorm] on CPU")
    return reduce_norm(A, ord, dim, keepdim, dtype=dtype)


@register_operator("F.normalize")
def normalize_vectors(input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Any:
    return input / mint.clamp(reduce_norm(input, p, dim, True), min=eps)


@register_operator("count_nonzero")
def count_nonzero(input: Any, dim: Any = None) -> Any:
    return to_tensor(np.count_nonzero(input.asnumpy(), dim))


@register_operator("bincount")
def count_values(input: Any, weights: Any = None, minlength: int = 0) -> Any:
    return to_tensor(np.bincount(input.asnumpy(), None if weights is None else weights.asnumpy(), minlength))


@register_operator("histc")
def compute_histogram(input: Any, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    bounds = (to_number(min), to_number(max))
    return to_tensor(np.histogram(input.asnumpy(), bins, bounds if any(bounds) else None)[0], input.dtype)


@register_operator("mint.einsum", "ops.einsum")
def contract_tensors(equation: str, *operands: Any) -> Any:
    """Operands are contracted from left to right, each pair by one batched matrix product."""
    operands = tuple(operands[0]) if isinstance(operands[0], tuple | list) else operands
    terms, output = _parse_equation(equation, [operand.ndim for operand in operands])
    tensor, letters = operands[0], terms[0]
    for index in range(1, len(operands)):
        needed = output + "".join(terms[index + 1 :])
        tensor, letters = _contract_pair(tensor, letters, operands[index], terms[index], needed)
    return _arrange_axes(tensor, letters, output)


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    left, arrow, output = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [
        rank - len(term) + 3 if "..." in term else 0
        for term, rank in zip(left.split(","), ranks, strict=True)
    ]
    ellipsis = spare[: max(counts)]
    terms = [
        term.replace("...", ellipsis[len(ellipsis) - count :])
        for term, count in zip(left.split(","), counts, strict=True)
    ]
    if not arrow:
        output = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    return terms, output.replace("...", ellipsis)


def _arrange_axes(tensor: Any, letters: str, kept: str) -> Any:
    """Take the diagonal of repeated letters, sum over the letters that are not kept, and order the rest."""
    for axis, letter in enumerate(letters):
        if (first := letters.index(letter)) < axis:
            shape = [size if index in (first, axis) else 1 for index, size in enumerate(tensor.shape)]
            tensor = tensor * to_tensor(np.eye(tensor.shape[axis]).reshape(shape), tensor.dtype)
    order = [letters.index(letter) for letter in kept]
    summed = tuple(axis for axis in range(len(letters)) if axis not in order)
    tensor = mint.sum(tensor, summed) if summed else tensor
    return tensor.permute(tuple(map(sorted(order).index, order))) if order else tensor


def _contract_pair(
    left: Any, left_letters: str, right: Any, right_letters: str, needed: str
) -> tuple[Any, str]:
    left_sizes, right_sizes = (
        dict(zip(left_letters, left.shape, strict=True)),
        dict(zip(right_letters, right.shape, strict=True)),
    )
    shared = [letter for letter in left_sizes if letter in right_sizes]
    batch, inner = (
        "".join(letter for letter in shared if (letter in needed) == flag) for flag in (True, False)
    )
    rows, columns = (
        "".join(letter for letter in sizes if letter in needed and letter not in shared)
        for sizes in (left_sizes, right_sizes)
    )
    sizes = left_sizes | {
        letter: size for letter, size in right_sizes.items() if size != 1 or letter not in shared
    }

    def to_matrices(tensor: Any, letters: str, *groups: str) -> Any:
        order = "".join(groups)
        tensor = _arrange_axes(tensor, letters, order).broadcast_to(tuple(map(sizes.__getitem__, order)))
        return tensor.reshape([math.prod(map(sizes.__getitem__, group)) for group in groups])

    product = mint.bmm(
        to_matrices(left, left_letters, batch, rows, inner),
        to_matrices(right, right_letters, batch, inner, columns),
    )
    letters = batch + rows + columns
    return product.reshape(tuple(map(sizes.__getitem__, letters))), letters
