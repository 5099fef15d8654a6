import math
from dataclasses import replace

import pytest

from st_resnet_4p.reporting.report import Report, read_results, write_upstream_files
from st_resnet_4p.reporting.verdict import compute_verdict
from tierkit.gates import Metric
from tierkit.system.files import write_json

GOOD = {"accuracy": 0.9, "loss": 0.2, "step_time": 20.0, "steps": 9, "memory": 900.0}
GOOD |= {"held_out_images": 360, "unchanged_weights": 0, "digests": ["same"] * 4}


def failed(plan, last_rank, **options):
    verdict = compute_verdict(plan, {0: GOOD, 1: GOOD, 2: GOOD, 3: last_rank}, **options)
    return {gate.name.rpartition(".")[2] for gate in verdict.gates if not gate.passed}


@pytest.mark.parametrize(
    ("change", "gates"),
    [
        ({}, set()),
        ({"loss": math.nan}, {"ranks_with_a_result", "loss"}),
        ({"loss": None}, {"ranks_with_a_result", "loss"}),
        ({"loss": 2.3}, {"loss"}),
        ({"accuracy": 0.1}, {"accuracy"}),
        ({"digests": ["same", "other"]}, {"distinct_final_weights"}),
        ({"unchanged_weights": 1}, {"unchanged_weights"}),
        ({"held_out_images": 364}, {"held_out_images"}),
    ],
)
def test_one_rank_can_fail_each_gate(change, gates, make_plan):
    assert failed(make_plan(), GOOD | change) == gates


def test_nan_fails_even_where_the_loss_has_no_limit(make_plan):
    assert failed(make_plan(profile="smoke"), GOOD | {"loss": math.nan}) == {"ranks_with_a_result"}


@pytest.mark.parametrize("left", [None, '{"schema": 1, "loss": 0.'])
def test_a_missing_result_is_not_left_out_of_the_mean(left, make_plan):
    plan = make_plan()
    for rank in range(3):
        write_json(plan.get_rank_path(rank, ".json"), GOOD)
    if left:
        plan.get_rank_path(3, ".json").write_text(left)
    assert {"ranks_with_a_result", "accuracy", "loss"} <= failed(plan, read_results(plan, range(4))[3])


def test_step_time_is_gated_only_by_a_limit_or_a_baseline(make_plan):
    slow = GOOD | {"step_time": 44.0}  # the mean is 26
    assert not failed(make_plan(), slow)
    assert failed(make_plan(profile="imagenet"), slow) == {"step_time"}
    assert failed(make_plan(profile="imagenet"), GOOD | {"step_time": None}) == {"step_time"}
    baseline = {"momentum.step_time": Metric("momentum.step_time", 20, "ms", "lower")}
    assert failed(make_plan(), slow, baseline=baseline) == {"step_time"}
    assert not failed(make_plan(), GOOD, baseline=baseline)
    assert compute_verdict(make_plan(), {0: GOOD, 1: slow}).slowest == (1, 44)


@pytest.mark.parametrize("errors", [{"a": 1e-6, "b": 0.01}, {"a": 1e-6, "b": None}, {}])
def test_the_worst_weight_decides_the_first_step(errors, make_plan):
    assert failed(make_plan(), GOOD, first_step_errors=errors) == {"first_step_error"}


def test_a_report_without_gates_or_with_an_error_has_not_passed(make_plan, tmp_path):
    jobs = {"momentum": compute_verdict(make_plan(), dict.fromkeys(range(4), GOOD))}
    assert Report(tmp_path, jobs).passed
    assert not Report(tmp_path).passed
    assert not Report(tmp_path, jobs, error="thor: rank 1 died").passed


def test_upstreams_files_follow_the_number_of_ranks(make_plan, tmp_path):
    plan = replace(make_plan("thor", {"run.ranks": 2}), directory=tmp_path / "thor")
    write_upstream_files(plan, {0: GOOD | {"loss": None}, 1: {}})
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["train_parallel2"]
    assert (
        tmp_path / "train_parallel2/thor_0.txt"
    ).read_text() == "#-#thor_loss: nan\n#-#thor_time_cost: 20.0\n"
