"""Prefill and one decode step, by the conventions of transformers."""

from collections.abc import Callable, Mapping
from typing import Any

from ms_pt_compare.numerics.sampling import Array

CACHE_NAME = "past_key_values"


def run_decode_step(model: Any, ids: Array, create_tensor: Callable[[Array], Any]) -> Any:
    """The first output for the last token, given the cache of the others. None if there is no cache."""
    prefill = model(input_ids=create_tensor(ids[:, :-1]), use_cache=True)
    if isinstance(prefill, Mapping):
        cache = prefill.get(CACHE_NAME)
    else:
        cache = prefill[1] if isinstance(prefill, tuple) and len(prefill) > 1 else None
    if cache is None:
        return None
    result = model(input_ids=create_tensor(ids[:, -1:]), use_cache=True, **{CACHE_NAME: cache})
    return next(iter(result.values() if isinstance(result, Mapping) else result))
