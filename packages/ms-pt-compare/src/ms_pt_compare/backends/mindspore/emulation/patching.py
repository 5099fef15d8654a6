"""Installation of the emulated operators. Each is used only after MindSpore's own has lacked a kernel."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms

from ms_pt_compare.backends.mindspore.emulation import (  # noqa: F401
    arithmetic,
    creation,
    fused,
    in_place,
    indexing,
    layers,
    losses,
    resizing,
    windows,
)
from ms_pt_compare.backends.mindspore.emulation.table import CONDITIONS, OPERATORS
from tierkit.mindspore_setup import find_missing_kernel
from tierkit.mindspore_support.private_api import discard_pending_errors, synchronize_operators
from tierkit.models.pytree import list_leaves

_ASCEND_ONLY = re.compile(
    r"(?i)only .{0,20}ascend|not support\w* .{0,30}cpu|is not implemented|unregistered"
    # On CPU these fall back to an older operator, which rejects arguments that Ascend accepts.
    r"|dot\\?', the inputs x1, x2|'Tensor.diag', the argument 'diagonal'|IndexAdd\].*indices type"
)


class Emulator:
    def __init__(self) -> None:
        self.used_names: set[str] = set()
        self.has_float16_attention = False
        """Whether a fused attention operator got float16, to which ports cast for its kernel."""
        self._has_kernel: dict[tuple[Any, ...], bool] = {}
        self._is_installed = False
        self._methods: list[tuple[type, str, Any, Any]] = []
        self._functions: dict[str, dict[int, tuple[Any, Any]]] = {}
        wrappers: dict[int, Any] = {}
        for name, emulation in OPERATORS.items():
            *owner_names, attribute = name.split(".")
            owner = functools.reduce(lambda parent, child: getattr(parent, child, None), owner_names, ms)
            if (native := getattr(owner, attribute, None)) is None:  # not in this release
                continue
            wrapper = self._wrap_operator(
                name.removesuffix(".construct").removesuffix(".__call__"), native, emulation
            )
            if isinstance(owner, type):
                self._methods.append((owner, attribute, vars(owner).get(attribute), wrapper))
            else:
                wrapper = wrappers.setdefault(id(native), wrapper)
                for alias in {attribute, getattr(native, "__name__", attribute)}:  # pad is defined as pad_ext
                    self._functions.setdefault(alias, {})[id(native)] = native, wrapper

    def reset_usage(self) -> None:
        self.used_names, self.has_float16_attention = set(), False

    @contextmanager
    def set_enabled(self, is_enabled: bool) -> Iterator[None]:
        was_installed = self._is_installed
        self._set_installed(is_enabled)
        try:
            yield
        finally:
            self._set_installed(was_installed)

    def wrap_attributes(self, cells: Iterable[Any]) -> None:
        """For functions that a model stored before the installation, as in `self.act = gelu`."""
        wrappers = {key: pair[1] for pairs in self._functions.values() for key, pair in pairs.items()}
        for attributes in (cell.__dict__ for cell in cells if self._is_installed):
            attributes.update(
                {name: wrappers[id(item)] for name, item in attributes.items() if id(item) in wrappers}
            )

    def _set_installed(self, is_installed: bool) -> None:
        if is_installed == self._is_installed:
            return
        self._is_installed = is_installed
        for owner, attribute, native, wrapper in self._methods:
            if is_installed or native is not None:
                setattr(owner, attribute, wrapper if is_installed else native)
            else:
                delattr(owner, attribute)
        # Every module that binds a function, as `from mindspore.mint import arange` does.
        for module in list(sys.modules.values()):
            namespace = getattr(module, "__dict__", {})
            for attribute in self._functions.keys() & namespace.keys():
                for pair in self._functions[attribute].values():
                    if namespace[attribute] is pair[not is_installed]:
                        namespace[attribute] = pair[is_installed]

    def _wrap_operator(self, name: str, native: Any, emulation: Callable[..., Any]) -> Callable[..., Any]:
        condition = CONDITIONS.get(name)

        @functools.wraps(native)
        def call_operator(*args: Any, **kwargs: Any) -> Any:
            if condition:
                has_kernel: bool | None = not condition(*args, **kwargs)
            else:
                key = (name, *map(_get_argument_type, (*args, *kwargs.values())), *kwargs)
                has_kernel = self._has_kernel.get(key)
            if has_kernel or not self._is_installed:
                return native(*args, **kwargs)
            if has_kernel is None:  # MindSpore validates the arguments before it looks for a kernel
                synchronize_operators()
                try:
                    result = native(*args, **kwargs)
                    synchronize_operators()
                except (RuntimeError, TypeError, ValueError) as error:
                    if not (find_missing_kernel(error) or _ASCEND_ONLY.search(str(error))):
                        raise
                    discard_pending_errors()
                    self._has_kernel[key] = False
                else:
                    # A cell's kernel also depends on its settings and its mode.
                    if not isinstance(next(iter(args), None), ms.nn.Cell):
                        self._has_kernel[key] = True
                    return result
            self.used_names.add(name)
            if "attention" in name.lower():
                self.has_float16_attention |= list_leaves((args, kwargs), ms.Tensor)[0].dtype == ms.float16
            try:
                return emulation(*args, **kwargs)
            except (TypeError, AttributeError) as error:  # MindSpore has accepted these argument types
                raise RuntimeError(
                    f"Unsupported op [{name.rpartition('.')[2]}] with these arguments"
                ) from error

        return call_operator


@functools.cache
def get_emulator() -> Emulator:
    """There is one for each process, since a model may keep a wrapper from one comparison to the next."""
    return Emulator()


def _get_argument_type(value: Any) -> Any:
    if isinstance(value, ms.Tensor):
        return str(value.dtype), value.ndim
    return value if isinstance(value, str | bool) else type(value)
