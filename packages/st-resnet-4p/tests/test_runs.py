"""Real ranks under msrun, on a small net. Runs that can share the wait are started together."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tierkit.command import main as tierkit_main
from tierkit.system.processes import Job

SMALL = ["--device-target=cpu", "--set=net.blocks=1", "--set=net.width=4", "--set=data.batch=4"]
SMALL += ["--set=data.image_size=8"]
FAULTY = (
    "import sys; from st_resnet_4p import command; from st_resnet_4p.launcher import rank_group; "
    f"rank_group.RANK_PROGRAM = [{str(Path(__file__).with_name('faulty_rank.py'))!r}]; "
    "sys.exit(command.main())"
)
TIMEOUT = 600


class Command(Job):
    def __init__(self, out, *arguments, fault=None, env=None):
        self.out = out
        program = ["-c", FAULTY] if fault else [Path(sys.executable).with_name("st-resnet-4p")]
        super().__init__(
            [sys.executable, *program, *SMALL, "-o", out, *arguments],
            env={"FAULT": fault or "", **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell's background job would hand down an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def folder(self):
        (directory,) = self.out.iterdir()
        return directory

    def end(self, code):
        """The output, once the command has exited with `code` and left no process."""
        output = self.process.communicate(timeout=TIMEOUT)[0]
        assert self.process.returncode == code, output
        assert not self.list_processes()
        return output

    def wait_for(self, stage, ranks):
        """The ranks' process ids, once all of them have reached the stage."""
        deadline = time.monotonic() + TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            message = [path.read_text() for path in sorted(self.out.glob("*/*/rank_*.events"))]
            if sum(stage in text for text in message) >= ranks:
                return [json.loads(text.splitlines()[0])["pid"] for text in message]
            time.sleep(0.1)
        self.stop_ranks()
        pytest.fail(self.process.stdout.read())

    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def list_failed_gates(self):
        gates = [gate for job in self.report()["jobs"].values() for gate in job["gates"]]
        return {gate["name"].rpartition(".")[2] for gate in gates if not gate["passed"]}


def test_both_jobs_on_four_ranks(tmp_path):
    # The second stage has maps of one pixel, whose layers gather instead of reducing.
    sizes = ["--set=net.blocks=1,1", "--set=net.width=16", "--set=run.fuse_below=3000", "--set=data.batch=2"]
    with Command(tmp_path / "a b", "--profile=smoke", *sizes) as run:
        run.wait_for("training", 4)
        listening = [
            c.laddr.ip for p in run.list_processes() for c in p.net_connections() if c.status == "LISTEN"
        ]
        output = run.end(0)
    assert set(listening) == {"127.0.0.1"}
    assert "All 9 gates passed" in output
    assert "first step error" in output
    assert "Slowest: rank" in output
    for name in ("machine.json", "metrics.json", "curves.png", "momentum/rank_3.log", "thor/rank_0.log"):
        assert (run.folder / name).stat().st_size
    metrics = {job: verdict["metrics"] for job, verdict in run.report()["jobs"].items()}
    for job, name, figure, first in (("momentum", "resnet", "accuracy", 0), ("thor", "thor", "loss", 4)):
        files = [run.folder / f"train_parallel{first + rank}/{name}_{rank}.txt" for rank in range(4)]
        values = [[float(line.split(": ")[1]) for line in file.read_text().splitlines()] for file in files]
        means = [sum(column) / 4 for column in zip(*values, strict=True)]
        assert means == pytest.approx([metrics[job][figure]["value"], metrics[job]["step_time"]["value"]])
    timed = json.loads((run.folder / "thor/rank_0.json").read_text())["step_times"]
    assert len(timed) == 3  # of four steps; the first compiles


