"""Stand-ins for tests of code that logs metrics or reads the time."""

from typing import Any

from tierkit.throughput import ManualClock

__all__ = ["ManualClock", "MockBenchmarkLogger"]


class MockBenchmarkLogger:
    """Keeps each metric as a dict in the list `logged_metric`."""

    def __init__(self) -> None:
        self.logged_metric: list[dict[str, Any]] = []

    def log_metric(
        self, name: str, value: Any, unit: str | None = None, global_step: Any = None, extras: Any = None
    ) -> None:
        self.logged_metric.append(
            {"name": name, "value": float(value), "unit": unit, "global_step": global_step, "extras": extras}
        )

    def series(self, name: str) -> dict[int, float]:
        """The values logged under `name`, by global step."""
        return {entry["global_step"]: entry["value"] for entry in self.logged_metric if entry["name"] == name}
