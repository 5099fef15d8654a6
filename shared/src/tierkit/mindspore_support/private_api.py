"""Every name of MindSpore's that this project uses and that is not in MindSpore's public interface."""

import contextlib
import copy
import ctypes
import functools
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Literal
from unittest import mock

import mindspore as ms
from mindspore import nn
from mindspore.common import initializer

from tierkit.errors import MissingPrivateNameError

# Each name as `pkgutil.resolve_name` takes it, with the checks that cannot do without it.
_REQUIRED_NAMES = {
    "mindspore.nn.cell:_pynative_executor.sync": ("compare", "compile", "fit"),
    "mindspore.nn.cell:_pynative_executor.clear_res": ("compile", "fit"),
    "mindspore.nn.cell:_pynative_executor.grad_flag": ("fit",),
    "mindspore.nn.cell:_cell_graph_executor.del_net_res": ("compile",),
    "mindspore.nn.layer.normalization:_BatchNorm": ("compile",),
    "mindspore.common.seed:_KERNEL_SEED": ("compare", "compile", "fit"),
    "mindspore.common.initializer:Normal._initialize": ("compare",),
}


def _find_name(name: str) -> Any:
    """None if this release lacks it, so that only the checks which need it are affected."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


BatchNorm = _find_name("mindspore.nn.layer.normalization:_BatchNorm")
attention_dropout = _find_name("mindspore.ops.function.nn_func:_inner_dropout")
# The module that defines the executors differs by version, and this one imports them.
graph_executor = _find_name("mindspore.nn.cell:_cell_graph_executor")
pynative_executor = _find_name("mindspore.nn.cell:_pynative_executor")
_MAX_PENDING_ERROR_COUNT = 16
_CAPTURE_MODES_BY_WRAPPER = {"staging_specialize": "ast", "_fn": "bytecode"}
_RANDOM_INITIALIZERS = (
    *("Normal", "TruncatedNormal", "Uniform"),
    *("HeNormal", "HeUniform", "XavierNormal", "XavierUniform"),
)


def require_private_names(check: Literal["compare", "compile", "fit"]) -> None:
    """Call it before a check, inside which a missing name would look like an error of the user's model."""
    names = [name for name, checks in _REQUIRED_NAMES.items() if check in checks]
    if check == "compile" and graph_executor:
        names.append(f"{type(graph_executor).__module__}:_check_recompile")
    missing = [name.replace(":", ".") for name in names if _find_name(name) is None]
    missing += [
        f"nn.Cell.{name}" for name in ("_cells", "_params", "_primitives") if not hasattr(nn.Cell(), name)
    ]
    if missing:
        raise MissingPrivateNameError(
            f"MindSpore {ms.__version__} has no {' and no '.join(missing)}, which this check needs"
        )


@functools.cache
def get_cell_attribute_names() -> frozenset[str]:
    """The instance attributes that `nn.Cell` itself defines."""
    return frozenset(vars(nn.Cell()))


def get_child_cells(cell: nn.Cell) -> dict[str, nn.Cell]:
    return {name: child for name, child in cell._cells.items() if child is not None}


def get_direct_tensors(cell: nn.Cell) -> dict[str, Any]:
    """The cell's parameters and buffers by attribute, without those of its children."""
    tensors = {**cell._params, **getattr(cell, "_buffers", {})}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def get_primitives(cell: nn.Cell) -> dict[str, Any]:
    return cell._primitives


def get_stop_gradient_class() -> type:
    return type(ms.ops.stop_gradient.__globals__.get("stop_gradient_op") or ms.ops.StopGradient())


def get_operator_seed_counters() -> dict[Any, int]:
    """The counters from which each new random operator takes its seed."""
    return sys.modules["mindspore.common.seed"]._KERNEL_SEED


def synchronize_operators() -> None:
    """Wait for PyNative's asynchronous operators, and raise the error of one that has failed."""
    pynative_executor.sync()


def discard_pending_errors() -> None:
    """Each failed operator raises once. An error left in the queue would come out of a later operator."""
    for _ in range(_MAX_PENDING_ERROR_COUNT):
        with contextlib.suppress(Exception):
            synchronize_operators()
            return


