"""Loading of a PyTorch checkpoint, without running code from it."""

import argparse
import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from tierkit.errors import InputError

_MAX_PREFIX_DEPTH = 3  # as in "module._orig_mod.model."
_MAX_LISTED_KEY_COUNT = 3
_MIN_SAFE_PICKLE_VERSION = "2.6"  # CVE-2025-32434
_DIRECTORY_PATTERNS = (
    "*.safetensors.index.json",
    "model.safetensors",
    "*.safetensors",
    "*.bin.index.json",
    "*model.bin",
)
_NUMPY_CONSTRUCTORS: tuple[Any, ...] = np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]
# What training scripts save beside the weights. None of these runs code when it is unpickled.
_SAFE_GLOBALS = [
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(code)) for code in "?bBhilefd"),
    *(
        (function, f"numpy.{package}.multiarray.{function.__name__}")
        for function in _NUMPY_CONSTRUCTORS
        for package in ("core", "_core")
    ),
]
Weights = dict[str, torch.Tensor]


def load_checkpoint(net: nn.Module, path: Path, key: str | None = None) -> None:
    """Load every weight of `net` from the file, or raise `InputError`. `key` selects one of several sets."""
    candidates = dict(_find_weight_sets(_read_checkpoint(path)))
    if key is not None:
        if key not in candidates:
            raise InputError(
                f"{path} has no weights under {key!r}, only under {', '.join(map(repr, candidates))}"
            )
        candidates = {key: candidates[key]}
    if not candidates:
        raise InputError(f"{path} holds no tensors")
    expected = net.state_dict(keep_vars=True)
    candidates = {name: _align_prefixes(weights, expected) for name, weights in candidates.items()}
    problems = {name: _describe_problems(weights, expected) for name, weights in candidates.items()}
    fitting_names = [name for name in candidates if not problems[name]]
    if len(fitting_names) > 1:
        names = " and ".join(map(repr, fitting_names))
        raise InputError(f"{path} holds weights that fit under {names}; choose with --pt-weights-key")
    if not fitting_names:
        closest = max(candidates, key=lambda name: len(candidates[name].keys() & expected.keys()))
        raise InputError(f"{path} does not fit the PyTorch net: {problems[closest]}")
    net.load_state_dict(candidates[fitting_names[0]], strict=False)


def _find_weight_sets(stored: Mapping[Any, Any], name: str = "") -> Iterator[tuple[str, Weights]]:
    """Each mapping that holds tensors, by its dotted key."""
    if weights := {str(key): value for key, value in stored.items() if isinstance(value, torch.Tensor)}:
        yield name, weights
    for key, value in stored.items():
        if isinstance(value, Mapping) and isinstance(key, str):
            yield from _find_weight_sets(value, f"{name}.{key}".lstrip("."))


def _align_prefixes(stored: Weights, expected: Weights) -> Weights:
    """Either side may have a prefix that the other lacks. Entries outside the file's prefix are not the
    model's."""
    return max(
        (
            {
                added + key.removeprefix(removed): value
                for key, value in stored.items()
                if key.startswith(removed)
            }
            for removed in _list_prefixes(stored)
            for added in _list_prefixes(expected)
        ),
        key=lambda renamed: len(renamed.keys() & expected.keys()),
    )


def _describe_problems(stored: Weights, expected: Weights) -> str:
    loaded_ids = {id(expected[key]) for key in stored if key in expected}  # a tied weight is stored once
    problems = {
        "lacks": [
            key
            for key, value in expected.items()
            if id(value) not in loaded_ids and value.is_floating_point()
        ],
        "has other shapes for": [
            key for key in expected if key in stored and expected[key].shape != stored[key].shape
        ],
        "has the unexpected keys": [
            key for key in stored if key not in expected and stored[key].is_floating_point()
        ],
    }
    return "; ".join(f"it {problem} {_format_keys(keys)}" for problem, keys in problems.items() if keys)


def _format_keys(keys: list[str]) -> str:
    remaining_count = len(keys) - _MAX_LISTED_KEY_COUNT
    return ", ".join(keys[:_MAX_LISTED_KEY_COUNT]) + (
        f" and {remaining_count} more" if remaining_count > 0 else ""
    )


def _list_prefixes(state: Mapping[str, Any]) -> list[str]:
    """Those of the middle key, since a counter or a loss's weight may come first or last."""
    components = [*state, ""][len(state) // 2].split(".")[:-1][:_MAX_PREFIX_DEPTH]
    return [
        "".join(f"{component}." for component in components[:depth]) for depth in range(len(components) + 1)
    ]


def _read_checkpoint(path: Path) -> Mapping[Any, Any]:
    if path.is_dir():
        files = next(filter(None, (sorted(path.glob(pattern)) for pattern in _DIRECTORY_PATTERNS)), [])
        if len(files) != 1:
            raise InputError(f"{path} holds {len(files)} checkpoints; name one file or one index")
        path = files[0]
    if path.suffix != ".json":
        return _read_file(path)
    try:
        files = [
            path.parent / Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path} is not the index of a sharded checkpoint: it has no valid weight_map"
        ) from None
    shards = map(_read_file, dict.fromkeys(files))
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def _read_file(path: Path) -> Mapping[Any, Any]:
    is_safetensors = path.suffix.lower() == ".safetensors"
    if not is_safetensors and torch.__version__ < _MIN_SAFE_PICKLE_VERSION:
        raise InputError(
            f"PyTorch before {_MIN_SAFE_PICKLE_VERSION} may run code from {path}; use a .safetensors file"
        )
    try:
        if is_safetensors:
            return load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which are not loaded; save the net's "
            "state_dict() instead"
        ) from None
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"cannot read the checkpoint {path}: {first_line}") from None
    if not isinstance(stored, Mapping):
        raise InputError(f"{path} holds a {type(stored).__name__}, not a state_dict")
    return stored
