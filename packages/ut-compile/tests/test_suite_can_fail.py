"""The suite's checks fail when the framework misbehaves."""

import compile_nets as nets
import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from tierkit.mindspore_setup import use_execution_mode
from tierkit.mindspore_support.private_api import graph_executor
from ut_compile.suite import test_conv2d, test_dynamic_shapes, test_switching, test_train_eval
from ut_compile.suite.cases import Case, assert_modes_agree
from ut_compile.suite.convolution import ConvNet, compute_convolution


class Flipped(ConvNet):
    def construct(self, x):
        return self.conv(x[:, :, ::-1])[:, :, ::-1]


def test_the_numpy_convolution_on_an_example_that_can_be_followed():
    x, weight = np.arange(6).reshape(1, 1, 2, 3), np.array([1, 10]).reshape(1, 1, 1, 2)
    assert compute_convolution(x, weight, np.array([100])).tolist() == [[[[110, 121], [143, 154]]]]
    assert compute_convolution(x, weight, pad_mode="same", stride=2).tolist() == [[[[10, 2]]]]


def test_a_flipped_kernel():
    with use_execution_mode("graph"), pytest.raises(AssertionError):
        test_train_eval.test_compile_train_eval(Flipped(3, 1, 3), test_train_eval.RANDOM)


def test_an_ignored_argument(monkeypatch):
    case = test_conv2d.Conv("pad", {"padding": (0, 1, 0, 1)})
    monkeypatch.setattr(test_conv2d.Conv, "build", lambda _: ConvNet(4, 8, 3, padding=(1, 0, 1, 0)))
    with pytest.raises(AssertionError):
        test_conv2d.test_graph_mode_matches_numpy(case)


def test_a_cache_that_forgets(monkeypatch):
    monkeypatch.setattr(graph_executor, "has_compiled", lambda phase: False)
    with use_execution_mode("graph"), pytest.raises(AssertionError):
        test_train_eval.test_a_second_call_is_not_compiled_again(ConvNet(3, 1, 3), "train")


def test_phases_that_share_a_graph(monkeypatch):
    compile_for = graph_executor.compile
    monkeypatch.setattr(graph_executor, "compile", lambda *args, phase: compile_for(*args, phase="train"))
    with use_execution_mode("graph"), pytest.raises(AssertionError):
        test_train_eval.test_phases_are_compiled_and_cached_separately(ConvNet(3, 1, 3))


def test_a_set_train_that_does_nothing(monkeypatch):
    monkeypatch.setattr(nn.Cell, "set_train", lambda cell, mode=True: cell)
    with pytest.raises(AssertionError):
        test_switching.test_batch_norm_uses_the_batch_in_train_and_its_running_statistics_in_eval()
    with pytest.raises(AssertionError):
        test_switching.test_dropout_drops_afresh_in_train_and_nothing_in_eval()


@pytest.mark.parametrize(
    "case", [Case("differs", nets.Skewed, [(2, 4)]), Case("no state", nn.ReLU, [(2, 4)], updates_state=True)]
)
def test_a_layer_that_is_not_what_its_case_says(case):
    with pytest.raises(AssertionError):
        assert_modes_agree(case)


def test_dynamic_shapes_that_are_ignored(monkeypatch):
    monkeypatch.setattr(ms.nn.Cell, "set_inputs", lambda cell, *inputs: None)
    with pytest.raises(AssertionError):
        test_dynamic_shapes.test_one_graph_serves_every_batch_size(test_dynamic_shapes.CASES[0])
