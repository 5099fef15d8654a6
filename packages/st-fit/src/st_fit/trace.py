"""What a fit was asked to do, what its callbacks saw, and what they should have seen. Plain data only."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Batch = tuple[Array, ...]
State = dict[str, Array]
"""Every parameter of a training network, by name: weights, running statistics and the optimizer's own."""


@dataclass(frozen=True)
class Plan:
    """The arguments of one `Model.fit`, and the epoch at whose end a callback asks it to stop."""

    epochs: int
    valid_frequency: int | list[int] = 1
    dataset_sink_mode: bool = False
    valid_dataset_sink_mode: bool = False
    sink_size: int = -1
    initial_epoch: int = 0
    stop_after: int | None = None

    @property
    def fit_options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("epochs", "stop_after")}

    @property
    def epoch_numbers(self) -> range:
        return range(self.initial_epoch + 1, min(self.epochs, self.stop_after or self.epochs) + 1)

    def should_validate_after(self, epoch: int) -> bool:
        frequency = self.valid_frequency
        return epoch in frequency if isinstance(frequency, list) else epoch % frequency == 0


class Event(NamedTuple):
    """One call of a callback. Only a step's hooks have a step number."""

    hook: str
    epoch: int | None = None
    step: int | None = None

    def __str__(self) -> str:
        batch_index = ", ".join(
            f"{name} {n}" for name, n in (("epoch", self.epoch), ("step", self.step)) if n is not None
        )
        return f"{self.hook} ({batch_index})" if batch_index else self.hook


@dataclass(frozen=True)
class Step:
    batch: int | None
    """The fingerprint of the batch. Under data sinking, a batch never passes through Python, and has none."""
    training: bool
    loss: float | None = None
    overflowed: bool = False


@dataclass
class Validation:
    epoch: int
    state: State
    """As the validation began."""
    uses_sinking: bool
    steps: list[Step] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    """The parameters that were different when it ended."""
    eval_loss: float | None = None
    has_initial_weights: bool = False
    """Whether the evaluation network has weights, and all were as they had been before training."""


@dataclass
class Trace:
    """One fit: what it was given, then what it did."""

    plan: Plan
    train: Sequence[Batch]
    valid: Sequence[Batch]
    device: str
    graph_mode: bool
    weight_names: list[str]
    start: State
    end: State = field(default_factory=dict)
    uses_sinking: bool = False
    events: list[Event] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    epoch_metrics: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The metrics that `on_train_epoch_end` could read, by epoch. EarlyStopping acts on these."""

    @property
    def losses(self) -> Array:
        return np.array([step.loss for step in self.steps], dtype=np.float64)

    @property
    def steps_per_epoch(self) -> int:
        return self.plan.sink_size if self.uses_sinking and self.plan.sink_size > 0 else len(self.train)

    @property
    def steps_per_callback(self) -> int:
        """Under data sinking, a graph runs its whole epoch on the device and reports the last loss alone."""
        return self.steps_per_epoch if self.uses_sinking and self.graph_mode else 1

    def list_expected_batches(self) -> list[Batch]:
        """The batch of each step. Under data sinking, a epoch takes up the data where the one before
        left off."""
        count = self.steps_per_epoch * len(self.plan.epoch_numbers)
        return [self.train[step % len(self.train)] for step in range(count)]

    def select_reported_losses(self, losses: Sequence[float]) -> Array:
        """Those of every step's `losses` that a callback gets to see."""
        return np.array(losses[self.steps_per_callback - 1 :: self.steps_per_callback])

    def list_expected_validations(self) -> list[int]:
        return [
            epoch
            for epoch in self.plan.epoch_numbers
            if self.valid and self.plan.should_validate_after(epoch)
        ]

    def generate_expected_events(self) -> Iterator[Event]:
        validated, step = self.list_expected_validations(), 0
        yield Event("on_train_begin")
        for epoch in self.plan.epoch_numbers:
            yield Event("on_train_epoch_begin", epoch)
            for _ in range(self.steps_per_epoch // self.steps_per_callback):
                step += self.steps_per_callback
                yield Event("on_train_step_begin", epoch, step)
                yield Event("on_train_step_end", epoch, step)
            if epoch in validated:
                yield from _generate_validation_events(epoch, len(self.valid))
            yield Event("on_train_epoch_end", epoch)
        yield Event("on_train_end")


def _generate_validation_events(epoch: int, batches: int) -> Iterator[Event]:
    yield Event("on_eval_begin", epoch)
    yield Event("on_eval_epoch_begin", epoch)
    for step in range(1, batches + 1):
        yield Event("on_eval_step_begin", epoch, step)
        yield Event("on_eval_step_end", epoch, step)
    yield Event("on_eval_epoch_end", epoch)
    yield Event("on_eval_end", epoch)


def hash_batch(batch: Batch) -> int:
    checksum = 0
    for column in batch:
        checksum = zlib.crc32(np.ascontiguousarray(column).data, checksum)
    return checksum


def list_changed_names(before: State, after: State) -> list[str]:
    """The names whose values differ in any bit."""
    return [name for name, value in before.items() if value.tobytes() != after[name].tobytes()]
