"""Dropout and handwritten equivalents are compared without --train."""

import pytest
import torch
from mindspore import nn, ops
from small_nets import TOKENS, Original, Port, dense, linear
from torch import nn as tn

from ms_pt_compare import compare


def create_port_path(rate=0.2, axis_count=1, is_rescaled=True):
    def drop_samples(self, x):
        mask = (ops.rand((*x.shape[:axis_count], *(1,) * (x.ndim - axis_count))) >= rate).float()
        return x * mask / (1 - rate * is_rescaled) if self.training else x

    return Port(drop_samples)


def compare_branches(port_layer, original_layer, **options):
    def add_branch(self, x):
        return x + self.drop(self.fc(x))

    port, original = (
        Port(add_branch, drop=port_layer, **dense("fc")),
        Original(add_branch, drop=original_layer, **linear("fc")),
    )
    return compare(port, original, TOKENS, **options)


def create_original_path():
    return Original(lambda self, x: x * (torch.rand(len(x), 1, 1) >= 0.2) / 0.8 if self.training else x)


@pytest.mark.parametrize(
    ("create_layer", "cause"),
    [
        (lambda: create_port_path(rate=0.21), "drops 21% in training, and PyTorch 20%"),
        (lambda: create_port_path(axis_count=3), "by element in training, and PyTorch by sample"),
        (lambda: nn.Dropout(p=0.2), "by element in training, and PyTorch by sample"),
        (lambda: create_port_path(is_rescaled=False), "by 1 in training, and PyTorch by 1.25"),
        (nn.Identity, "20% is missing"),
    ],
)
def test_a_handwritten_layer_is_measured(create_layer, cause):
    (fault,) = compare_branches(create_layer(), create_original_path()).faults
    assert cause in fault.cause
    assert fault.training_only


def test_an_equivalent_layer_matches_in_training():
    assert compare_branches(create_port_path(), create_original_path(), train=True).verdict == "match"


def test_dropout_that_only_training_calls_is_compared():
    port = Port(lambda s, x: s.inner(x) if s.training else x, inner=nn.Dropout(p=0.5))
    original = Original(lambda s, x: tn.functional.dropout(x, 0.1) if s.training else x)
    (fault,) = compare_branches(port, original).faults
    assert "drops 50% in training, and PyTorch 10%" in fault.cause
