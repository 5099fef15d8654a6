"""Saving and restoring all that running a MindSpore or PyTorch model can change.

Everything is restored in place, because compiled graphs, optimizers and the user's other objects refer to
these tensors and containers. No framework is imported here: one that is not loaded has no state.
"""

import functools
import inspect
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from tierkit.models.source_locations import is_user_file

_Snapshot = TypeVar("_Snapshot", bound="StateSnapshot")
_ATOMIC_TYPES = (type(None), bool, int, float, str)
_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator)
# A subclass may compute its items on access, as a lazy registry does, so only base methods are called.
_CONTAINER_TYPES = (OrderedDict, dict, list, set, deque)


@contextmanager
def preserve_state(*roots: Any) -> Iterator[None]:
    """Restore the roots and all random generators on exit, also after an exception."""
    with preserve_generators(), StateSnapshot(*roots):
        yield


@contextmanager
def preserve_generators() -> Iterator[None]:
    """Restore the frameworks' global random generators on exit."""
    with ExitStack() as stack:
        if ms := sys.modules.get("mindspore"):
            from tierkit.mindspore_support.private_api import get_operator_seed_counters

            stack.callback(ms.set_rng_state, ms.get_rng_state())
            stack.enter_context(StateSnapshot(get_operator_seed_counters()))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