@contextlib.contextmanager
def patch_random_initializers(fill_array: Callable[[Any], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _RANDOM_INITIALIZERS:
            patch = mock.patch.object(getattr(initializer, name), "_initialize", staticmethod(fill_array))
            stack.enter_context(patch)
        yield


def disable_operator_threads() -> None:
    """Run CPU operators on the calling thread. This cannot be undone, so it is for worker processes.

    MindSpore passes each operator through two threads and spins until they finish, which takes a core from
    other processes. It has a switch to do without them, which it uses after a fork.
    """
    if ms.get_context("device_target") != "CPU":
        return
    with contextlib.suppress(OSError, AttributeError):  # a release without these symbols is only slower
        library = ctypes.CDLL(str(Path(ms.__file__).parent / "lib/libmindspore_runtime_pipeline.so"))
        get_pipeline = library["_ZN9mindspore7runtime8Pipeline3GetEv"]
        disable_threads = library["_ZN9mindspore7runtime8Pipeline27DisableMultiThreadAfterForkEv"]
        get_pipeline.restype = ctypes.c_void_p
        synchronize_operators()
        disable_threads(ctypes.c_void_p(get_pipeline()))


@contextlib.contextmanager
def use_synchronous_operators() -> Iterator[None]:
    """On CPU this saves about as much as `disable_operator_threads`, and can be undone."""

    def set_synchronous(value: bool) -> None:
        synchronize_operators()
        with mock.patch.object(ms.context, "logger"):  # it recommends a setting that cannot be undone
            ms.set_context(pynative_synchronize=value)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # a release without the setting is only slower
            if ms.get_context("device_target") == "CPU" and not ms.get_context("pynative_synchronize"):
                stack.callback(set_synchronous, False)
                set_synchronous(True)
        yield


def reset_autodiff() -> None:
    """A PyNative step that raises leaves autodiff recording, and some optimizers then do nothing."""
    if pynative_executor.grad_flag():
        pynative_executor.clear_res()


def reset_executor() -> None:
    discard_pending_errors()
    pynative_executor.clear_res()


class GraphCache:
    """Compiled graphs of a cell, separate from those that the cell's owner compiles."""

    def __init__(self, cell: nn.Cell):
        self._cell = cell
        self._graphs: set[str] = set()
        # A graph's key contains the cell's creation time.
        self._fields = {"_create_time": time.time_ns(), "_compile_cache": self._graphs, "_phase_cache": {}}

    def attach_to_cell(self) -> None:
        """Use this cache until the cell's attributes are restored."""
        vars(self._cell).update(self._fields)

    def release_graphs(self) -> None:
        if self._graphs:
            graph_executor.del_net_res(self._cell, self._graphs)
            self._graphs.clear()

    def __len__(self) -> int:
        return len(self._graphs)


@contextlib.contextmanager
def use_separate_graphs(cells: list[nn.Cell]) -> Iterator[None]:
    """The cells compile anew, and afterwards have only the graphs that they had before."""
    with contextlib.ExitStack() as stack:
        for cell in cells:
            cache = GraphCache(cell)
            stack.enter_context(mock.patch.dict(vars(cell)))
            stack.callback(cache.release_graphs)
            cache.attach_to_cell()
        yield


@contextlib.contextmanager
def record_compilations() -> Iterator[list[None]]:
    """A list that gains an item whenever a cell or a jit function misses the graph cache."""
    compilations: list[None] = []
    api_module = sys.modules[type(graph_executor).__module__]  # common.api, or graph.api since 2.9

    def count_compilation(*_arguments: Any) -> None:
        compilations.append(None)

    with mock.patch.object(api_module, "_check_recompile", count_compilation):
        yield compilations


def get_capture_mode(frame: FrameType | None) -> str | None:
    """The `capture_mode` of the `ms.jit` wrapper that runs in `frame`, if it is one."""
    is_mindspore = frame and frame.f_globals.get("__name__", "").startswith("mindspore.")
    return _CAPTURE_MODES_BY_WRAPPER.get(frame.f_code.co_name) if frame and is_mindspore else None


def disable_bytecode_capture() -> contextlib.AbstractContextManager[Any]:
    """`jit(capture_mode="bytecode")` ignores MS_JIT=0."""
    context_class = ms.jit.__globals__.get("PIJitCaptureContext")
    if context_class is None:
        return contextlib.nullcontext()
    return mock.patch.multiple(context_class, __enter__=lambda _: None, __exit__=lambda *_: None)


@functools.cache
def set_jit_backend(backend: str) -> None:
    """For every `@jit` function, in this process from now on."""
    executor_class = ms.jit.__globals__["_JitExecutor"]
    initialize = executor_class.__init__

    def initialize_with_backend(executor: Any, *args: Any, **kwargs: Any) -> None:
        initialize(executor, *args, **kwargs)
        config = executor.jit_config_dict or ms.JitConfig().jit_config_dict
        executor.jit_config_dict = {**config, "backend": backend}

    executor_class.__init__ = initialize_with_backend


def copy_mutability(value: Any, original: Any) -> Any:
    if getattr(original, "__ms_mutable__", False):
        return ms.mutable(value, getattr(original, "__ms_dynamic_len__", False))
    return value


def get_reduced_precision(cell: nn.Cell) -> str | None:
    """The dtype that `to_float` has given the cell, if it is narrower than float32."""
    flags = vars(cell)
    return "bfloat16" if flags.get("bf16") is True else "float16" if flags.get("fp16") is True else None


def copy_jit_config(source: nn.Cell, target: nn.Cell) -> None:
    target._jit_config_dict = dict(source.jit_config_dict)


def get_metrics(model: Any) -> dict[str, Any]:
    return model._metric_fns


def get_eval_indexes(model: Any) -> list[int] | None:
    """The indexes of the loss, the prediction and the label in the evaluation network's outputs."""
    return model._eval_indexes


def redirect_checkpoints(callback: Any, directory: Path) -> None:
    """A ModelCheckpoint would add files to the user's directory, and delete its oldest ones."""
    if isinstance(callback, ms.train.ModelCheckpoint):
        vars(callback).update(_directory=str(directory), _directory_func=None)


def copy_model(model: Any) -> Any:
    """A Model with the same networks, and its own metrics, loss scale and counters."""
    model_copy = copy.copy(model)
    model_copy._metric_fns = copy.deepcopy(model._metric_fns)
    model_copy._loss_scale_manager = copy.deepcopy(model._loss_scale_manager)
    return model_copy
