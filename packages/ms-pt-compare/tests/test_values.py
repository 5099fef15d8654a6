"""Masks, token ids, and outputs that are nested or show nothing."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from small_nets import (
    IMAGE,
    TOKENS,
    Original,
    Port,
    dense,
    get_only_fault,
    linear,
    list_fault_paths,
    wrap_layers,
)
from torch import nn as tn

from ms_pt_compare import assert_match, compare


def test_a_huge_mask_does_not_drown_a_fault():
    mask = np.triu(np.full((8, 8), -1e9, np.float32), 1)
    get_only_fault(
        wrap_layers(lambda x: x * 1.01 + ms.Tensor(mask), lambda x: x + torch.tensor(mask)), "part"
    )


def test_masks_of_other_values_are_alike_and_hide_no_fault():
    hidden = np.triu(np.ones((8, 8), bool), 1)
    original = Original(
        lambda s, x: s.softmax(x.masked_fill(torch.tensor(hidden), -torch.inf)), softmax=tn.Softmax(-1)
    )
    for scale, faults in ((1, []), (0.9, [""])):
        mask = ms.Tensor(np.float32(hidden * -1e9))
        port = Port(lambda s, x, scale=scale, mask=mask: s.softmax(x * scale + mask), softmax=nn.Softmax())
        assert list_fault_paths(compare(port, original, IMAGE)) == faults


def test_an_argmax_does_not_hide_a_fault():
    port = Port(lambda s, x: s.act(s.fc(x)).argmax(-1), act=nn.ReLU(), **dense("fc"))
    get_only_fault(
        compare(
            port, Original(lambda s, x: s.act(s.fc(x)).argmax(-1), act=tn.SiLU(), **linear("fc")), TOKENS
        ),
        "act",
    )


@pytest.mark.parametrize(
    ("code", "word"),
    [
        (lambda x: x * 0, "zeros"),
        (lambda x: x * 0 + 3, "constant"),
        (lambda x: x * 0 / 0, "NaN"),
        (lambda x: (x * x + 1) / 0, "infinite"),
        (lambda x: x[:0], "empty"),
    ],
)
def test_outputs_that_show_nothing(code, word):
    result = wrap_layers(code, code)
    assert result.verdict == "inconclusive"
    assert word in result.findings[0].cause


def test_a_random_original_is_inconclusive():
    result = wrap_layers(lambda x: x + ops.randn(x.shape), lambda x: x + torch.randn_like(x))
    assert (result.verdict, result.findings[0].kind) == ("inconclusive", "random")


def test_nested_outputs_are_compared_by_position():
    def original(x):
        return {"a": x + 1, "b": (x * 2, [x * 3], None), "n": 3}

    assert wrap_layers(lambda x: {"n": 3, "b": (x * 2, [x * 3], None), "a": x + 1}, original)
    assert (
        wrap_layers(lambda x: {"n": 3, "b": (x * 2, [x * 4], None), "a": x + 1}, original).verdict
        == "mismatch"
    )
    assert (
        wrap_layers(lambda x: {"n": 4, "b": (x * 2, [x * 3], None), "a": x + 1}, original).verdict
        == "mismatch"
    )
    assert wrap_layers(lambda x: x + 1, original).verdict == "mismatch"


def test_token_ids_fill_their_own_tables_and_masks_stay_masks():
    observed = []

    def code(s, words, kinds, mask):
        observed[:] = [int(part.max()) for part in (words, kinds, mask)]
        return (s.words(words) + s.kinds(kinds)) * mask[..., None]

    port = Port(code, words=nn.Embedding(50, 4), kinds=nn.Embedding(3, 4))
    assert_match(
        port,
        Original(code, words=tn.Embedding(50, 4), kinds=tn.Embedding(3, 4)),
        [[8, 64]] * 3,
        input_dtype="int64",
    )
    assert observed == [49, 2, 1]


def test_an_array_among_the_outputs_counts():
    assert wrap_layers(lambda x: (x, x.asnumpy() * 2), lambda x: (x, x.numpy() * 2))
    assert wrap_layers(lambda x: (x, x.asnumpy() * 3), lambda x: (x, x.numpy() * 2)).verdict == "mismatch"
