import json
import shutil
from pathlib import Path

import pytest

from tierkit.command import main
from tierkit.reporting.runs import RunHeader, find_runs

MARKUP = "<b>$x_$ | [red]</b>"
SUITE = f"""
    import os, pytest
    from tierkit.gates import Metric, against_limit
    pytestmark = [pytest.mark.cpu_linux, pytest.mark.level0]

    def test_speed(record, tmp_path):
        speed = Metric("speed", float(os.environ.get("SPEED", 100)), "images/s", "higher")
        record.curve("loss", "{MARKUP}", [1, 2, 3], [2.0, float("nan"), 0.5])
        (tmp_path / "a #1.html").write_text("<title>the comparison</title>")
        record.link("comparison", tmp_path / "a #1.html")
        record.metric(speed)
        record.gates(against_limit(speed, ">", 10))

    def test_skipped():
        pytest.skip("no data {MARKUP}")

    def test_broken():
        print("what it printed {MARKUP}")
        assert not os.environ.get("BREAK")

    def test_fatal():
        if os.environ.get("DIE"):
            os._exit(1)
"""


@pytest.fixture
def store(pytester, run_pytest, monkeypatch):
    pytester.makepyfile(test_demo=SUITE)

    def run(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return run_pytest("--tier", "cpu", "--level", "0", *arguments)

    return run


def move_to_host(directory, host):
    for name in ("run.json", "machine.json"):
        (directory / name).write_text(
            json.dumps({**json.loads((directory / name).read_text()), "host": host})
        )


def test_a_run_stores_its_machine_junit_file_and_metrics(store):
    store()
    (run,) = find_runs(["results"])
    assert {"junit.xml", "machine.json", "metrics.json"} <= {path.name for path in run.directory.iterdir()}
    assert (run.status, run.counts) == ("passed", {"passed": 3, "skipped": 1})
    assert [(metric.name, metric.value) for metric in run.metrics] == [("speed", 100)]
    store("--results", run.directory).stderr.fnmatch_lines(["*already holds a run*"])


def test_the_page_merges_machines_and_survives_a_run_that_was_cut_short(store, open_page, capsys):
    store("--results", "here/1")
    store("--results", "here/2", SPEED="5", BREAK="1")
    store("--results", "there/1", DIE="1")
    move_to_host(Path("there/1"), "far")
    with Path("there/1/tests.jsonl").open("a") as file:
        file.write('{"schema": 1, "te')
    RunHeader("never reached", "cpu", [0], "far").write(Path("there/2"))
    capsys.readouterr()

    assert main(["report", "here", "there", "-o", "out"]) == 1
    assert f"1 skipped: no data {MARKUP}" in capsys.readouterr().out
    page = open_page(Path("out/report.html").absolute())
    assert page.locator("#packages .tag").all_inner_texts() == ["failed", "cut short", "did not run"]
    assert f"what it printed {MARKUP}" in page.text_content("#failures")
    assert f"no data {MARKUP}" in page.inner_text("#unchecked")
    assert page.locator("b").count() == 0
    assert "5 images/s\t> 10 images/s\tfailed" in page.inner_text("#gates")
    assert page.locator("#machines details").count() == 2
    assert page.locator("#trends img").count() == 1
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    page.click("#links a >> nth=0")
    assert page.title() == "the comparison"
    assert r"no data \<b\>\$x\_\$ \| \[red\]\</b\>" in Path("out/summary.md").read_text()
    assert main(["report", "there"]) == 3
    assert main(["accept", "there"]) == 2


def test_an_accepted_run_gates_later_ones(store):
    store("--results", "first")
    Path("baseline.json").write_text('{"schema": 1, "metrics": [{"name": "other", "value": 1}]}')
    assert main(["accept", "first"]) == 0
    assert '"other"' in Path("baseline.json").read_text()
    store("--baseline", "baseline.json", SPEED="95").assert_outcomes(passed=3, skipped=1)
    slow = store("--baseline", "baseline.json", SPEED="80")
    slow.assert_outcomes(passed=2, failed=1, skipped=1)
    slow.stdout.fnmatch_lines(["speed: 80 images/s, needs >= 90 images/s (baseline 100): FAILED"])


@pytest.mark.parametrize("damage", ["run.json", "machine.json", "tests.jsonl"])
def test_a_damaged_run_is_not_a_pass(tmp_path, damage):
    directory = shutil.copytree(Path(__file__).parent / "stored" / "schema1", tmp_path / "run")
    (directory / damage).write_text("{")
    assert main(["report", str(directory)]) == 1


def test_a_run_stored_with_schema_1_opens_whole(tmp_path):
    directory = Path(__file__).parent / "stored" / "schema1"
    assert main(["report", str(directory), "-o", str(tmp_path)]) == 0
    (run,) = find_runs([directory])
    assert run.counts == {"passed": 1, "skipped": 1}
    assert [str(gate) for gate in run.gates] == ["speed: 100 images/s, needs > 10 images/s: passed"]


def test_runs_in_which_nothing_ran_are_not_a_pass(tmp_path):
    assert main(["report", str(tmp_path)]) == 2
    RunHeader("empty", "cpu", state="finished", exit_code=5).write(tmp_path / "empty")
    assert [run.status for run in find_runs([tmp_path])] == ["not applicable"]
    assert main(["report", str(tmp_path)]) == 3
