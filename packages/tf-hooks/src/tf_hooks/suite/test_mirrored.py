"""Under MirroredStrategy the figures are global, and a replica's share is named as such."""

import json
import subprocess
import sys
from typing import Any

import pytest

from tf_hooks.suite.workloads import AVERAGE, CURRENT
from tierkit.marks import build_marks

pytestmark = build_marks("cpu", level=0)


@pytest.fixture(scope="module")
def logged() -> Any:
    command = [sys.executable, "-m", "tf_hooks.suite.mirrored"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("kind", ["hook", "callback", "meter"])
def test_two_replicas(logged: Any, kind: str) -> None:
    for name in (AVERAGE, CURRENT, "examples_per_sec"):
        assert (logged[kind][name], logged[kind][f"{name}_per_replica"]) == (64, 32)
    assert logged[kind]["median_step_time"] == 125
