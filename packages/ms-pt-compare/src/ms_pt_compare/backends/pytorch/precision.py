"""Disabling of TF32 and bfloat16 reduced precision in float32 matmul, convolution and RNN kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

_OPERATORS: list[Any] = []
if hasattr(cudnn, "conv"):  # since PyTorch 2.9
    _OPERATORS += [cuda.matmul, *(getattr(cudnn, name) for name in ("conv", "rnn"))]
    _OPERATORS += [getattr(mkldnn, name) for name in ("matmul", "conv", "rnn")]


@contextmanager
def disable_reduced_precision() -> Iterator[None]:
    """PyTorch has legacy and per-operator switches, and raises on reading the former if the two differ."""
    operator_precisions = [operator.fp32_precision for operator in _OPERATORS]
    matmul_precision, allow_cudnn_tf32 = (
        "highest",
        True,
    )  # the defaults, which hold if only operators were set
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        allow_cudnn_tf32 = cudnn.allow_tf32
    _set_switches("highest", False, ["ieee"] * len(_OPERATORS))
    try:
        yield
    finally:
        _set_switches(matmul_precision, allow_cudnn_tf32, operator_precisions)


def _set_switches(matmul_precision: str, allow_cudnn_tf32: bool, operator_precisions: list[str]) -> None:
    torch.set_float32_matmul_precision(matmul_precision)
    cudnn.allow_tf32 = allow_cudnn_tf32
    for operator, precision in zip(_OPERATORS, operator_precisions, strict=True):
        operator.fp32_precision = "none"  # so that it keeps following its backend, if it did
        if operator.fp32_precision != precision:
            operator.fp32_precision = precision