class StateSnapshot:
    """The tensors, attributes, containers and Python or NumPy generators that are reachable from `roots`,
    and the globals that their methods name. A tensor for which `is_excluded` is true is not saved."""

    def __init__(self, *roots: Any, is_excluded: Callable[[Any], bool] = lambda _: False):
        self._is_excluded = is_excluded
        self._ms_tensor_type, self._cell_type = (
            _find_type("mindspore", "Tensor"),
            _find_type("mindspore.nn", "Cell"),
        )
        self._torch_tensor_type, self._module_type = (
            _find_type("torch", "Tensor"),
            _find_type("torch.nn", "Module"),
        )
        self._visited: dict[int, Any] = {}  # holds each object, so that its id is not reused
        self._ms_tensors: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        self._callbacks: list[Callable[[], None]] = []
        self._generators: list[Any] = [random, np.random]
        pending = list(roots)
        while pending:
            item = pending.pop()
            if type(item) not in _ATOMIC_TYPES and id(item) not in self._visited:
                self._visited[id(item)] = item
                pending.extend(self._save_object(item))
        self._generator_states = list(map(_get_generator_state, self._generators))

    def __enter__(self: _Snapshot) -> _Snapshot:
        return self

    def __exit__(self, *_error: object) -> None:
        self.restore_state()

    def restore_state(self, *, include_generators: bool = True) -> None:
        for container, base_type, items in self._containers:
            _restore_container(container, base_type, items)
        for callback in self._callbacks:
            callback()
        if include_generators:
            for generator, state in zip(self._generators, self._generator_states, strict=True):
                _set_generator_state(generator, state)

    def get_saved_array(self, tensor: Any) -> Any:
        """The saved value of a MindSpore tensor, or None."""
        return self._ms_tensors.get(id(tensor))

    def serialize_generators(self) -> bytes:
        """A value that changes whenever one of the Python or NumPy generators is drawn from."""
        return pickle.dumps(list(map(_get_generator_state, self._generators)))

    def _save_object(self, item: Any) -> Iterable[Any]:
        """Save one object, and return those that it refers to."""
        item_type: Any = type(item)
        if base_type := _find_container_type(item_type):
            items = _list_items(item, base_type)
            self._containers.append((item, base_type, items))
            return items
        if issubclass(item_type, tuple):
            return tuple.__iter__(item)
        if issubclass(item_type, type):
            return self._save_globals(item) if is_user_class(item) else ()
        if issubclass(item_type, self._ms_tensor_type):
            has_data = all(
                size is not None and size >= 0 for size in item.shape
            )  # unlike one for `set_inputs`
            if has_data and not self._is_excluded(item):
                self._save_mindspore_tensor(item)
        elif issubclass(item_type, self._torch_tensor_type):
            if not self._is_excluded(item):
                return self._save_torch_tensor(item)
        elif item_type is np.ndarray and item.flags.writeable:
            self._callbacks.append(functools.partial(np.copyto, item, item.copy()))
        elif issubclass(item_type, _GENERATOR_TYPES) and item_type is not random.SystemRandom:
            self._generators.append(item)
        elif issubclass(item_type, (self._cell_type, self._module_type)) or is_user_class(item_type):
            # A lazy PyTorch module changes its class on its first call, which cannot be undone.
            is_lazy = hasattr(item_type, "has_uninitialized_params") and item.has_uninitialized_params()
            return () if is_lazy else (getattr(item, "__dict__", None), *item_type.__mro__)
        return ()

    def _save_mindspore_tensor(self, tensor: Any) -> None:
        from tierkit.mindspore_support.tensors import view_tensor, write_tensor

        saved = self._ms_tensors[id(tensor)] = view_tensor(tensor).copy()

        def restore_tensor() -> None:
            if not np.array_equal(view_tensor(tensor), saved):
                write_tensor(tensor, saved)

        self._callbacks.append(restore_tensor)

    def _save_torch_tensor(self, tensor: Any) -> Iterable[Any]:
        torch = sys.modules["torch"]
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
            return ()
        data, saved, requires_grad = tensor.data, tensor.data.clone(), tensor.requires_grad
        gradient = tensor.grad if tensor.is_leaf else None

        def restore_tensor() -> None:
            if not torch.equal(data, saved):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(saved)
            if tensor.is_leaf and not tensor.is_inference():
                tensor.data, tensor.requires_grad, tensor.grad = data, requires_grad, gradient

        self._callbacks.append(restore_tensor)
        return (gradient,)

    def _save_globals(self, user_class: type) -> Iterator[Any]:
        saved_types = (
            *_ATOMIC_TYPES,
            *_GENERATOR_TYPES,
            list,
            dict,
            self._ms_tensor_type,
            self._torch_tensor_type,
        )
        members = list(vars(user_class).values())
        yield from (member for member in members if isinstance(member, list | dict))
        for method in filter(inspect.isfunction, map(inspect.unwrap, filter(inspect.isfunction, members))):
            namespace = method.__globals__
            for name in filter(namespace.__contains__, method.__code__.co_names):
                if issubclass(type(namespace[name]), saved_types):
                    self._callbacks.append(functools.partial(namespace.__setitem__, name, namespace[name]))
                    yield namespace[name]


def is_user_class(value_type: type) -> bool:
    return _is_user_module(str(value_type.__module__))


@functools.cache
def _is_user_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_user_file(file) if file else name == "__main__"


def _find_type(module_name: str, name: str) -> Any:
    """For `issubclass`: the type, or an empty tuple if its framework is not loaded."""
    return getattr(sys.modules.get(module_name), name, ())


@functools.lru_cache(maxsize=1024)
def _find_container_type(value_type: type) -> Any:
    return next((base_type for base_type in _CONTAINER_TYPES if issubclass(value_type, base_type)), None)


def _list_items(container: Any, base_type: Any) -> list[Any]:
    """For a mapping, its keys and then its values."""
    items = list(base_type.__iter__(container))
    return (
        items + [dict.__getitem__(container, key) for key in items] if issubclass(base_type, dict) else items
    )


def _restore_container(container: Any, base_type: Any, items: list[Any]) -> None:
    if list(map(id, _list_items(container, base_type))) == list(map(id, items)):
        return
    base_type.clear(container)
    if issubclass(base_type, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            base_type.__setitem__(container, key, value)
    else:
        (set.update if base_type is set else base_type.extend)(container, items)


def _get_generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)
