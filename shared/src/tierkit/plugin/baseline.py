"""--baseline: a test fails if it does not measure what it measured for the baseline."""

import json
from collections.abc import Generator
from pathlib import Path

import pytest

from tierkit.gates import read_metrics
from tierkit.plugin.fixtures import RECORD_PROPERTY
from tierkit.reporting.runs import normalize_test_id


class BaselinePlugin:
    def __init__(self, path: Path):
        self._metrics = read_metrics(path).values()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        has_ended = report.when == "call" or (report.when == "setup" and report.skipped)
        if report.failed or not has_ended:
            return report
        records = [json.loads(str(value)) for name, value in item.user_properties if name == RECORD_PROPERTY]
        measured_names = {record["name"] for record in records if record["kind"] == "metric"}
        test = normalize_test_id(item.nodeid)
        missing = [
            metric.name
            for metric in self._metrics
            if metric.test == test and metric.name not in measured_names
        ]
        if missing:
            outcome = "was skipped" if report.skipped else "did not measure it"
            report.longrepr = f"The baseline has {', '.join(missing)} from this test, which {outcome}."
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        return report