def test_the_imagenet_configuration_runs_on_a_small_directory_and_fails_its_gates(tmp_path, make_images):
    directory = make_images({"n01": 9, "n02": 8}, {"n01": 3, "n02": 2})
    env = {"ST_RESNET_4P_IMAGENET": str(directory)}
    gate = "--set=momentum.gates.step_time=0.001"
    with Command(tmp_path / "out", "momentum", "--profile=imagenet", "--ranks=2", gate, env=env) as run:
        run.end(1)
    assert {"step_time"} <= run.list_failed_gates() <= {"step_time", "accuracy"}
    assert run.report()["jobs"]["momentum"]["metrics"]["steps"]["value"] == 4


def test_each_fault_fails_its_gates_in_runs_at_the_same_time(tmp_path):
    arguments = ["momentum", "--ranks=2", "--steps=3"]
    with (
        Command(tmp_path / "1", *arguments, "--profile=smoke", fault="no all-reduce") as apart,
        Command(tmp_path / "2", *arguments, fault="idle optimizer") as idle,
        Command(tmp_path / "3", *arguments, fault="corrupt results") as corrupt,
    ):
        assert all("FAILED" in run.end(1) for run in (apart, idle, corrupt))
    assert apart.list_failed_gates() == {"distinct_final_weights", "first_step_error"}
    assert idle.list_failed_gates() == {"unchanged_weights", "accuracy", "loss"}
    whole, *_ = corrupt.report()["jobs"]["momentum"]["gates"]
    assert (whole["value"], whole["passed"]) == (0, False)  # one result is missing, and the other is NaN


def test_a_ranks_error_is_shown_and_everything_is_kept(tmp_path):
    with Command(tmp_path, "--ranks=2", fault="error") as run:
        output = run.end(3)
    assert "momentum: rank 1 exited with code 1" in output
    assert "thor: rank 1 exited with code 1" in output  # the other job still ran
    assert "MemoryError: rank one ran out of room" in output
    assert run.report()["verdict"] == "not checked"
    assert "ran out of room" in (run.folder / "momentum/rank_1.log").read_text()


def test_a_killed_rank_ends_the_run(tmp_path):
    with Command(tmp_path, "momentum", "--ranks=2", fault="hang") as run:
        os.kill(run.wait_for("hanging", 2)[1], signal.SIGKILL)
        assert "momentum: rank 1 was killed by SIGKILL" in run.end(3)


@pytest.mark.parametrize(
    ("setting", "message"), [("timeout", "not finished after"), ("stall_timeout", "no progress for")]
)
def test_hung_ranks_meet_a_deadline(setting, message, tmp_path):
    with Command(tmp_path, "--ranks=2", f"--set=run.{setting}=2", fault="hang") as run:
        assert f"{message} 2 s" in run.end(3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process(number, tmp_path):
    with Command(tmp_path, "--ranks=2", fault="hang") as run:
        run.wait_for("joining", 2)
        run.process.send_signal(number)
        run.end(128 + number)
    assert run.report()["error"] == "interrupted"


def test_even_sigkill_leaves_no_process(tmp_path):
    with Command(tmp_path, "--ranks=2", fault="hang") as run:
        run.wait_for("joining", 2)
        members = run.list_processes()
        run.process.kill()
        deadline = time.monotonic() + 60
        while run.list_processes() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert len(members) >= 5
        assert not run.list_processes()


def test_a_users_net_is_stored_accepted_and_gated(tmp_path):
    (net := tmp_path / "net.py").write_text(
        "from mindspore import nn\n"
        "def build(width):\n"
        "    return nn.SequentialCell(nn.Conv2d(3, width, 3), nn.Flatten(), nn.Dense(64 * width, 10))\n"
    )
    arguments = ["momentum", "--profile=smoke", "--ranks=2", f"--net={net}:build", "--net-args=2"]
    with Command(tmp_path / "base", *arguments) as base:
        assert "first step error" in base.end(0)
    baseline = tmp_path / "baseline.json"
    assert tierkit_main(["accept", str(base.folder), "--baseline", str(baseline)]) == 0
    with Command(tmp_path / "worse", *arguments, "--set=momentum.rate=30", f"--baseline={baseline}") as worse:
        worse.end(1)
    assert "loss" in worse.list_failed_gates()
    assert tierkit_main(["diff", str(base.folder), str(worse.folder)]) == 1
