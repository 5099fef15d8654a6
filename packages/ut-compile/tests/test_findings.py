"""What `check_compile` says of wrong nets, right nets, and nets that cannot be checked."""

from pathlib import Path

import compile_nets as nets
import mindspore as ms
import numpy as np
import pytest
from compile_nets import Around, X
from mindspore import nn

from tierkit.errors import InputError, NotCheckedError
from ut_compile import assert_compiles, check_compile


def run_check(net, *inputs, **options):
    return check_compile(net, *(inputs or [X]), **{"phases": "train", "other_batch": False, **options})


def get_only_finding(report, exit_code=1):
    assert report.exit_code == exit_code, str(report)
    assert not report
    (finding,) = report.findings
    return finding


def assert_blames(finding, net, kind, hint):
    assert (finding.kind, finding.cell, finding.cell_type) == (kind, "body.1", net.__name__)
    assert finding.file == nets.__file__
    assert finding.code.endswith("# here")
    assert hint in finding.hint


@pytest.mark.parametrize(
    ("net", "reason", "hint"),
    [
        (nets.TryExcept, "Unsupported statement 'Try'", "`if`"),
        (nets.GeneratorInHelper, "Yield", "list"),
        (nets.BranchesOfTwoTypes, "Join Failed", "same types"),
        (nets.DefinedInOneBranch, "'y' is not defined", "before the `if`"),
        (nets.BrokenBranchNeverTaken, "MatMul", "every branch"),
        (nets.SelfRenamed, "parameters number", "`self`"),
        (nets.SetData, "set_data", "ops.assign"),
    ],
)
def test_a_net_that_works_only_in_pynative_mode(net, reason, hint, directory, capfd):
    report = run_check(Around(net()))
    finding = get_only_finding(report)
    assert_blames(finding, net, "compile_error", hint)
    assert reason in finding.reason
    assert "C++" not in str(report) + capfd.readouterr().err
    assert "C++ Call Stack" in Path(finding.full_text_file).read_text()
    assert report.phases["train"].compiles is False
    assert not list(directory.iterdir())


@pytest.mark.parametrize(
    ("net", "kind", "hint"),
    [
        (nets.TensorAlias, "differs", "assigning to an item"),
        (nets.ListAlias, "differs", "list or dict"),
        (nets.History, "differs", "list or dict"),
        (nets.GlobalCounter, "differs", "global"),
        (nets.AliasBesideDropout, "differs", "list or dict"),
        (nets.NumpyNoise, "frozen_random", "run once"),
        (nets.SkippedAtRandom, "frozen_random", "run once"),
    ],
)
def test_a_net_that_silently_differs(net, kind, hint):
    np.random.seed(0)
    nets.random.seed(0)
    report = run_check(Around(net()), gradients=False)
    assert_blames(get_only_finding(report), net, kind, hint)
    assert (report.phases["train"].compiles, report.phases["train"].outputs) == (True, "differ")
    assert nets.CALLS == 0


def test_a_difference_in_the_gradients_alone():
    report = run_check(Around(nets.AttributeCutsGradient()))
    assert_blames(get_only_finding(report), nets.AttributeCutsGradient, "differs", "no gradient flows")
    assert (report.phases["train"].outputs, report.phases["train"].gradients) == ("agree", "differ")


def test_a_difference_in_the_state_alone():
    report = run_check(nets.SkewedState(), gradients=False)
    assert "average differs" in get_only_finding(report).reason
    assert (report.phases["train"].outputs, report.phases["train"].state) == ("agree", "differ")


def test_a_small_difference_in_one_phase():
    report = run_check(
        Around(nets.Skewed(1e-4, only_in_train=True)), phases=("train", "eval"), gradients=False
    )
    finding = get_only_finding(report)
    assert (finding.phase, finding.cell) == ("train", "body.1")
    assert report.phases["eval"].is_passed


def test_a_branch_that_the_supplied_input_does_not_take():
    assert "call 3" in get_only_finding(run_check(nets.SkewedOnOneSide(), np.abs(X) * [1, -1, 1, 1])).reason


def test_an_input_of_zeros_hides_nothing():
    assert get_only_finding(run_check(nets.Skewed(), np.zeros_like(X), gradients=False)).kind == "differs"


