"""Pairing across other names and orders, and faults in how layers are joined."""

import pytest
import torch
from mindspore import nn, ops
from small_nets import (
    IMAGE,
    TOKENS,
    WIDTH,
    Original,
    Port,
    dense,
    get_only_fault,
    linear,
    list_fault_paths,
    parameter,
    stack,
    wrap_layers,
)
from torch import nn as tn

from ms_pt_compare import assert_match, compare


def test_two_layers_in_each_others_position():
    port = Port(lambda s, x: s.last(s.first(ops.relu(s.second(x)))), **dense("first", "second", "last"))
    original = Original(lambda s, x: s.last(s.second(s.first(x).relu())), **linear("first", "second", "last"))
    result = compare(port, original, TOKENS)
    assert [(fault.kind, fault.ms_layer, fault.pt_layer) for fault in result.faults] == [
        ("swapped", name, name) for name in ("second", "first")
    ]


def branch(layers, sequential, layer):
    return sequential(layer(WIDTH, WIDTH), layers.ReLU(), layer(WIDTH, WIDTH))


def test_equal_branches_with_other_names_in_another_order():
    def backwards(s, x):
        second = s.p(x)
        return s.z(s.q(x) - 2 * second)

    port = Port(
        backwards,
        p=branch(nn, nn.SequentialCell, nn.Dense),
        q=branch(nn, nn.SequentialCell, nn.Dense),
        **dense("z"),
    )
    parts = {name: branch(tn, tn.Sequential, tn.Linear) for name in ("left", "right")}
    result = assert_match(
        port, Original(lambda s, x: s.head(s.left(x) - 2 * s.right(x)), **parts, **linear("head")), TOKENS
    )
    assert result.weights["p.2.weight"] == ["right.2.weight"]


def test_a_shortcut_that_is_called_first():
    def shortcut_first(s, x):
        return s.n0(s.c0(x)) + s.n2(s.c2(ops.relu(s.n1(s.c1(x)))))

    port = Port(
        shortcut_first,
        **{f"c{n}": nn.Conv2d(4, 4, 1) for n in range(3)},
        **{f"n{n}": nn.BatchNorm2d(4) for n in range(3)},
    )

    def unit():
        return tn.Sequential(tn.Conv2d(4, 4, 1, bias=False), tn.BatchNorm2d(4))

    assert_match(
        port, Original(lambda s, x: s.b(s.a(x).relu()) + s.down(x), a=unit(), b=unit(), down=unit()), IMAGE
    )


def flat(s, x, skip=None, halve=None):
    for number, layer in enumerate(s.layers):
        x = layer(x) if number == skip else x + layer(x) * (0.5 if number == halve else 1)
    return x


@pytest.mark.parametrize(
    ("faults", "count"),
    [({"skip": 2}, 1), ({"halve": 2}, 1), ({"skip": 2, "halve": 3}, 2), ({"halve": 1, "skip": 9}, 2)],
)
def test_nothing_downstream_is_reported_in_a_flat_residual_net(faults, count):
    port = Port(
        lambda s, x: flat(s, x, **faults), layers=nn.CellList([nn.Dense(WIDTH, WIDTH) for _ in range(12)])
    )
    original = Original(flat, layers=tn.ModuleList(tn.Linear(WIDTH, WIDTH) for _ in range(12)))
    result = compare(port, original, TOKENS)
    assert get_only_fault(result, "").evidence.count("at the") == count
    assert {row.status for row in result.layers[:-1]} == {"ok"}


def test_a_wrong_value_that_bypasses_every_layer_is_one_fault():
    def code(s, x, shift):
        x = x + shift
        for layer in s.layers:
            x = x + layer(x * 2)
        return x

    port = Port(lambda s, x: code(s, x, 1), layers=nn.CellList([nn.Dense(WIDTH, WIDTH) for _ in range(10)]))
    original = Original(
        lambda s, x: code(s, x, 2), layers=tn.ModuleList(tn.Linear(WIDTH, WIDTH) for _ in range(10))
    )
    get_only_fault(compare(port, original, TOKENS), "")


