"""Break fit, and see the shipped level0 tests fail for the right reason."""

import fit_breakages
import pytest

from tierkit.mindspore_setup import MODES

# The other faults lie in Python code that both modes share, and compiling graphs is what takes the time.
IN_BOTH_MODES = {"no_update", "each_step_twice", "stale_metrics", "validation_in_training_mode"}
CASES = [
    ("no_update", "test_equals_numpy and sgd", "BROKEN       learning"),
    ("each_step_twice", "test_equals_numpy and momentum", "from NumPy: the loss of step 1"),
    ("momentum_lost_between_epochs", "test_equals_numpy and momentum", "from NumPy: the loss of step 6"),
    ("wrong_adam_formula", "test_equals_numpy and adam", "differs from NumPy"),
    ("skipped_batch", "test_equals_numpy and sgd", "9 batches were used, not 12"),
    ("repeated_batch", "test_equals_numpy and sgd", "step 2 did not get the batch"),
    ("dropped_short_batch", "test_last_short_batch", "4 batches were used, not 6"),
    ("stale_metrics", "test_equals_numpy and sgd", "from NumPy: mae after epoch 2"),
    ("validation_an_epoch_early", "test_valid_frequency and integer", "after epochs [1, 3, 5], not [2, 4]"),
    ("validation_on_training_data", "test_equals_numpy and sgd", "validation after epoch 1: 4 batches"),
    ("validation_in_training_mode", "test_evaluation_changes_no", "changed 0.moving_mean"),
    ("validation_moves_a_weight", "test_evaluation_changes_no", "changed 0.gamma"),
    ("wrong_frequency_accepted", "wrong_type and float", "DID NOT RAISE"),
    ("initial_epoch_ignored", "test_initial_epoch", "expected: on_train_epoch_begin (epoch 4)"),
    ("stop_ignored", "test_early_stopping", "8 == 3"),
    ("callback_never_called", "test_order_and_counts", "expected: on_eval_epoch_end"),
    ("checkpoint_loses_momentum", "test_resumed_run", "from the unbroken run: the loss of step 2"),
]


@pytest.mark.parametrize(("breakage", "test", "message"), CASES, ids=[case[0] for case in CASES])
def test_the_suite_catches(breakage, test, message, monkeypatch, run_suite):
    getattr(fit_breakages, breakage)(monkeypatch)
    modes = MODES if breakage in IN_BOTH_MODES else ["pynative"]
    reports = run_suite(f"{test} and ({' or '.join(modes)})", "--level=0")
    assert [report.outcome for report in reports] == ["failed"] * len(modes)
    for report in reports:
        assert message in report.longrepr.reprcrash.message


def test_the_known_figures_alone_would_miss_broken_training(monkeypatch, run_suite):
    fit_breakages.no_update(monkeypatch)
    assert all(report.passed for report in run_suite("test_training_without_sinking"))


def test_sinking_is_a_stated_skip_on_cpu(run_suite):
    for report in run_suite("with_sinking and graph"):
        assert report.skipped
        assert "ignores sinking on CPU" in report.longrepr[2]
