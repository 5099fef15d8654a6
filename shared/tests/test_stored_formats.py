"""Every key and value of the schema 1 files, written by the first release, is read."""

import json
from dataclasses import asdict
from pathlib import Path

from tierkit.command import main
from tierkit.gates import read_metrics
from tierkit.reporting.runs import find_runs
from tierkit.system.files import to_json_value

RUN_DIRECTORY = Path(__file__).parent / "stored" / "schema1_complete"
SCHEMA_1_METRIC_KEYS = ("name", "value", "unit", "better", "samples")


def load_fixture(name):
    return json.loads((RUN_DIRECTORY / name).read_text())


def list_stored_values(metrics):
    """Without the fields that schema 1 files lack, which are None."""
    rows = to_json_value(list(map(asdict, metrics)))
    return [
        {key: row[key] for key in row if key in SCHEMA_1_METRIC_KEYS or row[key] is not None} for row in rows
    ]


def test_every_value_of_a_schema_1_run_is_read(tmp_path):
    (run,) = find_runs([RUN_DIRECTORY])
    lines = (RUN_DIRECTORY / "tests.jsonl").read_text().splitlines()
    assert {"schema": 1, **asdict(run.header)} == {**load_fixture("run.json"), "dry_run": "", "settings": {}}
    assert [{"schema": 1, **asdict(outcome)} for outcome in run.outcomes] == [
        {**json.loads(line), "rerun_count": 0} for line in lines
    ]
    assert run.machine == load_fixture("machine.json")
    assert list_stored_values(run.metrics) == [
        {**metric, "test": "test_demo.py::test_passed"} for metric in load_fixture("metrics.json")["metrics"]
    ]
    assert main(["report", str(RUN_DIRECTORY), "-o", str(tmp_path)]) == 1
    page = (tmp_path / "report.html").read_text()
    for text in ("wrong value", "captured output", "no data", "known defect", "crashes", "images/s"):
        assert text in page


def test_every_value_of_a_schema_1_baseline_is_read():
    metrics = read_metrics(RUN_DIRECTORY / "baseline.json").values()
    assert list_stored_values(metrics) == load_fixture("baseline.json")["metrics"]
