import pytest
from plain_traces import build_chain

from ms_pt_compare.execution.divergence import Divergence, DivergenceState, DivergenceTracker
from ms_pt_compare.numerics.comparison import TensorComparison
from ms_pt_compare.pairing.plan import CallExpectation, ExpectedTensor
from ms_pt_compare.schema.trace import TensorLocation

TRACE = build_chain(*((f"fc{index}", "linear", (8, 8)) for index in range(10)))


@pytest.fixture
def tracker():
    return DivergenceTracker([node.parents for node in TRACE.nodes], 1)


def add_divergence(tracker, call_index=1, error_ratio=1e4):
    call = TRACE.calls[call_index]
    comparison = TensorComparison(is_match=False, error_ratio=error_ratio)
    divergence = Divergence(
        call, TensorLocation(call.key, "input"), CallExpectation(call, (), ()), comparison
    )
    tracker.add_divergence(divergence, allow_pending=True)
    return divergence


def record_mismatch(tracker, call_index, causes):
    call = TRACE.calls[call_index]
    tracker.record_mismatch(call, TensorLocation(call.key, "output"), ExpectedTensor((call_index,)), causes)


def test_a_small_error_is_a_fault_at_once(tracker):
    assert add_divergence(tracker, error_ratio=5).state is DivergenceState.PERSISTENT


@pytest.mark.parametrize(
    ("error_ratio", "is_informative", "is_fault"), [(0.01, True, False), (0.9, True, True), (0, False, True)]
)
def test_only_an_error_that_vanishes_is_cleared(tracker, error_ratio, is_informative, is_fault):
    divergence = add_divergence(tracker, error_ratio=1e3)
    tracker.record_match(
        ExpectedTensor((2,)),
        [divergence],
        TensorComparison(True, None, error_ratio, is_informative=is_informative),
    )
    tracker.finish_run()
    assert divergence.is_fault == is_fault


def test_an_error_persists_after_six_weighted_layers(tracker):
    divergence = add_divergence(tracker)
    for call_index in range(1, 8):
        assert divergence.state is DivergenceState.PENDING
        record_mismatch(tracker, call_index, [divergence])
    assert divergence.state is DivergenceState.PERSISTENT


def test_the_later_of_two_errors_at_the_output_is_ambiguous(tracker):
    first, second = add_divergence(tracker, 1), add_divergence(tracker, 2)
    record_mismatch(tracker, 0, [second, first])
    assert (first.state, second.state) == (DivergenceState.PERSISTENT, DivergenceState.AMBIGUOUS)
