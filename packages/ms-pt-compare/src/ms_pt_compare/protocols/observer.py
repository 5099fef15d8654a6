"""The interface between a traced run of the target and the code that observes its calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ms_pt_compare.schema.trace import Call, TensorLocation, TensorSpec
from tierkit.models.source_locations import SourceLocation

Tensor = Any
"""A tensor of the target's framework. The core only passes it to the backend."""
Cell = Any


@dataclass(eq=False)
class TargetError(Exception):
    """The target raised in the code of `call`."""

    message: str
    call: Call | None
    source: SourceLocation | None
    missing_kernel: str | None = None
    is_in_gradient_kernel: bool = False

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class CallOutputs:
    tensors: list[Tensor]
    specs: list[TensorSpec]
    value: Any
    """The nested result. For a stub it holds indices into `tensors`, and `specs` is empty."""
    is_stub: bool = False


ExecuteCall = Callable[[list[Tensor]], CallOutputs]


class Observer(Protocol):
    def observe_call(self, call: Call, inputs: list[Tensor], execute: ExecuteCall) -> CallOutputs:
        """Call `execute` on `inputs` or on other tensors, and return what the caller is to receive."""


@dataclass(frozen=True)
class ModelOverrides:
    """Fixes that apply to one run. The model itself is not changed."""

    replaced_cells: dict[str, Cell] = field(default_factory=dict)
    inserted_cells: dict[TensorLocation, Cell] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    requires_grad: dict[str, bool] = field(default_factory=dict)
    ignored_stop_gradients: frozenset[SourceLocation | None] = frozenset()

    @property
    def cells(self) -> list[Cell]:
        return [*self.replaced_cells.values(), *self.inserted_cells.values()]

    def __bool__(self) -> bool:
        return bool(self.replaced_cells or self.inserted_cells or self.attributes)


NO_OVERRIDES = ModelOverrides()


class StatementListener(Protocol):
    """Statements nest where one calls a function of the user's."""

    def start_statement(self, source: SourceLocation, operands: list[Tensor]) -> None: ...

    def finish_statement(self, results: list[Tensor], *, is_returned: bool) -> None:
        """`results` are the tensors that it has assigned or returned."""