@pytest.mark.parametrize("left_out", [1, 2, 4, 6])
def test_a_missing_or_extra_layer_is_named(left_out):
    whole = ["conv", "bn", "relu", "conv", "bn", "relu", "drop", "conv"]
    part = whole[:left_out] + whole[left_out + 1 :]
    missing = get_only_fault(compare(stack(*part)[0], stack(*whole)[1], IMAGE), f"pt:{left_out}")
    extra = get_only_fault(compare(stack(*whole)[0], stack(*part)[1], IMAGE), str(left_out))
    assert (missing.kind, extra.kind, extra.pt_layer) == ("missing-layer", "extra-layer", None)
    assert missing.confirmed == extra.confirmed == (whole[left_out] != "drop")


def test_a_dropout_that_is_called_in_training_only_is_not_missing():
    class Guarded(nn.Cell):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout(p=0.2)

        def construct(self, x):
            return self.drop(x) if self.training else x

    for train in (False, True):
        assert wrap_layers(Guarded(), tn.Sequential(tn.Dropout(0.2)), train=train)


def test_a_layer_that_is_defined_and_never_called():
    port = Port(lambda s, x: s.c(ops.relu(s.a(x))), **dense("a", "b", "c"))
    original = Original(lambda s, x: s.c(s.b(s.a(x)).relu()), **linear("a", "b", "c"))
    assert "never calls" in get_only_fault(compare(port, original, TOKENS), "b").cause


def test_it_continues_after_changes_of_shape():
    port = nn.SequentialCell(
        nn.MaxPool2d(2), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Dense(16, 8), nn.LeakyReLU(), nn.Dense(8, 2)
    )
    original = tn.Sequential(
        tn.MaxPool2d(2),
        tn.Conv2d(4, 4, 3, bias=False),
        tn.Flatten(),
        tn.Linear(16, 8),
        tn.LeakyReLU(),
        tn.Linear(8, 2),
    )
    result = compare(port, original, IMAGE)
    assert [(fault.ms_layer, fault.confirmed) for fault in result.faults] == [
        ("0", True),
        ("1", True),
        ("4", True),
    ]
    assert result.fixed_output_error.relative < 1e-5


def test_an_exception_in_the_port_is_a_fault_and_the_rest_is_checked():
    port = nn.SequentialCell(Port(lambda s, x: s.fc(x).reshape(x.size(0), 5, -1), **dense("fc")), nn.GELU())
    result = compare(port, tn.Sequential(Original(lambda s, x: s.fc(x), **linear("fc")), tn.GELU()), TOKENS)
    assert list_fault_paths(result) == ["0", "1"]
    assert "x.size(0)" in result.faults[0].ms_source.code


def test_the_wrong_tensor_for_a_layer():
    port = Port(lambda s, x: s.c(s.a(x)) + s.b(x), **dense("a", "b", "c"))
    original = Original(lambda s, x: s.c(h := s.a(x)) + s.b(h), **linear("a", "b", "c"))
    get_only_fault(compare(port, original, TOKENS), "")


def test_a_scale_that_is_applied_earlier():
    port = Port(lambda s, x: s.b(s.a(x * 0.25)), **dense("a", has_bias=False), **dense("b"))
    result = assert_match(
        port, Original(lambda s, x: s.b(s.a(x) * 0.25), **linear("a", bias=False), **linear("b")), TOKENS
    )
    assert result.layers[0].status == "equivalent"


def test_a_scale_that_a_norm_hides_and_a_skip_connection_does_not():
    def block(cell, norm, layer):
        return cell(lambda s, x: x + s.fc(s.norm(x)), norm=norm, **layer("fc"))

    port = Port(lambda s, x: s.block(x), block=block(Port, nn.LayerNorm((WIDTH,), epsilon=1e-9), dense))
    original = Original(lambda s, x: s.block(x * 3), block=block(Original, tn.LayerNorm(WIDTH, 1e-9), linear))
    assert "omits PyTorch's mul" in get_only_fault(compare(port, original, TOKENS), "").cause


