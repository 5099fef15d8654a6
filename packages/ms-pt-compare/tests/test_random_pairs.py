"""Random nets that are right, and copies of them with one fault."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mindspore import nn, ops
from small_nets import IMAGE, Original, Port, get_only_fault
from torch import nn as tn

from ms_pt_compare import assert_match, compare

# name: (the original, its right port, a wrong port)
LAYERS = {
    "conv": (
        lambda: tn.Conv2d(4, 4, 3, padding=1),
        lambda: nn.Conv2d(4, 4, 3, has_bias=True),
        lambda: nn.Conv2d(4, 4, 3),
    ),
    "valid": (
        lambda: tn.Conv2d(4, 4, 1, bias=False),
        lambda: nn.Conv2d(4, 4, 1),
        lambda: nn.Conv2d(4, 4, 1, 2),
    ),
    "dense": (lambda: tn.Linear(8, 8), lambda: nn.Dense(8, 8), lambda: nn.Dense(8, 8, has_bias=False)),
    "batch": (lambda: tn.BatchNorm2d(4), lambda: nn.BatchNorm2d(4), lambda: nn.BatchNorm2d(4, momentum=0.1)),
    "group": (lambda: tn.GroupNorm(2, 4), lambda: nn.GroupNorm(2, 4), lambda: nn.GroupNorm(4, 4)),
    "layer": (lambda: tn.LayerNorm(8), lambda: nn.LayerNorm((8,), epsilon=1e-5), lambda: nn.LayerNorm((8,))),
    "gelu": (tn.GELU, lambda: nn.GELU(False), nn.GELU),
    "leaky": (tn.LeakyReLU, lambda: nn.LeakyReLU(0.01), nn.LeakyReLU),
    "tanh": (tn.Tanh, nn.Tanh, nn.Sigmoid),
    "pool": (
        lambda: tn.AvgPool2d(3, 1, 1),
        lambda: nn.AvgPool2d(3, 1, "pad", 1),
        lambda: nn.AvgPool2d(3, 1, "same"),
    ),
}
BLOCK = st.tuples(
    st.sampled_from(["conv", "dense", "valid"]),
    st.lists(st.sampled_from(list(LAYERS)), max_size=3),
    st.booleans(),
)


def original(blocks):
    def block(first, rest, is_residual):
        body = tn.Sequential(*(LAYERS[name][0]() for name in (first, *rest)))
        return Original(
            lambda s, x: s.act(s.body(x) + x if is_residual else s.body(x)), body=body, act=tn.SiLU()
        )

    return tn.Sequential(*(block(*parts) for parts in blocks))


def port(blocks, name, wrong=None):
    """`wrong` is a block's number and a layer's, or None in place of that for a fault in the block's code."""

    def block(number, first, rest, is_residual):
        body = nn.SequentialCell(
            [LAYERS[kind][1 + (wrong == (number, n))]() for n, kind in enumerate((first, *rest))]
        )
        adds = is_residual != (wrong == (number, None))
        return Port(
            lambda s, x: ops.silu(getattr(s, name)(x) + x if adds else getattr(s, name)(x)), **{name: body}
        )

    return nn.SequentialCell([block(number, *parts) for number, parts in enumerate(blocks)])


@settings(max_examples=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(BLOCK, min_size=1, max_size=4), st.sampled_from(["body", "branch"]), st.data())
def test_a_right_pair_matches_and_one_fault_is_found_where_it_is(blocks, name, data):
    assert_match(port(blocks, name), original(blocks), IMAGE)
    number = data.draw(st.integers(0, len(blocks) - 1))
    layer = data.draw(st.sampled_from([*range(len(blocks[number][1]) + 1), None]))
    result = compare(port(blocks, name, (number, layer)), original(blocks), IMAGE)
    fault = get_only_fault(result, str(number) if layer is None else f"{number}.{name}.{layer}")
    assert fault.confirmed == (layer is not None)
