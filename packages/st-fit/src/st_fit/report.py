"""The verdict on each promise, and the report that holds them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["kept", "broken", "unchecked"]

PROMISES = {
    "data": "each epoch of a data set has as many batches as it announces",
    "runs": "fit ends without an error",
    "callbacks": "callbacks run in order, with the right epoch and step numbers",
    "batches": "every batch is used once an epoch, in order",
    "modes": "the network trains in training mode and is validated in evaluation mode",
    "finite": "losses, metrics and parameters stay finite",
    "learning": "training moves the weights by their gradients",
    "updates": "losses and final parameters equal those of a plain loop",
    "schedule": "validation runs after the epochs that valid_frequency names",
    "evaluation": "validation changes no weight or running statistic",
    "metrics": "metrics are those of the current weights on all the validation data",
    "resume": "a run resumed from a checkpoint equals an unbroken run",
    "stop": "no epoch begins after a callback asks to stop",
    "sinking": "data sinks to the device when asked to",
}
_LABELS: dict[Status, str] = {"kept": "kept", "broken": "BROKEN", "unchecked": "NOT CHECKED"}


@dataclass(frozen=True)
class Verdict:
    promise: str
    status: Status
    detail: str = ""
    is_random: bool = False
    """Whether it is unchecked because the model's runs vary."""

    def __str__(self) -> str:
        line = f"{_LABELS[self.status]:<11}  {self.promise}: {PROMISES[self.promise]}"
        return f"{line}\n{'':<13}  {self.detail}" if self.detail else line


class FitReport:
    """The verdicts of one check. Print it to read them. It is true only if every promise was kept."""

    def __init__(
        self,
        verdicts: Iterable[Verdict],
        losses: Iterable[float] = (),
        metrics: Mapping[int, dict[str, Any]] | None = None,
    ):
        self.losses = list(losses)
        """The loss of each training step that callbacks see."""
        self.metrics = dict(metrics or {})
        """Each validation's metrics, by epoch."""
        order = list(PROMISES)
        self.verdicts = tuple(sorted(verdicts, key=lambda verdict: order.index(verdict.promise)))

    @property
    def kept(self) -> dict[str, str]:
        """Each promise that was checked and kept, with any remark."""
        return self._get_details("kept")

    @property
    def broken(self) -> dict[str, str]:
        """Each broken promise, with what was seen."""
        return self._get_details("broken")

    @property
    def unchecked(self) -> dict[str, str]:
        """Each promise that could not be checked, with the reason."""
        return self._get_details("unchecked")

    def raise_if_broken(self) -> None:
        __tracebackhide__ = True
        if self.broken:
            raise BrokenPromiseError(self)

    def _get_details(self, status: Status) -> dict[str, str]:
        return {verdict.promise: verdict.detail for verdict in self.verdicts if verdict.status == status}

    def __bool__(self) -> bool:
        return not self.broken and not self.unchecked

    def __str__(self) -> str:
        counts = f"{len(self.kept)} kept, {len(self.broken)} broken, {len(self.unchecked)} not checked"
        return "\n".join([*map(str, self.verdicts), counts])

    __repr__ = __str__


class BrokenPromiseError(AssertionError):
    """`fit` broke at least one promise. `report` has every verdict."""

    def __init__(self, report: FitReport):
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"Model.fit broke: {', '.join(self.report.broken)}\n{self.report}"


class UncheckedWarning(UserWarning):
    """Some promise could not be checked, so it must not be taken as kept."""
