"""Attention in its fused, separate and built-in spellings."""

import pytest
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

from ms_pt_compare import assert_match, compare
from tierkit.errors import InputError


def attend(q, k, v, scale=0.5, axis=-1, merge=True):
    """Two heads, in either framework."""
    q, k, v = (part.reshape(2, 5, 2, 4).swapaxes(1, 2) for part in (q, k, v))
    mixed = (q @ k.swapaxes(2, 3) * scale).softmax(axis) @ v
    return (mixed.swapaxes(1, 2) if merge else mixed).reshape(TOKENS)


def create_fused_original():
    return Original(
        lambda s, x: s.out(attend(*s.qkv(x).chunk(3, -1))), **linear("qkv", rows=3 * WIDTH), **linear("out")
    )


def create_separate_original():
    return Original(lambda s, x: s.out(attend(s.q(x), s.k(x), s.v(x))), **linear("q", "k", "v", "out"))


def create_builtin_original():
    return Original(lambda s, x: s.mha(x, x, x)[0], mha=tn.MultiheadAttention(WIDTH, 2, batch_first=True))


def attend_in_reverse_order(s, x):
    v, k, q = s.a(x), s.b(x), s.c(x)
    return s.d(attend(q, k, v))


def attend_with_packed_weights(s, x):
    """PyTorch's weight names in a custom cell, which never calls its `out_proj`."""
    mixed = attend(*(x @ s.in_proj_weight.T + s.in_proj_bias).chunk(3, -1))
    return mixed @ s.out_proj.weight.T + s.out_proj.bias


ATTENTION_PORTS = {
    "packed": lambda: Port(
        lambda s, x: s.mha(x),
        mha=Port(
            attend_with_packed_weights,
            in_proj_weight=parameter(3 * WIDTH, WIDTH),
            in_proj_bias=parameter(3 * WIDTH),
            **dense("out_proj"),
        ),
    ),
    "fused": lambda: Port(
        lambda s, x: s.o(attend(*s.w(x).chunk(3, -1))), **dense("w", rows=3 * WIDTH), **dense("o")
    ),
    "named": lambda: Port(
        lambda s, x: s.o(attend(v=s.value(x), q=s.query(x), k=s.key(x))),
        **dense("o", "key", "value", "query"),
    ),
    "unnamed": lambda: Port(attend_in_reverse_order, **dense("a", "b", "c", "d")),
    "built in": lambda: Port(
        lambda s, x: s.att(x, x, x)[0], att=nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    ),
    "sequence first": lambda: Port(
        lambda s, x: s.att(*[x.swapaxes(0, 1)] * 3)[0].swapaxes(0, 1), att=nn.MultiheadAttention(WIDTH, 2)
    ),
}


@pytest.mark.parametrize(
    "original", [create_fused_original, create_separate_original, create_builtin_original]
)
@pytest.mark.parametrize("port", ATTENTION_PORTS)
def test_every_spelling_of_attention_pairs_with_every_other(port, original):
    covered = assert_match(ATTENTION_PORTS[port](), original(), TOKENS).coverage
    assert (covered.ms_weights_paired, covered.pt_weights_paired) == (covered.ms_weights, covered.pt_weights)


@pytest.mark.parametrize(
    "original", [create_fused_original, create_separate_original, create_builtin_original]
)
@pytest.mark.parametrize("fault", [{"scale": 0.125}, {"axis": -2}, {"merge": False}])
def test_a_fault_inside_attention_is_placed_in_its_cell(fault, original):
    port = Port(lambda s, x: s.out(attend(s.q(x), s.k(x), s.v(x), **fault)), **dense("q", "k", "v", "out"))
    get_only_fault(wrap_layers(port, original(), TOKENS), "part")


def test_key_and_value_in_each_others_position():
    port = Port(lambda s, x: s.out(attend(s.q(x), s.v(x), s.k(x))), **dense("q", "k", "v", "out"))
    assert list_fault_paths(compare(port, create_separate_original(), TOKENS)) == ["k", "v"]
    assert {fault.kind for fault in compare(port, create_fused_original(), TOKENS).faults} == {"swapped"}


def test_a_pairing_file_names_the_nearest_layer():
    with pytest.raises(InputError, match="did you mean 'qkv'"):
        compare(ATTENTION_PORTS["fused"](), create_fused_original(), TOKENS, pairing={"layers": {"w": "qvk"}})
