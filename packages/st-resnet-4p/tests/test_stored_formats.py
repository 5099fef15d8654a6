"""Files written by release 0.1.0 open whole."""

import json
import shutil
from pathlib import Path

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.reporting.report import Report
from st_resnet_4p.reporting.verdict import Verdict
from tierkit.gates import GateResult, Metric, read_metrics
from tierkit.system.files import read_json, to_json

STORED = Path(__file__).parent / "stored" / "schema1"


def test_every_stored_key_of_a_report_is_still_written():
    stored = read_json(STORED / "report.json")
    job = stored["jobs"]["momentum"]
    metrics = {name: Metric(**metric) for name, metric in job["metrics"].items()}
    verdict = Verdict(metrics, [GateResult(**gate) for gate in job["gates"]], job["slowest"], job["notes"])
    report = Report(Path(stored["folder"]), {"momentum": verdict}, stored["curves"], stored["error"])
    written = json.loads(to_json(report.as_json()))
    for metric in written["jobs"]["momentum"]["metrics"].values():
        assert [metric.pop(key) for key in ("tolerance", "absolute_tolerance", "test")] == [None] * 3
    assert written == stored
    assert list(read_metrics(STORED / "metrics.json")) == [metric.name for metric in report.metrics]


def test_a_plan_is_read_and_written_unchanged(tmp_path):
    rewritten = read_json(Plan.read(Path(shutil.copy(STORED / "plan.json", tmp_path))).write())
    assert rewritten == {**read_json(STORED / "plan.json"), "folder": str(tmp_path)}
