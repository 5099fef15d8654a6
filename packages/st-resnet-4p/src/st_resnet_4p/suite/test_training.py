"""Four-rank ResNet-50 training, with Momentum and with THOR."""

import os
from pathlib import Path
from typing import Any

import pytest

from st_resnet_4p.api import train
from st_resnet_4p.config.profile import JOBS
from st_resnet_4p.config.profile_loading import IMAGENET_VARIABLE
from st_resnet_4p.reporting.report import CURVES, Report
from tierkit.gates import against_limit
from tierkit.hardware.devices import Tier
from tierkit.marks import runs_on
from tierkit.plugin.fixtures import Recorder

MAX_CPU_RANK_MB = 2000
_RECORDED = ("step_time", "examples_per_sec", "rank_memory", "compile_time", "first_step_error")
_QUALITY = ("accuracy", "loss")


def run_check(
    profile: str, jobs: Any, tier: Tier, record: Recorder, directory: Path, **changes: Any
) -> Report:
    """Run the jobs, store their figures, and fail unless every gate passes."""
    report = train(profile, changes, jobs=jobs, tier=tier, out_path=directory)
    print(f"Logs and figures: {report.folder}")
    for job, curves in report.curves.items():
        for name, (steps, values) in curves.items():
            if len(steps) > 1:
                record.curve(f"ResNet-50, {profile}: {CURVES[name]}", job, steps, values)
    if report.error:
        pytest.fail(report.error, pytrace=False)
    gates = report.gates
    if tier.name == "cpu":
        gates += [
            against_limit(job.metrics["rank_memory"], "<", MAX_CPU_RANK_MB) for job in report.jobs.values()
        ]
    record.gates(*gates)
    names = _RECORDED if profile == "smoke" else _RECORDED + _QUALITY  # a few steps show no quality
    for verdict in report.jobs.values():
        record.metric(*(metric for name, metric in verdict.metrics.items() if name in names))
        for note in verdict.notes:
            record.note(note)
    return report


@runs_on(level=0, cards=4)
@pytest.mark.deadline(3600)
@pytest.mark.parametrize("job", JOBS)
def test_a_few_steps_are_data_parallel(job: str, tier: Tier, record: Recorder, tmp_path: Path) -> None:
    """
    Feature: Data-parallel training of ResNet-50.
    Description: Train for a few steps on four ranks. Repeat Momentum's first step in one process.
    Expectation: Every weight moves, all ranks end with the same weights, each held-out image is counted once,
        and the four-rank step equals that of the mean of the four shards' gradients.
    """
    changes = {"net.convolutions": "native"} if job == "momentum" else {}  # the build's own nn.Conv2d
    report = run_check("smoke", [job], tier, record, tmp_path, **changes)
    assert job != "momentum" or any(gate.name.endswith("first_step_error") for gate in report.gates)


@runs_on(level=1, cards=4)
@pytest.mark.deadline(3600)
@pytest.mark.parametrize("job", JOBS)
def test_learns_the_digits(job: str, tier: Tier, record: Recorder, tmp_path: Path) -> None:
    """
    Feature: Data-parallel training of ResNet-50.
    Description: Train on scikit-learn's digits on four ranks, and evaluate on the held-out ones.
    Expectation: Accuracy of at least 0.8, and a loss far below chance.
    """
    run_check("digits", [job], tier, record, tmp_path)


@runs_on("ascend", level=0, cards=4)
@pytest.mark.deadline(15000)
def test_resnet_imagenet_and_thor_4p(tier: Tier, record: Recorder, tmp_path: Path) -> None:
    """
    Feature: ResNet-50 on ImageNet.
    Description: Train for two epochs on four cards with Momentum inside LARS, and with THOR.
    Expectation: Accuracy > 0.1 at under 26 ms a step; THOR's loss < 7.
    """
    if not os.environ.get(IMAGENET_VARIABLE, "").strip():
        pytest.skip(
            f"the ImageNet gate did not run: set {IMAGENET_VARIABLE} to the directory with train/ and val/"
        )
    run_check("imagenet", JOBS, tier, record, tmp_path)
