import sys
from pathlib import Path

import pytest

from tierkit import mindspore_setup

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(autouse=True)
def _on_cpu():
    mindspore_setup.start_mindspore("cpu")


class _Results:
    def __init__(self):
        self.reports = []

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self.reports.append(report)


@pytest.fixture
def run_suite(tmp_path):
    """Run the shipped tests that match a -k expression, in this process so that patches reach them."""

    def run(expression, *options):
        results = _Results()
        arguments = ["--pyargs", "st_fit", "--tier=cpu", "--no-results", "-k", expression, *options]
        quiet = ["--import-mode=importlib", "--tb=no", "-qq", "-p", "no:cacheprovider"]
        pytest.main([*arguments, *quiet, f"--basetemp={tmp_path / 'suite'}"], plugins=[results])
        assert results.reports, f"no shipped test matches {expression}"
        return results.reports

    return run
