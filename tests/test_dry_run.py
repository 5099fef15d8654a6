"""The dry run fails where Ascend would, and never counts as a pass."""

import subprocess

import pytest

from ci.ascend_stub import builder
from ci.bootstrap import ROOT
from ci.dry_run import check_stub_log, get_stub_environment
from tierkit.command import main
from tierkit.reporting.runs import DRY_RUN_REASON, find_runs


def test_what_ascend_rejects_fails_and_the_rest_is_no_pass(tmp_path):
    if reason := builder.find_missing_requirement():
        pytest.skip(reason)
    environment, log = get_stub_environment("mindspore-torch", builder.CHIPS[0]), tmp_path / "stub.log"
    command = [environment.python, "-m", "pytest", ROOT / "packages/ms-pt-compare/tests/on_stub.py"]
    variables = {**environment.variables, "ASCEND_STUB_LOG": str(log)}
    subprocess.run(
        [*command, "--tier=ascend", f"--results={tmp_path / 'run'}"], cwd=tmp_path, env=variables, timeout=600
    )
    (run,) = find_runs([tmp_path / "run"])
    outcomes = {item.test.rpartition("::")[2]: item for item in run.outcomes}
    assert {name for name, item in outcomes.items() if item.outcome == "failed"} == {
        "test_illegal_gru",
        "test_nn_thor",
    }
    assert {item.reason for item in run.outcomes if item.outcome != "failed"} == {DRY_RUN_REASON}
    assert main(["accept", str(tmp_path / "run"), "--baseline", str(tmp_path / "baseline.json")]) == 2
    assert not check_stub_log(log, builder.CHIPS[0], is_distributed=False)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("device 3", "device 0", "device ['0'], expected ['3']"),
        ("allow_hf32 00", "allow_hf32 default", "allow_hf32 ['default'], expected ['00']"),
        ("allow_hf32 00\n", "", "allow_hf32 [], expected ['00']"),
        ("type 0", "type 0\nmatmul_math_type 3", "matmul_math_type ['0', '3'], expected ['0']"),
    ],
)
def test_a_wrong_or_missing_call_is_a_problem(tmp_path, old, new, problem):
    log = tmp_path / "stub.log"
    log.write_text("device 3\nallow_hf32 00\nmatmul_math_type 0\n".replace(old, new))
    assert check_stub_log(log, "Ascend910B3", is_distributed=False) == [f"CANN got {problem}"]


@pytest.mark.parametrize(("is_distributed", "count"), [(False, 3), (True, 4)])
def test_a_missing_log_passes_no_check(tmp_path, is_distributed, count):
    assert len(check_stub_log(tmp_path / "stub.log", "Ascend910A", is_distributed)) == count
