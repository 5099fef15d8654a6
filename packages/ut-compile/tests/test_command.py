"""The command, and the worker that keeps a crash or a hang away from it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from ut_compile import check_compile
from ut_compile.command import main

NETS = Path(__file__).with_name("compile_nets.py")
QUICK = ["--no-gradients", "--no-other-batch", "--device-target", "cpu"]


def run(capfd, net, *arguments):
    code = main([f"{NETS}:{net}", *arguments, "--json"])
    return code, json.loads(capfd.readouterr().out)


def test_a_right_net_leaves_nothing_behind(directory, capfd):
    shutil.copy(NETS, "my net.py")
    Path("random.py").write_text("raise ImportError('this is not the random that you want')")
    code = main(["my net.py:Tokens", "--args", "7", "-i", "[[2,30],[2,4]]", "-dtype", "int32,float32"])
    table = " ".join(capfd.readouterr().out.split())
    assert code == 0
    for row in (
        "compiles yes yes",
        "outputs agree agree",
        "gradients agree agree",
        "an identical call compiles again no no",
        "another batch size compiles again yes yes",
        "RIGHT",
    ):
        assert row in table
    assert sorted(path.name for path in directory.iterdir()) == ["my net.py", "random.py"]


def test_a_wrong_net_as_json(directory, capfd):
    np.save("x.npy", np.ones((2, 4), np.float32))
    code, report = run(capfd, "BranchesOfTwoTypes", "--inputs", "x.npy", "--phase", "eval")
    (finding,) = report["findings"]
    assert (code, report["schema"], report["verdict"], list(report["phases"])) == (1, 1, "wrong", ["eval"])
    assert (finding["kind"], finding["file"]) == ("compile_error", str(NETS))
    full_text = Path(finding["full_text_file"])
    assert "C++ Call Stack" in full_text.read_text()
    assert json.loads(full_text.with_name("report.json").read_text()) == report
    assert sorted(path.name for path in directory.iterdir()) == ["results", "x.npy"]


def test_a_crash_is_reported_and_the_other_phase_is_still_checked(capfd):
    code, report = run(capfd, "Deadly", "--args", "crash", "-i", "2,4", *QUICK)
    (finding,) = report["findings"]
    assert (code, finding["kind"], finding["phase"]) == (3, "crash", "train")
    assert "SIGSEGV while running the forward pass of Deadly in graph mode" in finding["reason"]
    assert finding["code"].endswith("# here")
    assert (report["phases"]["train"]["compiles"], report["phases"]["eval"]["outputs"]) == (None, "agree")


def test_a_hang_is_reported_and_ended(capfd, monkeypatch, tmp_path):
    pid_file = tmp_path / "pid"
    monkeypatch.setenv("UT_COMPILE_PID_FILE", str(pid_file))
    for seconds in ("5", "60"):  # a loaded machine may not even have imported MindSpore in the first
        code, report = run(capfd, "Deadly", "--args", "hang", "-i", "2,4", "--timeout", seconds, *QUICK)
        assert (code, [finding["kind"] for finding in report["findings"]]) == (3, ["timeout"])
        if pid_file.exists():
            break
    assert "in graph mode" in report["findings"][0]["reason"]
    assert not psutil.pid_exists(int(pid_file.read_text()))


def test_check_compile_takes_a_name_too():
    report = check_compile(f"{NETS}:NoKernel", np.ones((2, 4), np.float32), phases="eval")
    assert (report.exit_code, report.findings[0].kind) == (3, "no_kernel")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.py", "-i", "2,4"], "no such file"),
        ([str(NETS)], "give either"),
        ([str(NETS), "-i", "2,four"], "cannot read the input shapes"),
        ([str(NETS), "--inputs", "nowhere.npy"], "cannot read"),
        ([str(NETS), "--inputs", "x.npy", "-dtype", "int32"], "-dtype goes with -i"),
        ([f"{NETS}:FixedBatch", "-i", "3,4"], "even in PyNative mode"),
    ],
)
def test_bad_input(arguments, message, capfd, directory):
    assert main(arguments) == 2
    assert message in capfd.readouterr().err
    assert not list(directory.iterdir())


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("ut-compile"), "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ut_compile.command" in imported
    assert not imported & {"numpy", "rich", "mindspore"}
