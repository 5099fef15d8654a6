"""The kind and the settings of PyTorch's modules and functions, in terms that both frameworks share."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ms_pt_compare.backends.common.introspection import get_numeric_attributes
from ms_pt_compare.layers.registry import KINDS, get_family, normalize_settings, parse_kind
from ms_pt_compare.schema.trace import CUSTOM, Settings, Shape

_MODULE_ATTRIBUTE_NAMES = frozenset(vars(nn.Module()))
# The records of these families list their modules' parameters, which their functions do not share.
_MODULE_ONLY_FAMILIES = ("loss", "pad", "flatten", "attention", "recurrent")


@functools.cache
def _find_builtin_class(module_type: Any) -> Any:
    """The class of torch.nn whose computation this class has, unless it overrides it."""
    base = next(base for base in module_type.__mro__ if base.__module__.startswith("torch.nn.modules"))
    is_inherited = all(
        getattr(module_type, name, None) is getattr(base, name, None) for name in ("forward", "_conv_forward")
    )
    return base if is_inherited and base is not nn.Module else None


def get_kind_and_rank(module: nn.Module) -> tuple[str, int]:
    base = _find_builtin_class(module.__class__)
    if base is None or "forward" in vars(module):
        return CUSTOM, 0
    kind, rank = parse_kind(base.__name__.removeprefix("Lazy").replace("NonDynamicallyQuantizable", ""))
    return (kind, rank) if kind in KINDS or not (module._modules or kind == "sequential") else (CUSTOM, 0)


def read_module_settings(module: nn.Module, input_shape: Shape = ()) -> Settings:
    kind, rank = get_kind_and_rank(module)
    if kind == CUSTOM:
        return get_numeric_attributes(module, _MODULE_ATTRIBUTE_NAMES)
    names = [*KINDS[kind].parameters, "padding_mode"] if kind in KINDS else []
    settings = read_function_settings(
        kind, rank, {name: getattr(module, name) for name in names if hasattr(module, name)}, input_shape
    )
    if (
        settings.get("affine") and not module.weight.requires_grad
    ):  # a target may express frozen weights either way
        del settings["affine"]
    return settings


@functools.cache
def get_function_kind(function: Any) -> tuple[str, int] | None:
    """For a function that has an equivalent MindSpore layer."""
    name = getattr(function, "__name__", "")
    kind, rank = parse_kind(name)
    if kind not in KINDS or get_family(kind) in _MODULE_ONLY_FAMILIES:
        return None
    return (
        (kind, rank)
        if get_family(kind) == "activation" or function is getattr(functional, name, None)
        else None
    )


def bind_arguments(kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = KINDS[kind].parameters
    return dict(zip(parameters, args[1:], strict=False)) | {
        name: value for name, value in kwargs.items() if name in parameters
    }


def read_function_settings(kind: str, rank: int, arguments: dict[str, Any], input_shape: Shape) -> Settings:
    return normalize_settings(
        kind, rank, {name: _to_setting(value) for name, value in arguments.items()}, input_shape
    )


def _to_setting(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    if isinstance(value, list | tuple):
        return tuple(item.item() if hasattr(item, "item") else item for item in value)
    return value.item() if hasattr(value, "item") else value
