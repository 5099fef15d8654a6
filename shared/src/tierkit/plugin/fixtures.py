"""The fixtures: `tier`, `ms_mode` and `record`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from tierkit import mindspore_setup
from tierkit.gates import GateResult, Metric, against_baseline, assert_passed, read_metrics, serialize_metric
from tierkit.hardware.devices import Tier
from tierkit.plugin.options import get_run_tier
from tierkit.system.files import StrPath, to_json

RECORD_PROPERTY = "tierkit"


class Recorder:
    """Stores what a test measured with its result, for the summary, the metrics file and the report."""

    def __init__(self, item: pytest.Item, baseline: Path | None):
        self._item = item
        self.baseline = baseline
        """The file given with --baseline, if any."""

    def metric(self, metric: Metric, *others: Metric) -> None:
        """Store the metrics. Under --baseline they are also gated against the stored ones."""
        __tracebackhide__ = True
        for item in (metric, *others):
            self._store_record("metric", serialize_metric(item))
        if self.baseline:
            stored = read_metrics(self.baseline)
            self.gates(*(against_baseline(item, stored) for item in (metric, *others)))

    def gates(self, *results: GateResult) -> None:
        """Store the gates, then fail the test unless all passed."""
        __tracebackhide__ = True
        for result in results:
            self._store_record("gate", asdict(result))
        assert_passed(results)

    def curve(
        self, chart: str, label: str, x: Sequence[float], y: Sequence[float], x_name: str = "step"
    ) -> None:
        """Store a line; lines with the same `chart` are drawn together."""
        self._store_record(
            "curve", {"chart": chart, "label": label, "x": list(x), "y": list(y), "x_name": x_name}
        )

    def link(self, title: str, path: StrPath) -> None:
        """Keep a copy of a self-contained file with the results, and link to it from the report."""
        self._store_record("link", {"title": title, "path": Path(path).absolute()})

    def note(self, text: str) -> None:
        """Say in the summary what a passing test did not check."""
        self._store_record("note", {"text": text})

    def _store_record(self, kind: str, fields: dict[str, Any]) -> None:
        # User properties travel with the test's report, out of xdist workers and isolated processes too.
        self._item.user_properties.append((RECORD_PROPERTY, to_json({"kind": kind, **fields})))


@pytest.fixture(scope="session")
def tier(pytestconfig: pytest.Config) -> Tier:
    """The run's tier: its `name`, `cards`, and this worker's `device_id`."""
    return get_run_tier(pytestconfig)


@pytest.fixture(params=mindspore_setup.MODES)
def ms_mode(request: pytest.FixtureRequest) -> Iterator[str]:
    """Run the test in "graph" and in "pynative" mode, and restore the context afterwards."""
    with mindspore_setup.use_execution_mode(request.param):
        yield request.param


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Recorder:
    """Store metrics, gates, curves, links and notes with the test's result."""
    return Recorder(request.node, request.config.getoption("tierkit_baseline"))
