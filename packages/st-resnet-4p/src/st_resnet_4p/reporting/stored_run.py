"""A report as a stored run, which `tierkit report`, `diff` and `accept` read. Each job is one test."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from st_resnet_4p.reporting.report import CURVES, Report
from tierkit.gates import serialize_metric
from tierkit.reporting.runs import Outcome, RunHeader, append_outcome


def store_run(report: Report, header: RunHeader, jobs: Sequence[str], errors: Mapping[str, str]) -> None:
    """A job that has neither a verdict nor an error was interrupted."""
    for job in (job for job in jobs if job in report.jobs or job in errors):
        append_outcome(report.folder, _build_outcome(report, job, errors.get(job, "")))
    if all(job in report.jobs or job in errors for job in jobs):
        header.state, header.exit_code = "finished", int(not report.passed)
    header.write(report.folder)


def _build_outcome(report: Report, job: str, error: str) -> Outcome:
    records: list[dict[str, Any]] = [
        {"kind": "curve", "chart": CURVES[name], "label": job, "x": steps, "y": values, "x_name": "step"}
        for name, (steps, values) in report.curves.get(job, {}).items()
        if len(steps) > 1
    ]
    if verdict := report.jobs.get(job):
        records += [
            {"kind": "metric", **serialize_metric(item)}
            for item in verdict.metrics.values()
            if item.is_measured
        ]
        records += [{"kind": "gate", **asdict(gate)} for gate in verdict.gates]
        records += [{"kind": "note", "text": note} for note in verdict.notes]
        error = "\n".join(str(gate) for gate in verdict.gates if not gate.passed)
    return Outcome(job, "failed" if error else "passed", 0, error.partition("\n")[0], error, records)