def test_initial_zeros_hide_nothing():
    assert run_check(nets.SkewedBehindZeros(), gradients=False, keep_weights=True)
    assert get_only_finding(run_check(nets.SkewedBehindZeros(), gradients=False)).cell == "branch"


def test_amplified_rounding_is_no_fault_and_hides_none():
    ms.set_seed(0)
    report = run_check(nets.Chaotic(1.2e-7), gradients=False)
    assert report, str(report)
    assert "amplifies rounding" in str(report)
    assert get_only_finding(run_check(nets.Chaotic(1e-3), gradients=False)).cell == ""


def test_a_cell_in_a_plain_list_is_found():
    finding = get_only_finding(run_check(nets.InPlainList(), gradients=False))
    assert (finding.cell, finding.cell_type) == ("<unregistered>", "ListAlias")


def test_tensors_in_a_tuple_recompile_unless_they_are_mutable():
    pair = ms.Tensor(X), ms.Tensor(X)
    report = run_check(nets.SumOfTuple(), pair)
    assert get_only_finding(report).kind == "recompiles"
    assert report.phases["train"].new_values_recompile
    assert run_check(nets.SumOfTuple(), ms.mutable(pair))


def test_an_identical_call_that_recompiles():
    report = run_check(nets.StepArgument(), gradients=False)
    assert get_only_finding(report).kind == "recompiles"
    assert report.phases["train"].same_call_recompiles


def test_random_layers_cause_no_false_alarm():
    report = run_check(nets.Noisy())
    assert report, str(report)
    assert "random draws fixed" in str(report)


def test_randomness_without_a_stub_is_sampled_and_hides_no_wrong_cell():
    report = run_check(nets.Shuffled(nn.Dense(4, 4)), gradients=False)
    assert report, str(report)
    assert "means of 40 draws" in str(report)
    assert get_only_finding(run_check(nets.Shuffled(nets.Skewed()), gradients=False)).cell == "inner"


@pytest.mark.parametrize("net", [nets.UnusedDraw, nets.ThroughNumpy])
def test_python_that_does_no_harm(net):
    assert_compiles(net(), X, phases="train", other_batch=False)


def test_nested_outputs_and_python_arguments():
    report = assert_compiles(nets.Nested(), X, 2.5, phases="eval")
    assert report.phases["eval"].gradients == "agree"
    assert "Python number" in str(report)


def test_a_cell_that_trains_itself():
    net = nn.Dense(4, 4)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
    phase = assert_compiles(step, X, X, phases="train", other_batch=False).phases["train"]
    assert (phase.state, phase.gradients) == ("agree", "none")


def test_a_batch_size_that_the_net_refuses_is_said_to_be_unchecked():
    phase = assert_compiles(nets.FixedBatch(), X, phases="eval", gradients=False).phases["eval"]
    assert phase.other_batch_recompiles is None
    assert "not tried with another batch size" in phase.notes[0]


def test_a_missing_kernel_is_not_a_fault():
    finding = get_only_finding(run_check(Around(nets.NoKernel())), exit_code=3)
    assert_blames(finding, nets.NoKernel, "no_kernel", "device")


@pytest.mark.parametrize(
    ("net", "reason"), [(nets.NeverANumber, "all NaN"), (nets.Nothing, "returns nothing")]
)
def test_agreement_about_nothing_is_no_pass(net, reason):
    with pytest.raises(NotCheckedError, match=reason):
        assert_compiles(net(), X, phases="eval", other_batch=False, gradients=False)


def test_a_long_compilation_is_cut_short():
    report = run_check(nets.LongLoop(), timeout=2)
    assert get_only_finding(report, exit_code=3).kind == "timeout"
    assert run_check(nn.ReLU(), gradients=False)


def test_assert_compiles_raises_the_report():
    with pytest.raises(AssertionError, match="does not compile"):
        assert_compiles(nets.TryExcept(), X)


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (lambda: nn.Dense(5, 4), {}, "even in PyNative mode"),
        (lambda: nn.ReLU, {}, "not the class ReLU"),
        (nn.ReLU, {"phases": ()}, "phases"),
        (nn.ReLU, {"phases": "predict"}, "phases"),
        (nn.ReLU, {"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments(net, options, message):
    with pytest.raises(InputError, match=message):
        check_compile(net(), X, **options)
