"""Faults that the given input hides, and correct ports that look suspicious."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from small_nets import IMAGE, TOKENS, WIDTH, Original, Port, dense, linear, wrap_layers
from torch import nn as tn

from ms_pt_compare import assert_match, compare, record


def compare_functions(port, original, shape=TOKENS, **options):
    """With a second input the function is not probed, so only a scenario can show a hidden fault."""
    return compare(
        Port(lambda _, x, __: port(x)), Original(lambda _, x, __: original(x)), [shape, shape], **options
    )


def mask_far_positions(arange, limit):
    def apply_mask(x):
        positions = arange(x.shape[1])
        return x.masked_fill((positions >= limit)[:, None], 0.0)

    return apply_mask


# A wrong port, the reference, the input shapes and dtypes, and the scenario that shows the fault.
HIDDEN_FAULTS = {
    "batch of one": (lambda x: x[:, :1].squeeze(), lambda x: x[:, 0], TOKENS, None, "[1, 5, 8]"),
    "width as height": (lambda x: x / x.shape[2], lambda x: x / x.shape[3], IMAGE, None, "9, 13]"),
    "long sequence": (lambda x: x * 1, mask_far_positions(torch.arange, 40), TOKENS, None, "60, 8]"),
    "large values": (lambda x: x * 2, lambda x: x.clamp(-20, 20) * 2, TOKENS, None, "times 100"),
    "small values": (
        lambda x: x / (x * x + 1e-9).sqrt(),
        lambda x: x / (x * x + 1e-7).sqrt(),
        (2, 3),
        None,
        "times 0.001",
    ),
    "timestep": (lambda t: t.float(), lambda t: t.float() ** 2, (8,), "int64", "integers up to"),
    "threshold": (lambda x: x * (x > 0.5), lambda x: x * (x >= 0.5), TOKENS, None, "contain 0.5"),
    "ignored label": (lambda t: t.float() + 1, lambda t: (t != -100) * (t + 1.0), (8,), "int64", "-100"),
}


@pytest.mark.parametrize("name", HIDDEN_FAULTS)
def test_a_scenario_shows_a_hidden_fault(name):
    port, original, shape, dtype, scenario = HIDDEN_FAULTS[name]
    result = compare_functions(port, original, shape, input_dtype=dtype)
    assert result.verdict == "mismatch", result
    assert scenario in result.faults[0].scenario


def test_the_stored_input_shows_the_fault_and_a_recording_holds_it(tmp_path):
    port, original = Port(lambda _, x: x * 2), Original(lambda _, x: x.clamp(-99, 99) * 2)
    result = compare(port, reference=record(original, tmp_path / "reference.zip", TOKENS), out_path=tmp_path)
    (fault,) = compare(port, original, inputs=f"{result.folder}/{result.faults[0].input_file}").faults
    assert fault.scenario is None


def test_a_port_that_only_rejects_other_shapes_gets_a_note():
    result = assert_match(Port(lambda _, x: x.reshape(2, 40)), Original(lambda _, x: x.flatten(1)), TOKENS)
    assert "it was not checked on float32[1, 5, 8]" in result.findings[0].cause


@pytest.mark.parametrize("is_written_back", [True, False])
def test_state_must_be_written_back(is_written_back):
    def construct(self, x):
        output = x + self.memory
        self.memory = output if is_written_back else 0
        return output

    def forward(self, x):
        self.memory = x + self.memory
        return self.memory

    result = compare(Port(construct, memory=0), Original(forward, memory=0), TOKENS)
    assert [fault.scenario for fault in result.faults] == ["a second call on other values"] * (
        not is_written_back
    )


@pytest.mark.parametrize("expert_count", [8, 7])
def test_every_expert_gets_tokens(expert_count):
    def route_tokens(count):
        def call_experts(self, x):
            choices = self.gate(x).argmax(-1)
            used_indices = [index for index in range(count) if (choices == index).any()]
            return sum((self.experts[i](x) * (choices == i)[:, None] for i in used_indices), x)

        return call_experts

    port = Port(
        route_tokens(expert_count), **dense("gate"), experts=nn.CellList([*dense(*"abcdefgh").values()])
    )
    original = Original(
        route_tokens(8), **linear("gate"), experts=tn.ModuleList(linear(*"abcdefgh").values())
    )
    assert compare(port, original, (3, WIDTH)).verdict == ("match" if expert_count == 8 else "mismatch")


@pytest.mark.parametrize(("padding", "verdict"), [(1, "match"), (0, "mismatch")])
def test_a_layer_that_no_input_reaches_is_compared_alone(padding, verdict):
    port = Port(lambda _, x: x + 1, unused=nn.Conv2d(4, 4, 3, 1, "pad", padding, has_bias=True))
    result = compare(port, Original(lambda _, x: x + 1, unused=tn.Conv2d(4, 4, 3, 1, 1)), IMAGE)
    assert (result.verdict, result.coverage.pt_layers) == (verdict, 2)


def test_an_unreached_layer_that_cannot_run_alone_rules_out_a_match():
    port = Port(lambda _, x: x + 1, head=Port(lambda s, x, y: s.fc(x) + y, **dense("fc")))
    original = Original(lambda _, x: x + 1, head=Original(lambda s, x, y: s.fc(x) + y, **linear("fc")))
    result = compare(port, original, TOKENS)
    assert (result.verdict, result.findings[0].pt_layer) == ("inconclusive", "head")
    assert_match(port, original, TOKENS, pairing={"unused": ["head"]})


def test_unexecuted_lines_are_listed():
    class Target(nn.Cell):
        def construct(self, x, mask=None):
            if mask is not None:
                x = x * mask
            if x.ndim > 3:
                raise ValueError("too many axes")
            return x + 1

    result = assert_match(Target(), Original(lambda _, x: x + 1), TOKENS)
    assert [line.code for line in result.coverage.unexecuted_lines] == ["x = x * mask"]
    assert "Not executed, so not checked" in str(result)


@pytest.mark.parametrize(
    ("port", "original", "verdict"),
    [
        (lambda x: (x > 0).float(), lambda x: x > 0, "mismatch"),
        (lambda x: ops.argmax(x, 1).int(), lambda x: x.argmax(1), "match"),
        (lambda x: (x, "cat"), lambda x: (x, "dog"), "mismatch"),
        (lambda x: (x, x[:0]), lambda x: (x, x[:0]), "inconclusive"),
    ],
)
def test_dtypes_strings_and_empty_outputs(port, original, verdict):
    assert wrap_layers(port, original).verdict == verdict


def test_pytorchs_own_rounding_is_no_fault():
    def compute_exactly(x):
        return ms.Tensor((x.asnumpy().astype(np.float64) + 3000 - 3000).astype(np.float32))

    assert compare_functions(compute_exactly, lambda x: x + 3000 - 3000).verdict == "match"
    assert compare_functions(lambda x: x * 1.005, lambda x: x + 3000 - 3000).verdict == "mismatch"


@pytest.mark.parametrize(("factor", "verdict"), [(1 - 1e-6, "match"), (0.7, "mismatch")])
def test_a_logarithm_that_is_truncated_at_an_integer(factor, verdict):
    def construct(_, x):
        logarithms = np.log2(np.arange(1, x.shape[1] + 1))
        return x + 1, ms.Tensor((logarithms * (factor if x.shape[1] > 5 else 1)).astype(np.int64))

    original = Original(lambda _, x: (x + 1, torch.arange(1, x.shape[1] + 1).log2().long()))
    assert compare(Port(construct), original, TOKENS).verdict == verdict
