"""Construction of a model that is given by name, with the loss and the optimizer that its file defines."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ms_pt_compare.backends.common.introspection import find_return_source
from ms_pt_compare.schema.options import BuiltModel
from tierkit.models.loading import NetSpec, load_net
from tierkit.models.source_locations import SourceLocation
from tierkit.system.files import check_output_path

_COMPONENT_NAMES = {
    "loss": ("TestLoss", "loss_fn", "make_loss", "get_loss", "criterion", "loss"),
    "optimizer": ("TestOptimizer", "make_optimizer", "get_optimizer", "create_optimizer", "optimizer"),
}


def build_model(spec: NetSpec, output_path: str | None) -> BuiltModel:
    with _reject_reads(output_path):
        net = load_net(spec)
    modules = (
        module for module in reversed(list(sys.modules.values())) if _get_module_file(module) == spec.source
    )
    namespace = vars(next(modules) if spec.is_file else sys.modules[spec.source])
    components = {
        role: namespace[name]
        for role, names in _COMPONENT_NAMES.items()
        for name in reversed(names)
        if callable(namespace.get(name))
    }
    return BuiltModel(net, components)


def _get_module_file(module: Any) -> str | None:
    return getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module


@contextmanager
def _reject_reads(output_path: str | None) -> Iterator[None]:
    """Raise `InputError` if the block imports or opens `output_path`, which makes it an input. For worker
    processes only, because an audit hook cannot be removed."""
    if output_path is None or not Path(output_path).exists():
        yield
        return
    opened_paths: list[str] = []
    is_active = True

    def record_open(event: str, arguments: tuple[Any, ...]) -> None:
        if is_active and event == "open" and not isinstance(arguments[0], int):
            opened_paths.append(os.fsdecode(arguments[0]))

    sys.addaudithook(record_open)
    try:
        yield
    finally:
        is_active = False
    module_paths = filter(None, map(_get_module_file, list(sys.modules.values())))
    check_output_path(output_path, inputs=[*opened_paths, *module_paths], overwrite=True)


def build_loss(definition: Any) -> tuple[Any, bool]:
    """From a class, a factory, a layer or a function: what to call, and whether it takes labels."""
    is_factory = isinstance(definition, type) or (
        inspect.isfunction(definition) and not _list_required_parameters(definition)
    )
    loss = definition() if is_factory else definition
    return loss, len(_list_required_parameters(_get_forward(loss))) > 1


def build_optimizer(factory: Any, net: Any, parameters: list[Any]) -> Any:
    """The factory gets the trainable parameters, or the model if its argument is named so."""
    return factory(
        net if _list_required_parameters(factory)[:1] in (["net"], ["model"], ["network"]) else parameters
    )


def find_component_source(definition: Any) -> SourceLocation | None:
    return find_return_source(_get_forward(definition))


def _get_forward(definition: Any) -> Any:
    return getattr(definition, "construct", None) or getattr(definition, "forward", definition)


def _list_required_parameters(function: Any) -> list[str]:
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
