"""Progress reports, at a limited rate."""

import time
from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]
"""Gets the stage's name, the count of completed steps, and their total or 0."""
_REPORT_INTERVAL_SECONDS = 0.2


class Progress:
    def __init__(self, callback: ProgressCallback):
        self._callback = callback
        self._stage, self._step_count, self._total, self._last_report_time = "", 0, 0, 0.0

    def start_stage(self, stage: str, total: int = 0) -> None:
        self._stage, self._step_count, self._total, self._last_report_time = stage, -1, total, 0.0
        self.count_step()

    def count_step(self) -> None:
        self._step_count += 1
        if time.monotonic() - self._last_report_time > _REPORT_INTERVAL_SECONDS:
            self._last_report_time = time.monotonic()
            self._callback(self._stage, self._step_count, self._total)
