"""Conversion of PyTorch's tensors to arrays and samples."""

from typing import Any

import numpy as np
import torch

from ms_pt_compare.numerics.sampling import SAMPLE_SIZE, Array, get_sample_indices
from tierkit.models.pytree import list_leaves


def list_tensors(value: Any) -> list[torch.Tensor]:
    return list_leaves(value, torch.Tensor)


def to_array(tensor: torch.Tensor) -> Array:
    """Without a copy where possible. NumPy has no bfloat16."""
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)


def sample_tensor(tensor: torch.Tensor, sample_size: int = SAMPLE_SIZE) -> Array:
    if not tensor.numel() or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return np.zeros(sample_size)
    values = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
    indices = torch.from_numpy(get_sample_indices(values.numel(), sample_size)).to(values.device)
    return values.take(indices).cpu().double().numpy()
