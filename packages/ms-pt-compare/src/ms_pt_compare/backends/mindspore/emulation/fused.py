"""Ascend's fused operators, as MindSpore documents them."""

import math
from typing import Any

import numpy as np
from mindspore import mint, ops

from ms_pt_compare.backends.mindspore.emulation.indexing import repeat_elements, select_where
from ms_pt_compare.backends.mindspore.emulation.table import register_operator, take_indices, to_tensor

_UNLIMITED = 2**31 - 1
_TO_BNSD = {"BSH": (0, 2, 1, 3), "BSND": (0, 2, 1, 3), "SBH": (1, 2, 0, 3), "BNSD": (0, 1, 2, 3)}
_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL, _BAND = 2, 3, 4


@register_operator("ops.rms_norm")
def normalize_rms(x: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    values = x.float()
    inverse_rms = ops.rsqrt(mint.mean(values * values, tuple(range(-gamma.ndim, 0)), True) + epsilon)
    return (values * inverse_rms * gamma).astype(x.dtype), inverse_rms


@register_operator("ops.swiglu")
def apply_swiglu(input: Any, dim: int = -1) -> Any:
    gate, value = mint.chunk(input, 2, dim)
    return gate * ops.sigmoid(gate) * value


@register_operator("ops.rotary_position_embedding")
def rotate_pairs(x: Any, cos: Any, sin: Any, mode: int = 0) -> Any:
    """Mode 0 pairs the two halves of the last axis, and mode 1 its neighboring elements."""
    indices = np.arange(x.shape[-1])
    partners = indices ^ 1 if mode else np.roll(indices, len(indices) // 2)
    return x * cos + take_indices(x, partners, -1) * to_tensor(np.sign(indices - partners), x.dtype) * sin


@register_operator("ops.flash_attention_score")
def compute_attention(
    query: Any, key: Any, value: Any, head_num: int, real_shift: Any = None, drop_mask: Any = None,
    padding_mask: Any = None, attn_mask: Any = None, prefix: Any = None, actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None, keep_prob: float = 1.0, scalar_value: float = 1.0,
    pre_tokens: int = _UNLIMITED, next_tokens: int = _UNLIMITED, inner_precise: int = 0,
    input_layout: str = "BSH", sparse_mode: int = 0,
) -> Any:  # fmt: skip
    """A nonzero element of `attn_mask` is masked. It computes in float32."""
    if input_layout not in _TO_BNSD or sparse_mode > _BAND or keep_prob != 1:
        raise RuntimeError(
            "Unsupported op [FlashAttentionScore] on CPU with this layout, sparse_mode or keep_prob"
        )
    order, is_flat, dtype = _TO_BNSD[input_layout], query.ndim == 3, query.dtype
    head_size = query.shape[-1] // head_num if is_flat else query.shape[-1]
    query, key, value = (
        (item.reshape(*item.shape[:2], -1, head_size) if is_flat else item).permute(order).float()
        for item in (query, key, value)
    )
    if query.shape[1] != head_num:
        raise ValueError(f"head_num is {head_num}, and the query has {query.shape[1]} heads")
    key, value = (repeat_elements(item, head_num // item.shape[1], 1) for item in (key, value))
    scores = mint.matmul(query, key.swapaxes(2, 3))
    scores = (scores if real_shift is None else scores + real_shift) * scalar_value
    if attn_mask is not None:
        row_count, column_count = scores.shape[2:]
        offsets = np.arange(column_count) - np.arange(row_count)[:, None]
        offsets -= column_count - row_count if sparse_mode in (_RIGHT_DOWN_CAUSAL, _BAND) else 0
        if sparse_mode in (
            _LEFT_UP_CAUSAL,
            _RIGHT_DOWN_CAUSAL,
        ):  # the mask is then a fixed 2048x2048 triangle
            is_masked = offsets > 0
        elif sparse_mode == _BAND:
            is_masked = (offsets > next_tokens) | (offsets < -pre_tokens)
        else:
            is_masked = attn_mask.asnumpy() != 0
        scores = select_where(to_tensor(is_masked), -math.ldexp(1, 100), scores)
    output = mint.matmul(ops.softmax(scores, -1), value).permute(tuple(np.argsort(order).tolist()))
    return (output.reshape(*output.shape[:2], -1) if is_flat else output).astype(dtype)


@register_operator("ops.auto_generate.FlashAttentionScore.__call__")
def call_attention_primitive(
    primitive: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """The three results before the output serve only the kernel's own backward pass, and are None here."""
    settings = dict(primitive.init_attrs)
    head_count, settings["scalar_value"] = settings.pop("head_num"), settings.pop("scale_value")
    arguments = (query, key, value, head_count, *args)
    return None, None, None, compute_attention(*arguments, **settings | kwargs)


@register_operator("ops.speed_fusion_attention")
def compute_fused_attention(
    query: Any, key: Any, value: Any, head_num: int, input_layout: str, *, pse: Any = None,
    atten_mask: Any = None, scale: float = 1.0, pse_type: int = 1, gen_mask_parallel: bool = True,
    sync: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """The six further results serve only the kernel's own backward pass, and are None here."""
    if pse_type > 1:
        raise RuntimeError("Unsupported op [SpeedFusionAttention] on CPU with this pse_type")
    shift = pse if pse is None or pse_type == 1 else pse / scale
    output = compute_attention(
        query, key, value, head_num, shift, attn_mask=atten_mask, scalar_value=scale,
        input_layout=input_layout, **options,
    )  # fmt: skip
    return output, *(None,) * 6
