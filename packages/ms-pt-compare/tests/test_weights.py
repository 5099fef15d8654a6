"""Shared, loose and unused weights, and the pairing file."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn
from small_nets import (
    TOKENS,
    WIDTH,
    Original,
    Port,
    dense,
    get_only_fault,
    linear,
    list_fault_paths,
    parameter,
    wrap_layers,
)
from torch import nn as tn
from torch.nn import functional as tf

from ms_pt_compare import assert_match, compare


def test_shared_layers_and_tied_weights():
    def code(s, ids):
        return s.head(s.fc(s.fc(s.table(ids)).tanh()))

    original = Original(
        code, table=tn.Embedding(11, WIDTH), **linear("fc"), **linear("head", rows=11, bias=False)
    )
    original.head.weight = original.table.weight
    port = Port(code, table=nn.Embedding(11, WIDTH), **dense("fc"), **dense("head", rows=11, has_bias=False))
    assert get_only_fault(compare(port, original, [3, 9], input_dtype="int64"), "head").training_only
    port.head.weight = port.table.embedding_table
    assert_match(port, original, [3, 9], input_dtype="int64")


def test_one_layer_where_pytorch_has_two():
    port = Port(lambda s, x: s.a(s.a(x).tanh()), **dense("a"))
    assert (
        get_only_fault(
            compare(port, Original(lambda s, x: s.b(s.a(x).tanh()), **linear("a", "b")), TOKENS), "a"
        ).kind
        == "shared"
    )


def test_weights_that_a_cell_uses_by_itself():
    def code(s, x):
        return ((x + s.place) @ s.first * s.up + s.down) @ s.second

    port = Port(
        code,
        **{
            name: parameter(*shape)
            for name, shape in {
                "down": [8],
                "up": [8],
                "place": [1, 5, 8],
                "first": [8, 8],
                "second": [8, 3],
            }.items()
        },
    )
    parts = {"pos": [5, 8], "w1": [8, 8], "gain": [8], "offset": [8], "w2": [3, 8]}
    original = Original(
        lambda s, x: tf.linear(tf.linear(x + s.pos, s.w1) * s.gain + s.offset, s.w2),
        **{name: tn.Parameter(torch.zeros(shape)) for name, shape in parts.items()},
    )
    pairing = {"weights": {"up": "gain", "down": "offset"}, "transposed": {"first": "w1"}}
    assert_match(port, original, TOKENS, pairing=pairing)


@pytest.mark.parametrize(("name", "faults"), [("kernel", []), ("weight", [""])])
def test_a_square_weight_may_be_stored_transposed_under_another_name(name, faults):
    port = Port(lambda s, x: x @ getattr(s, name), **{name: parameter(8, 8)})
    original = Original(lambda s, x: tf.linear(x, s.weight), weight=tn.Parameter(torch.zeros(8, 8)))
    assert list_fault_paths(compare(port, original, TOKENS)) == faults


def test_the_data_pairs_two_loose_weights_of_one_shape():
    port = Port(lambda s, x: x * s.up + s.down, down=parameter(8), up=parameter(8))
    original = Original(
        lambda s, x: x * s.gain + s.offset,
        gain=tn.Parameter(torch.ones(8)),
        offset=tn.Parameter(torch.zeros(8)),
    )
    assert assert_match(port, original, TOKENS).weights == {"up": ["gain"], "down": ["offset"]}


def test_a_hand_written_norm_has_its_eps_probed():
    def code(s, x):
        return x * ((x * x).mean(-1, True) + s.eps).rsqrt() * s.weight

    fault = get_only_fault(
        wrap_layers(
            Port(code, eps=1e-6, weight=parameter(8)),
            Original(code, eps=1e-5, weight=tn.Parameter(torch.ones(8))),
            TOKENS,
        ),
        "part",
    )
    assert (fault.fix, fault.confirmed) == ("self.eps = 1e-5", True)


def test_a_table_that_the_port_computes_is_not_overwritten():
    def nets(base):
        table = np.sin(np.arange(40, dtype=np.float32) / base).reshape(5, 8)
        original = Original(lambda s, x: x + s.table)
        original.register_buffer("table", torch.tensor(table))
        return Port(lambda s, x: x + s.table, table=ms.Parameter(table, requires_grad=False)), original

    assert_match(*nets(10), TOKENS)
    get_only_fault(compare(nets(9)[0], nets(10)[1], TOKENS), "")


def test_an_unused_weight_without_a_partner_is_never_a_match():
    nets = (
        Port(lambda s, x: s.fc(x), **dense("fc")),
        Original(lambda s, x: s.fc(x), **linear("fc"), **linear("aux", rows=3)),
    )
    assert compare(*nets, TOKENS).verdict == "inconclusive"
    assert_match(*nets, TOKENS, pairing={"unused": ["aux"]})


def test_weights_of_all_ones():
    port = nn.SequentialCell(nn.Flatten(), nn.Dense(256, 64), nn.ReLU(), nn.Dense(64, 8), nn.LeakyReLU())
    original = tn.Sequential(tn.Flatten(), tn.Linear(256, 64), tn.ReLU(), tn.Linear(64, 8), tn.LeakyReLU(0.2))
    assert "hide" in assert_match(port, original, (8, 4, 8, 8), init="ones").findings[0].cause


@pytest.mark.parametrize("normalize", [tn.utils.weight_norm, tn.utils.parametrizations.weight_norm])
def test_weight_norm_may_be_folded(normalize):
    assert_match(nn.Dense(8, 4), normalize(tn.Linear(8, 4)), (2, 8))


def test_a_fused_layer_pairs_with_a_query_that_sees_one_token():
    def construct(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        return query[:, :1] @ key.swapaxes(1, 2) @ value

    def forward(self, x):
        return self.q(x[:, 0])[:, None] @ self.k(x).mT @ self.v(x)

    assert_match(Port(construct, qkv=nn.Dense(8, 24)), Original(forward, **linear(*"qkv")), (2, 5, 8))
