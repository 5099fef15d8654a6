"""Deterministic stubs for MindSpore's common random operators, which work in both modes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

from tierkit.mindspore_support import private_api
from tierkit.mindspore_support.random_stubs import DROPOUT_FUNCTIONS, DROPOUT_PRIMITIVES, replace_functions

# The stubs below are compiled as part of the user's net, so they keep to graph mode's syntax.


@ops.constexpr
def _generate_values(shape: Any, is_normal: bool) -> Any:
    generator = np.random.default_rng(0)
    return ms.Tensor((generator.standard_normal if is_normal else generator.random)(shape), ms.float32)


def _generate_for_size(size: Any, is_normal: bool, dtype: Any) -> Any:
    shape = size[0] if len(size) == 1 and isinstance(size[0], (tuple, list)) else size
    return _generate_values(tuple(shape), is_normal).astype(ms.float32 if dtype is None else dtype)


def _stub_rand(*size: Any, dtype: Any = None, seed: Any = None, generator: Any = None) -> Any:
    return _generate_for_size(size, False, dtype)


def _stub_randn(*size: Any, dtype: Any = None, seed: Any = None, generator: Any = None) -> Any:
    return _generate_for_size(size, True, dtype)


def _stub_rand_like(input: Any, seed: Any = None, *, dtype: Any = None) -> Any:
    return _generate_for_size(input.shape, False, input.dtype if dtype is None else dtype)


def _stub_randn_like(input: Any, seed: Any = None, *, dtype: Any = None) -> Any:
    return _generate_for_size(input.shape, True, input.dtype if dtype is None else dtype)


def _stub_standard_normal(shape: Any, seed: Any = None) -> Any:
    return _generate_for_size(shape, True, None)


def _stub_uniform_real(shape: Any) -> Any:
    return _generate_for_size(shape, False, None)


def _stub_normal(shape: Any, mean: Any, stddev: Any, seed: Any = None) -> Any:
    return _generate_for_size(shape, True, None) * stddev + mean


def _stub_uniform(shape: Any, minval: Any, maxval: Any, seed: Any = None, dtype: Any = ms.float32) -> Any:
    return (_generate_for_size(shape, False, None) * (maxval - minval) + minval).astype(dtype)


def _stub_bernoulli(input: Any, p: Any = 0.5, seed: Any = None) -> Any:
    return (_generate_for_size(input.shape, False, None) < p).astype(input.dtype)


def _stub_dropout(
    input: Any, p: Any = 0.5, training: Any = True, seed: Any = None, inplace: Any = False
) -> Any:
    return input * (1 - p / 4) if training else input  # a wrong rate or flag still shows


def _stub_dropout_primitive(x: Any) -> Any:
    return x * 0.875, ops.ones_like(x)


_FUNCTIONS: dict[Any, Any] = {
    **dict.fromkeys(filter(None, (*DROPOUT_FUNCTIONS, private_api.attention_dropout)), _stub_dropout),
    **dict.fromkeys((ops.rand, mint.rand), _stub_rand),
    **dict.fromkeys((ops.randn, mint.randn), _stub_randn),
    **dict.fromkeys((ops.rand_like, mint.rand_like), _stub_rand_like),
    **dict.fromkeys((ops.randn_like, mint.randn_like), _stub_randn_like),
    ops.standard_normal: _stub_standard_normal,
    ops.normal: _stub_normal,
    ops.uniform: _stub_uniform,
    ops.bernoulli: _stub_bernoulli,
}
_PRIMITIVES = {
    **dict.fromkeys(DROPOUT_PRIMITIVES, _stub_dropout_primitive),
    ops.StandardNormal: _stub_standard_normal,
    ops.UniformReal: _stub_uniform_real,
}


@contextlib.contextmanager
def fix_random_operators(cells: list[nn.Cell], *, only_dropout: bool = False) -> Iterator[None]:
    """Replace the functions wherever they are bound, and the primitives that `cells` hold."""

    def select_stubs(stubs: dict[Any, Any]) -> dict[Any, Any]:
        dropout_stubs = (_stub_dropout, _stub_dropout_primitive)
        return {key: stub for key, stub in stubs.items() if stub in dropout_stubs or not only_dropout}

    functions, primitives = select_stubs(_FUNCTIONS), select_stubs(_PRIMITIVES)
    stubs_by_id = {id(function): stub for function, stub in functions.items()}
    with contextlib.ExitStack() as stack:
        for fields in (vars(cell) for cell in cells):
            for name, value in fields.items():
                if stub := stubs_by_id.get(id(value)) or primitives.get(type(value)):
                    stack.callback(fields.__setitem__, name, value)
                    fields[name] = stub
        stack.enter_context(replace_functions(functions))
        yield
