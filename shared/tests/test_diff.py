"""`tierkit diff`, and the baselines that gate quality."""

import json
from pathlib import Path

import pytest

from tierkit.command import main
from tierkit.gates import Metric, against_baseline
from tierkit.measurements import create_time_metric

STORED_RUN = Path(__file__).parent / "stored" / "schema1_complete"


def create_record(name, value, unit="ms", better="lower"):
    return {"kind": "metric", "name": name, "value": value, "unit": unit, "better": better}


@pytest.mark.parametrize(
    ("base", "candidate", "change", "exit_code"),
    [
        ("passed", "failed", "newly failing", 1),
        ("failed", "passed", "fixed", 0),
        ("failed", "failed", "still failing", 0),
        ("passed", "skipped", "newly skipped", 3),
        ("passed", None, "vanished", 3),
        (None, "passed", "new", 0),
        (None, "failed", "newly failing", 1),
    ],
)
def test_each_change_of_a_test(store_run, base, candidate, change, exit_code):
    directories = [
        store_run(name, {"t.py::a": "passed", **({"t.py::b": outcome} if outcome else {})})
        for name, outcome in (("base", base), ("candidate", candidate))
    ]
    assert main(["diff", *directories]) == exit_code
    (difference,) = json.loads(Path(directories[1], "diff.json").read_text())["tests"]
    assert (difference["test"], difference["change"]) == ("t.py::b", change)


def test_the_page_shows_metrics_and_builds_and_keeps_text_as_text(store_run, open_page):
    name = "t.py::a[<script>alert(1)</script>|]"
    base = store_run("base", {name: "passed"}, version="2.8.0", records=[create_record("step", 10)])
    candidate = store_run("candidate", {name: "failed"}, records=[create_record("step", 15)])
    assert main(["diff", base, candidate]) == 1
    text = open_page(Path(candidate, "diff.html")).inner_text("body")
    assert all(part in text for part in (name, "worse", "1.50", "2.8.0", "2.10.0"))
    assert "<script>" not in Path(candidate, "diff.md").read_text()


def test_a_vanished_metric_is_less_checked(store_run):
    base = store_run("base", {"a": "passed"}, records=[create_record("step", 10)])
    assert main(["diff", base, store_run("candidate", {"a": "passed"})]) == 3


def test_a_run_of_the_first_release_is_either_side(store_run, tmp_path):
    other, options = store_run("new", {"test_demo.py::test_passed": "passed"}), ["-o", str(tmp_path / "out")]
    assert main(["diff", str(STORED_RUN), str(STORED_RUN), *options]) == 0
    assert main(["diff", str(STORED_RUN), other, *options]) == 3
    assert main(["diff", other, str(STORED_RUN), *options]) == 1


@pytest.mark.parametrize(
    ("base", "candidate", "passes"),
    [
        (Metric("accuracy", 0.76, "", "higher"), 0.69, False),
        (Metric("accuracy", 0.76, "", "higher"), 0.75, True),
        (Metric("loss", 0.19, "", "lower"), 1.08, False),
        (create_time_metric("step", [0.010]), 15, False),
        (create_time_metric("step", [0.010]), 12, True),
    ],
)
def test_each_metric_has_a_tolerance_that_suits_it(base, candidate, passes):
    metric = Metric(base.name, candidate, base.unit, base.better)
    assert against_baseline(metric, {base.name: base}).passed == passes


def test_a_baseline_metric_that_its_test_no_longer_measures_fails(pytester, run_pytest):
    source = """
        import os, pytest
        from tierkit.gates import Metric
        pytestmark = [pytest.mark.cpu_linux, pytest.mark.level0]
        def test_speed(record):
            if not os.path.exists("baseline.json"):
                record.metric(Metric("speed", 1, "", "higher"))
        def test_other(): ...
    """
    pytester.makepyfile(test_it=source)
    run_pytest("--tier=cpu", "--results=run").assert_outcomes(passed=2)
    assert main(["accept", "run"]) == 0
    run_pytest("--tier=cpu", "--baseline=baseline.json").assert_outcomes(passed=1, failed=1)
    assert run_pytest("--tier=cpu", "--baseline=baseline.json", "-k", "other").ret == 0
