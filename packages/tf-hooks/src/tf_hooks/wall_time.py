"""The division of a fit's wall time into steps, gaps and validation."""

from dataclasses import dataclass, field

from tierkit.gates import Metric, format_value
from tierkit.throughput import Summary

ACTIVITIES = ("in_steps", "between_steps", "between_epochs", "in_validation")
_SHARE_TOLERANCE = 5  # percentage points; a relative one would fail a share that goes from 0.1% to 0.2%


class WallTime:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.activity: str | None = None
        """None while no time is counted."""
        self._start_time = 0.0

    def switch_activity(self, activity: str | None, now: float) -> None:
        if self.activity:
            self.seconds[self.activity] += now - self._start_time
        self.activity, self._start_time = activity, now


@dataclass(frozen=True)
class FitSummary(Summary):
    wall_seconds: dict[str, float] = field(default_factory=dict)
    """All time after warm-up, by activity."""

    @property
    def end_to_end_examples_per_sec(self) -> float | None:
        total = sum(self.wall_seconds.values())
        return self.examples / total if total and self.steps else None

    @property
    def time_shares(self) -> dict[str, float]:
        """Fractions of the wall time, which add up to 1. Empty if nothing was timed."""
        total = sum(self.wall_seconds.values())
        return {name: seconds / total for name, seconds in self.wall_seconds.items()} if total else {}

    def metrics(self, prefix: str = "") -> list[Metric]:
        rate = Metric(
            f"{prefix}end_to_end_examples_per_sec", self.end_to_end_examples_per_sec, "examples/s", "higher"
        )
        shares = [
            Metric(
                f"{prefix}time_{name}",
                100 * share,
                "%",
                "higher" if name == "in_steps" else "lower",
                absolute_tolerance=_SHARE_TOLERANCE,
            )
            for name, share in self.time_shares.items()
        ]
        return [*super().metrics(prefix), rate, *shares]

    def __str__(self) -> str:
        if self.end_to_end_examples_per_sec is None:
            return super().__str__()
        shares = ", ".join(
            f"{share:.0%} {name.replace('_', ' ')}" for name, share in self.time_shares.items()
        )
        rate = format_value(self.end_to_end_examples_per_sec, "examples/s")
        return f"{super().__str__()}; end to end {rate} (wall time: {shares})"
