"""A failure stays in the report until it is resolved, and what did not run is never a pass."""

import json
from pathlib import Path

import pytest

from tierkit.command import main


@pytest.mark.parametrize(
    ("rerun", "version", "exit_code"),
    [
        ({"t.py::b": "passed"}, "2.10.0", 1),
        ({"t.py::a": "skipped", "t.py::b": "passed"}, "2.10.0", 1),
        ({"t.py::a": "passed"}, "2.9.0", 1),
        ({"t.py::a": "passed"}, "2.10.0", 0),
    ],
)
def test_a_failure_stays_until_it_passes_on_the_same_build(store_run, rerun, version, exit_code):
    directories = store_run("first", {"t.py::a": "failed"}), store_run("second", rerun, version=version)
    assert main(["report", *directories]) == exit_code


def test_a_collection_error_is_resolved_by_a_test_of_that_file(store_run):
    assert main(["report", store_run("a", {"t.py": "failed"}), store_run("b", {"t.py::a": "passed"})]) == 0


def test_a_crash_of_pytest_is_resolved_only_by_a_run_that_gets_further(store_run):
    crashed = store_run("a", {"t.py::a": "passed"}, error="pytest ended early")
    assert main(["report", crashed, store_run("b", {"t.py::a": "passed"})]) == 1
    assert main(["report", crashed, store_run("c", {"t.py::a": "passed", "t.py::b": "passed"})]) == 0


def test_each_build_has_a_row_that_names_it(store_run, capsys):
    directories = [store_run(version, {"a": "passed"}, version=version) for version in ("2.8.0", "2.10.0")]
    assert main(["report", *directories]) == 0
    outputs = [
        capsys.readouterr().out,
        *(Path(directories[0], name).read_text() for name in ("summary.md", "report.html")),
    ]
    assert all("mindspore 2.8.0" in text and "mindspore 2.10.0" in text for text in outputs)


def test_a_package_with_only_skips_is_not_checked(store_run):
    passed = store_run("a", {"a": "passed"})
    assert main(["report", passed, store_run("b", {"b": "skipped"}, package="skipped")]) == 3
    assert main(["report", passed, store_run("c", {}, package="empty")]) == 0


@pytest.mark.parametrize("flags", [[], ["--isolate"], ["-n", "1"]])
def test_an_xfail_that_never_runs_is_not_checked(pytester, run_pytest, flags):
    pytester.makepyfile(
        "import pytest\n@pytest.mark.cpu_linux\n@pytest.mark.level0\n"
        "@pytest.mark.xfail(run=False, reason='crashes')\ndef test_a(): pass"
    )
    assert run_pytest("--tier", "cpu", *flags).ret == pytest.ExitCode.NO_TESTS_COLLECTED
    assert main(["report"]) == 3


def test_accept_keeps_handwritten_keys_and_refuses_a_failed_run(store_run, tmp_path):
    baseline, records = tmp_path / "baseline.json", [{"kind": "metric", "name": "speed", "value": 2}]
    handwritten = {
        "schema": 1,
        "owner": "CI",
        "metrics": [{"name": "speed", "Value": 1, "better": "higher", "why": "x"}],
    }
    baseline.write_text(json.dumps(handwritten))
    assert (
        main(["accept", store_run("a", {"a": "failed"}, records=records), "--baseline", str(baseline)]) == 2
    )
    assert json.loads(baseline.read_text()) == handwritten
    assert (
        main(["accept", store_run("b", {"a": "passed"}, records=records), "--baseline", str(baseline)]) == 0
    )
    handwritten["metrics"][0] |= {"Value": 2, "unit": "", "samples": [], "test": "a"}
    assert json.loads(baseline.read_text()) == handwritten


def test_unrelated_files_are_not_replaced(store_run, pytester, run_pytest):
    directory = store_run("a", {"a": "passed"})
    for name in ("summary.md", "metrics.json"):
        Path(name).write_text("unrelated")
    assert main(["report", directory, "-o", "."]) == 2
    assert run_pytest("--results", ".").ret == pytest.ExitCode.USAGE_ERROR
    assert Path("summary.md").read_text() == Path("metrics.json").read_text() == "unrelated"
