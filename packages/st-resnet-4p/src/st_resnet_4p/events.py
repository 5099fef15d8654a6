"""Messages from a rank to the coordinator: a line of JSON for each event, and a final result."""

import json
import math
import os
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from st_resnet_4p.config.plan import Plan
from tierkit.system.files import to_json, write_json
from tierkit.throughput import Throughput

LOSS_STEP_COUNT = 5


class Reporter:
    """A rank's side. Its result is the mean loss of the last steps, and the last evaluation."""

    def __init__(self, plan: Plan, rank: int):
        self.rank, self._plan = rank, plan
        self.throughput = Throughput(plan.global_batch, warm_steps=plan.warm_up_steps)
        self._step, self._timed_seconds = 0, 0.0
        self._compile_start_time = self._compile_seconds = 0.0
        self._losses: list[float] = []
        self._evaluation: dict[str, float] = {}
        self._send_event(pid=os.getpid(), stage="joining")

    def report_stage(self, name: str) -> None:
        if name == "compiling":
            self._compile_start_time = time.process_time()
        self._send_event(stage=name)

    def report_steps(self, step: int, loss: float) -> None:
        """The steps up to `step` have finished. With data sinking, that is many at a time."""
        if not self._step:  # CPU time, because the ranks share cores and wait for each other
            self._compile_seconds = time.process_time() - self._compile_start_time
        steps, self._step = step - self._step, step
        self.throughput.step(steps)
        before, self._timed_seconds = self._timed_seconds, self.throughput.summary().seconds
        self._losses = [*self._losses, *[loss] * min(steps, LOSS_STEP_COUNT)][-LOSS_STEP_COUNT:]
        step_time = 1000 * (self._timed_seconds - before) / steps or None
        self._send_event(stage="training", step=step, loss=loss, step_time=step_time)

    def report_evaluation(self, step: int, correct_count: int, total_count: int) -> None:
        self._evaluation = {"accuracy": correct_count / total_count, "held_out_images": total_count}
        self._send_event(step=step, accuracy=correct_count / total_count)

    def report_failure(self, error: str) -> None:
        self._send_event(stage="failed", error=error)

    def report_result(self, **metrics: Any) -> None:
        timed = self.throughput.summary()
        result = {
            "steps": self._step,
            "compile_time": 1000 * self._compile_seconds,
            "loss": statistics.fmean(self._losses),
            "step_time": 1000 * timed.seconds / timed.steps if timed.steps else None,
            "step_times": [1000 * seconds / steps for steps, _, seconds in timed.stretches],
        }
        write_json(self._plan.get_rank_path(self.rank, ".json"), {**result, **self._evaluation, **metrics})
        self._send_event(stage="done")

    def _send_event(self, **event: Any) -> None:
        with self._plan.get_rank_path(self.rank, ".events").open("a", encoding="utf-8") as stream:
            stream.write(to_json(event) + "\n")


@dataclass
class Progress:
    """The coordinator's side: all that one rank has reported."""

    path: Path
    events: list[dict[str, Any]] = field(default_factory=list)
    latest: dict[str, Any] = field(default_factory=lambda: {"stage": "starting"})
    _read_bytes: int = 0

    def read(self) -> bool:
        """Read the new events, and return whether there were any."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as stream:
            stream.seek(self._read_bytes)
            lines = [line for line in stream if line.endswith(b"\n")]
        for line in lines:
            self._read_bytes += len(line)
            self.events.append(json.loads(line))
            self.latest.update(self.events[-1])
        return bool(lines)

    def get_curve(self, name: str) -> dict[int, float]:
        """A metric by step. It is NaN where it was not finite, or not timed."""
        found = ((event["step"], event[name]) for event in self.events if name in event)
        return {step: math.nan if value is None else value for step, value in found}