def test_another_inner_layout():
    def channels_last(s, x):
        return s.fc(s.act(s.norm(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)

    def channels_first(s, x):
        return s.conv(s.act(s.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)))

    original = Original(channels_first, norm=tn.LayerNorm(4), act=tn.GELU(), conv=tn.Conv2d(4, 4, 1))
    for approximate, faults in ((False, []), (True, ["act"])):
        port = Port(
            channels_last, norm=nn.LayerNorm((4,), epsilon=1e-5), act=nn.GELU(approximate), fc=nn.Dense(4, 4)
        )
        assert list_fault_paths(compare(port, original, (2, 4, 4, 4))) == faults


def test_a_transposition_that_is_left_out():
    port = Port(lambda s, x: s.b(s.a(x)), **dense("a", "b"))
    get_only_fault(compare(port, Original(lambda s, x: s.b(s.a(x).mT), **linear("a", "b")), (2, 8, 8)), "")


def test_a_deep_net_of_tanh_layers_matches():
    port = nn.SequentialCell([layer for _ in range(150) for layer in (nn.Dense(16, 16), nn.Tanh())])
    assert_match(
        port, tn.Sequential(*(layer for _ in range(150) for layer in (tn.Linear(16, 16), tn.Tanh()))), (4, 16)
    )


def test_a_whole_block_that_is_missing_or_extra_is_one_finding():
    def nets(depth):
        port = [Port(lambda s, x: x + s.b(s.a(x).tanh()), **dense("a", "b")) for _ in range(depth)]
        original = [
            Original(lambda s, x: x + s.two(s.one(x).tanh()), **linear("one", "two")) for _ in range(depth)
        ]
        return nn.SequentialCell(*port, nn.Dense(WIDTH, 2)), tn.Sequential(*original, tn.Linear(WIDTH, 2))

    get_only_fault(compare(nets(2)[0], nets(3)[1], TOKENS), "pt:2")
    assert get_only_fault(compare(nets(3)[0], nets(2)[1], TOKENS), "2").confirmed


def test_branches_in_another_order_beside_a_fault():
    def branch(sequential, conv, *sizes):
        return sequential(*(conv(size) for size in (1, *sizes)))

    def target(size):
        return nn.Conv2d(4, 4, size)

    def reference(size):
        return tn.Conv2d(4, 4, size, padding="same", bias=False)

    sizes = [(3,), (5, 3), ()]
    port = Port(
        lambda s, x: s.r(x) * 3 + s.q(x) * 2 + s.p(x) * 2,
        **{name: branch(nn.SequentialCell, target, *rest) for name, rest in zip("pqr", sizes, strict=True)},
    )
    original = Original(
        lambda s, x: s.a(x) + s.b(x) * 2 + s.c(x) * 3,
        **{name: branch(tn.Sequential, reference, *rest) for name, rest in zip("abc", sizes, strict=True)},
    )
    result = compare(port, original, IMAGE)
    get_only_fault(result, "")
    assert [result.weights[f"{name}.0.weight"] for name in "pqr"] == [[f"{name}.0.weight"] for name in "abc"]


@pytest.mark.parametrize(("restores_order", "verdict"), [(True, "match"), (False, "mismatch")])
def test_tokens_may_pass_through_a_layer_in_another_order(restores_order, verdict):
    """As in a mixture of experts whose sort breaks ties differently, and which also passes a count."""

    def route_tokens(s, x, step, restores_order=True):
        scaled = s.router(x) * 2
        order = list(range(len(x)))[::step]
        output = s.experts(scaled[order], (scaled > 1e9).sum())
        return output[order] if restores_order else output

    def apply_weight(s, x, count):
        return x @ s.weight + count

    port = Port(
        lambda s, x: route_tokens(s, x, -1, restores_order),
        experts=Port(apply_weight, weight=parameter(WIDTH, 3)),
        **dense("router"),
    )
    original = Original(
        lambda s, x: route_tokens(s, x, 1),
        experts=Original(apply_weight, weight=tn.Parameter(torch.randn(WIDTH, 3))),
        **linear("router"),
    )
    assert compare(port, original, (6, WIDTH)).verdict == verdict
