import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tierkit.reporting.runs import Outcome, RunHeader, append_outcome

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def stand_in(tmp_path_factory, monkeypatch):
    """Hide any real cards. Calling it puts a stub program that prints `output` on PATH."""
    directory = tmp_path_factory.mktemp("bin")
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    for name in ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "DEVICE_ID", "DEVICE_TARGET"):
        monkeypatch.delenv(name, raising=False)

    def install(program, output, code=0):
        (directory / f"{program}.txt").write_text(output)
        (directory / program).write_text(f'#!/bin/sh\ncat "$0.txt"\nexit {code}\n')
        (directory / program).chmod(0o755)

    install("npu-smi", "no driver", 1)
    install("nvidia-smi", "no driver", 1)
    return install


@pytest.fixture
def ascend(stand_in):
    """Stand in for an Ascend machine with this many chips."""

    def install(count, chip="910B3", health=None):
        rows = (
            f"| {index}     {chip}   | {(health or {}).get(index, 'OK')}   | 90.1   40   0    / 0 |\n"
            f"| 0         | 0000:C{index}:00.0  | 0   0    / 0   3416 / 65536 |\n"
            for index in range(count)
        )
        stand_in("npu-smi", "".join(rows))

    return install


@pytest.fixture
def run_pytest(pytester):
    """Run pytest as a user does, without the plugins that only slow its start."""
    return lambda *arguments: pytester.runpytest_subprocess(
        "-p", "no:hypothesispytest", *arguments, timeout=240
    )


@pytest.fixture
def store_run(tmp_path):
    def store(name, outcomes, *, version="2.10.0", package="demo", error="", records=()):
        directory = tmp_path / name
        started = f"2027-01-{len(list(tmp_path.iterdir())) + 1:02}"
        exit_code = int("failed" in outcomes.values())
        RunHeader(
            package, "cpu", [0], started=started, state="finished", exit_code=exit_code, error=error
        ).write(directory)
        machine = json.loads((Path(__file__).parent / "stored/schema1/machine.json").read_text())
        (directory / "machine.json").write_text(json.dumps({**machine, "versions": {"mindspore": version}}))
        for test, outcome in outcomes.items():
            append_outcome(directory, Outcome(test, outcome, records=list(records)))
        return str(directory)

    return store
