"""Weights that one side fuses in a way of its own, and a choice of outputs."""

import mindspore as ms
import torch
from mindspore import nn, ops
from small_nets import TOKENS, Original, Port
from torch import nn as tn

from ms_pt_compare import compare


def attend(query, key, value, softmax):
    query, key, value = (item.swapaxes(1, 2) for item in (query, key, value))
    return (softmax(query @ key.swapaxes(2, 3) / 2, -1) @ value).swapaxes(1, 2).reshape(query.shape[0], -1, 8)


def test_a_qkv_that_is_interleaved_by_head_pairs_with_separate_layers():
    def forward(net, x):
        heads = net.qkv(x).reshape(*x.shape[:2], 2, 3, 4)
        return net.out(attend(*heads.unbind(3), torch.softmax))

    def construct(net, x):
        parts = [layer(x).reshape(*x.shape[:2], 2, 4) for layer in (net.q, net.k, net.v)]
        return net.out(attend(*parts, ops.softmax))

    port = Port(construct, **{name: nn.Dense(8, 8) for name in ("q", "k", "v", "out")})
    result = compare(port, Original(forward, qkv=tn.Linear(8, 24), out=tn.Linear(8, 8)), TOKENS)
    assert result, result


def test_a_port_may_be_the_side_that_interleaves():
    def forward(net, x):
        parts = [layer(x).reshape(*x.shape[:2], 2, 4) for layer in (net.q, net.k, net.v)]
        return net.out(attend(*parts, torch.softmax))

    def construct(net, x):
        return net.out(attend(*net.qkv(x).reshape(*x.shape[:2], 2, 3, 4).unbind(3), ops.softmax))

    original = Original(forward, **{name: tn.Linear(8, 8) for name in ("q", "k", "v", "out")})
    result = compare(Port(construct, qkv=nn.Dense(8, 24), out=nn.Dense(8, 8)), original, TOKENS)
    assert result, result


def test_the_pairing_file_splits_a_weight():
    weights = {name: ms.Parameter(ops.zeros((size, 8)), name) for name, size in (("gate", 2), ("up", 4))}
    port = Port(lambda net, x: (x @ net.gate.T).sum(-1, keepdims=True) * (x @ net.up.T), **weights)
    original = Original(
        lambda net, x: (x @ net.both[:2].T).sum(-1, keepdim=True) * (x @ net.both[2:].T),
        both=tn.Parameter(torch.randn(6, 8)),
    )
    result = compare(port, original, TOKENS, pairing={"weights": {"gate": "both[0:2]", "up": "both[2:6]"}})
    assert result, result


def test_outputs_selects_what_is_compared():
    port = Port(lambda net, x: {"logits": net.fc(x), "debug": x * 2}, fc=nn.Dense(8, 3))
    original = Original(lambda net, x: {"debug": x * 3, "logits": net.fc(x)}, fc=tn.Linear(8, 3))
    assert compare(port, original, TOKENS).verdict == "mismatch"
    assert compare(port, original, TOKENS, outputs="logits")
