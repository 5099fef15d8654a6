"""All that the core asks of the target's framework. A method that runs the target raises `TargetError`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from ms_pt_compare.layers.kind import TrainingProbe
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.protocols.observer import (
    Cell,
    ModelOverrides,
    Observer,
    StatementListener,
    TargetError,
    Tensor,
)
from ms_pt_compare.schema.fixes import LayerSpec
from ms_pt_compare.schema.scenario import ModelOutputs, RandomSite
from ms_pt_compare.schema.trace import Call, Layer, Trace, Weight
from tierkit.models.inputs import ModelInputs
from tierkit.models.precision import DevicePrecision
from tierkit.models.source_locations import SourceLocation

ExecutionMode = Literal["graph", "pynative", "eager"]
""""pynative" compiles `@ms.jit` functions, and "eager" compiles nothing."""
LossTerms = list[tuple[Tensor, Array | None]]
"""The loss is the sum of each tensor times its array. Without an array the tensor gets a zero gradient."""


@dataclass(frozen=True)
class FunctionUse:
    """A call of stop_gradient in a cell's code."""

    call: Call
    preceding_call_count: int
    source: SourceLocation | None


@dataclass
class BackwardResult:
    trace: Trace | None = None
    failure: TargetError | None = None
    input_gradients: dict[int, Array] = field(default_factory=dict)
    weight_gradients: dict[str, Array] = field(default_factory=dict)
    statistics: dict[str, Array] = field(default_factory=dict)
    stop_gradients: list[FunctionUse] = field(default_factory=list)


class TensorOperations(Protocol):
    def read_tensor(self, tensor: Tensor) -> Array:
        """The array may share the tensor's memory."""

    def create_tensor(self, array: Array, like: Tensor = None) -> Tensor:
        """A copy, in the dtype of `like` if both or neither are floating-point."""

    def write_tensor(self, tensor: Tensor, array: Array) -> None:
        """Change the tensor wherever it is referenced."""

    def replace_value_keep_gradient(self, tensor: Tensor, array: Array, in_place: bool) -> Tensor: ...

    def cast_float_tensor(self, tensor: Tensor, dtype: str) -> Tensor: ...

    def is_parameter(self, tensor: Tensor) -> bool: ...

    def is_floating_point(self, tensor: Tensor) -> bool: ...

    def register_gradient_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> bool:
        """False if the tensor cannot have a gradient."""


class TargetModel(Protocol):
    layers: dict[str, Layer]
    weights: dict[str, Weight]
    training_components: dict[str, Any]
    name: str
    platform: str
    """The framework's version and the device."""
    compiled_mode: ExecutionMode | None
    """The mode in which the model compiles when the user runs it, if it may."""

    def read_weight(self, name: str) -> Array: ...

    def write_weight(self, name: str, array: Array) -> None: ...

    def is_parameter(self, name: str) -> bool: ...

    def find_weight_source(self, name: str) -> SourceLocation | None: ...

    def find_plain_tensor(self, path: str, attribute: str) -> SourceLocation | None:
        """The line that assigns a layer's attribute, if that is a tensor but no parameter or buffer."""

    def find_random_weights(self, names: list[str]) -> set[str]:
        """Those of `names` that differ from one construction of the model to the next, as far as is known."""

    def list_unexecuted_lines(self) -> list[SourceLocation]: ...

    def cast_weights(self, dtype: str, overrides: ModelOverrides) -> AbstractContextManager[None]: ...


class TargetRunner(Protocol):
    def trace_model(
        self, inputs: ModelInputs, observer: Observer, overrides: ModelOverrides
    ) -> tuple[Trace, TargetError | None]:
        """After an error the trace is partial."""

    def predict_remaining_calls(self, trace: Trace) -> Trace:
        """Append a call for each layer that a failed run did not reach, in order of declaration."""

    def run_model(self, inputs: ModelInputs, mode: ExecutionMode) -> list[Array]: ...

    def list_emulated_operators(self) -> list[str]: ...

    def measure_precision(self) -> DevicePrecision: ...

    def trace_statements(self, listener: StatementListener) -> AbstractContextManager[None]: ...

    def compute_outputs(self, inputs: ModelInputs) -> ModelOutputs: ...

    def keep_state_after_call(self, inputs: ModelInputs) -> AbstractContextManager[None]:
        """Call the model. Each run in the block starts from the state that this call leaves."""

    def run_decode_step(self, ids: Array) -> Array | None:
        """The first output for the last token, given the cache of the others; None without a cache."""

    def run_layer(self, path: str, array: Array) -> Array:
        """The layer's first output for one input."""

    def replay_call(self, call: Call, array: Array, overrides: ModelOverrides) -> Array:
        """Repeat a call that has one input tensor on `array`, and return its first output."""

    def format_arguments(self, call: Call, tensor_code: str) -> str | None:
        """The call's arguments as code, with `tensor_code.format(index)` for each tensor; None unless they
        are all tensors and literals."""


class LayerFactory(Protocol):
    def build_layer(self, spec: LayerSpec, weights_by_role: dict[str, Array]) -> Cell | None:
        """A cell in eval mode, or None if the framework rejects the arguments."""

    def run_training_probe(self, cell: Cell, probe: TrainingProbe) -> tuple[Array, Array]:
        """The actual and the expected measurement."""

    def has_trainable_weights(self, cell: Cell) -> bool: ...


class TargetOptimizer(Protocol):
    type_name: str
    is_classic: bool
    """It is one of `mindspore.nn`'s, whose arithmetic is not PyTorch's."""

    def apply_gradients(self, gradients: dict[str, Array]) -> None: ...


class TargetTrainer(Protocol):
    def compute_gradients(
        self,
        inputs: ModelInputs,
        observer: Observer,
        overrides: ModelOverrides,
        get_loss_terms: Callable[[], LossTerms],
    ) -> BackwardResult:
        """Run forward and backward in training mode, with dropout off."""

    def find_random_sites(self, inputs: ModelInputs) -> list[RandomSite]: ...

    def has_inline_randomness(self, inputs: ModelInputs) -> bool:
        """Whether the model's code draws random numbers in training outside its random sites."""

    def build_loss(self) -> tuple[Any, Call]: ...

    def compute_loss(
        self, loss: Any, root: Call, outputs: list[Array], labels: list[Array]
    ) -> tuple[Array, dict[int, Array]]:
        """The loss of `outputs`, nested as `root` nests its own, and its gradient for each."""

    def build_optimizer(self, factory: Any = None) -> TargetOptimizer:
        """From `factory`, or else from the user's."""

    def find_equivalent_optimizer(self, type_name: str, settings: dict[str, Any]) -> tuple[str, Any] | None:
        """The optimizer that has PyTorch's arithmetic, as code and as a factory."""

    def get_optimizer_source(self) -> SourceLocation | None: ...


class CheckpointStore(Protocol):
    def get_checkpoint_key(self, weight_name: str) -> str: ...

    def read_checkpoint(self, path: Path) -> dict[str, Array]: ...

    def write_checkpoint(self, path: Path) -> None: ...

    def load_checkpoint(self, path: Path) -> None:
        """Load it into the model, as the user would."""

    def is_model_checkpoint(self, path: Path) -> bool:
        """Whether the target's framework wrote the file, with exactly this model's names and shapes."""


@dataclass(frozen=True)
class TargetBackend:
    model: TargetModel
    tensors: TensorOperations
    runner: TargetRunner
    layer_factory: LayerFactory
    trainer: TargetTrainer
    checkpoints: CheckpointStore
