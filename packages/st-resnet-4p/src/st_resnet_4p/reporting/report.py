"""What a run leaves in its directory, and the report that Python callers get."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.events import Progress
from st_resnet_4p.reporting.verdict import Results, Verdict
from tierkit.errors import InputError
from tierkit.gates import GateResult, Metric, write_metrics
from tierkit.reporting.charts import write_line_chart
from tierkit.system.files import read_json, write_json, write_text

REPORT_SCHEMA = 1
CURVES = {"loss": "Training loss", "accuracy": "Held-out accuracy", "step_time": "Step time (ms)"}
Curve = tuple[list[int], list[float]]


@dataclass
class Report:
    folder: Path
    jobs: dict[str, Verdict] = field(default_factory=dict)
    """The jobs that ran to their end."""
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    """By job, then by the names in CURVES: steps, and means over the ranks."""
    error: str | None = None
    """Why the run was cut short, if it was."""

    @property
    def gates(self) -> list[GateResult]:
        return [gate for verdict in self.jobs.values() for gate in verdict.gates]

    @property
    def metrics(self) -> list[Metric]:
        return [metric for verdict in self.jobs.values() for metric in verdict.metrics.values()]

    @property
    def passed(self) -> bool:
        return not self.error and bool(self.gates) and all(gate.passed for gate in self.gates)

    def as_json(self) -> dict[str, Any]:
        verdict = "not checked" if self.error else "passed" if self.passed else "failed"
        return {"schema": REPORT_SCHEMA, "verdict": verdict, **asdict(self)}

    def write(self) -> None:
        write_json(self.folder / "report.json", self.as_json())
        write_metrics(self.folder / "metrics.json", self.metrics)
        panels = {
            title: lines
            for name, title in CURVES.items()
            if (lines := {job: curves[name] for job, curves in self.curves.items() if curves[name][0]})
        }
        if panels:
            write_line_chart(self.folder / "curves.png", panels)


def average_curves(ranks: Sequence[Progress]) -> dict[str, Curve]:
    curves = {}
    for name in CURVES:
        by_rank = [progress.get_curve(name) for progress in ranks]
        steps = [step for step in by_rank[0] if all(step in curve for curve in by_rank)]
        curves[name] = steps, [statistics.fmean(curve[step] for curve in by_rank) for step in steps]
    return curves


def read_results(plan: Plan, ranks: Sequence[int]) -> Results:
    results: dict[int, Mapping[str, Any]] = {rank: {} for rank in ranks}
    for rank in ranks:
        with contextlib.suppress(InputError):
            results[rank] = read_json(plan.get_rank_path(rank, ".json"))
    return results


def write_upstream_files(plan: Plan, results: Results) -> None:
    """The files that MindSpore's own `test_resnet_imagenet_and_thor_4p` reads."""
    name, figure, tag = ("thor", "loss", "loss") if plan.job == "thor" else ("resnet", "accuracy", "acc")
    first_card = plan.profile.run.ranks if plan.job == "thor" else 0
    for rank, result in results.items():
        if result:
            directory = plan.directory.parent / f"train_parallel{first_card + rank}"
            directory.mkdir()
            value, cost = ("nan" if result.get(key) is None else result[key] for key in (figure, "step_time"))
            write_text(
                directory / f"{name}_{rank}.txt", f"#-#{name}_{tag}: {value}\n#-#{name}_time_cost: {cost}\n"
            )
