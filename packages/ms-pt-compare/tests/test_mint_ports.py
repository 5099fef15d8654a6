"""Ports in mint, and the calling conventions of Hugging Face's libraries."""

import argparse
import functools
import json
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint, nn
from safetensors.torch import save_file
from small_nets import TOKENS, WIDTH, Original, Port
from torch import nn as tn
from torch.utils.checkpoint import checkpoint

from ms_pt_compare import assert_match, compare
from ms_pt_compare.backends.mindspore.emulation import creation
from tierkit.errors import InputError, NotCheckedError


def create_mint_pair(eps=1e-5):
    def apply_layers(framework):
        return lambda s, x: framework.nn.functional.gelu(s.norm(x)) + framework.arange(WIDTH)

    return Port(apply_layers(mint), norm=mint.nn.LayerNorm(WIDTH, eps)), Original(
        apply_layers(torch), norm=tn.LayerNorm(WIDTH)
    )


def test_missing_kernels_are_emulated_named_and_restored():
    native = mint.arange, mint.nn.LayerNorm.construct, ms.Tensor.clone
    result = assert_match(*create_mint_pair(), TOKENS, train=True)
    assert {"mint.arange", "mint.nn.functional.layer_norm", "mint.nn.functional.gelu"} <= set(
        result.emulated_operators
    )
    assert "Emulated on CPU" in str(result)
    assert (mint.arange, mint.nn.LayerNorm.construct, ms.Tensor.clone) == native
    assert not ms.get_context("pynative_synchronize")


def test_emulation_hides_no_fault_and_can_be_turned_off():
    assert compare(*create_mint_pair(eps=1e-3), TOKENS).faults[0].ms_layer == "norm"
    assert compare(*create_mint_pair(), TOKENS, no_emulation=True).verdict == "inconclusive"


class Target(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 4)

    def construct(self, input_ids, attention_mask=None, scale=1, past=None):
        return self.embed(input_ids.clip(0, 15 if scale == 1 else 7)) * attention_mask[..., None]


class Reference(tn.Module):
    def __init__(self):
        super().__init__()
        self.embed = tn.Embedding(16, 4)

    def forward(self, input_ids, attention_mask=None, scale=1, past=None):
        return self.embed(input_ids) * attention_mask[..., None]


IDS, MASK = np.arange(10).reshape(2, 5), np.ones((2, 5), np.int64)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "match"), (2, "mismatch")])
def test_keyword_inputs(scale, verdict, tmp_path):
    np.savez(tmp_path / "inputs.npz", attention_mask=MASK, input_ids=IDS)
    for options in (
        {"input_shape": "attention_mask=[2,5], input_ids=[2,5]", "call_args": f"scale={scale}"},
        {"inputs": tmp_path / "inputs.npz", "call_args": f"scale={scale}"},
        {"inputs": {"past": None, "scale": scale, "attention_mask": torch.tensor(MASK), "input_ids": IDS}},
    ):
        assert compare(Target(), Reference(), **options).verdict == verdict, options


@pytest.mark.parametrize(
    ("port", "verdict"),
    [
        (lambda x: (x + 1, ((x * 2,),)), "match"),
        (lambda x: (x + 1,), "match"),
        (lambda x: (x + 1, ((x * 0,),)), "mismatch"),
    ],
)
def test_a_cache_object_pairs_with_a_tuple(port, verdict):
    def forward(_, x):
        return {
            "logits": x + 1,
            "past_key_values": SimpleNamespace(layers=[SimpleNamespace(keys=x * 2, size=5)]),
        }

    assert compare(Port(lambda _, x: port(x)), Original(forward), TOKENS).verdict == verdict


@pytest.mark.parametrize(("step", "verdict"), [(1, "match"), (-1, "mismatch")])
def test_a_stacked_cache_pairs_with_keys_and_values(step, verdict):
    port = Port(lambda _, x: {"logits": x + 1, "past_key_values": (ms.ops.stack([x * 2, x * 3][::step]),)})
    original = Original(lambda _, x: {"logits": x + 1, "past_key_values": ((x * 2, x * 3),)})
    assert compare(port, original, (2, 2, 5, 4)).verdict == verdict


def test_vmap_is_traced():
    original = Original(lambda _, x: x * torch.vmap(lambda index: index > 2)(torch.arange(WIDTH)))
    assert_match(Port(lambda _, x: x * (mint.arange(WIDTH) > 2)), original, TOKENS)


STATE = {"weight": torch.full((2, WIDTH), 0.5), "bias": torch.arange(2.0)}


def convert_checkpoint(path, **options):
    saved = path.with_name("converted.ckpt")
    assert_match(
        nn.Dense(WIDTH, 2), tn.Linear(WIDTH, 2), TOKENS, pt_weights=path, save_ms_weights=saved, **options
    )
    return ms.load_checkpoint(str(saved))["bias"].asnumpy().tolist()


@pytest.mark.parametrize(
    "content",
    [
        {"model": STATE, "args": argparse.Namespace(rate=0.1), "best": np.float64(0.5)},
        {"params_ema": STATE},
        {"n_averaged": torch.tensor(3), **{f"module.{key}": value for key, value in STATE.items()}},
        {
            "state_dict": {
                **{f"net.{key}": value for key, value in STATE.items()},
                "loss.weight": torch.ones(2),
            }
        },
    ],
)
def test_checkpoints_of_training_scripts(content, tmp_path):
    torch.save(content, tmp_path / "last.pth")
    assert convert_checkpoint(tmp_path / "last.pth") == [0, 1]


def test_two_sets_of_weights_need_a_choice(tmp_path):
    torch.save({"model": STATE, "ema": STATE | {"bias": torch.ones(2)}}, tmp_path / "last.pth")
    with pytest.raises(InputError, match="'model' and 'ema'; choose with --pt-weights-key"):
        convert_checkpoint(tmp_path / "last.pth")
    assert convert_checkpoint(tmp_path / "last.pth", pt_weights_key="ema") == [1, 1]


def test_a_sharded_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    for key, value in STATE.items():
        save_file({key: value}, directory / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in STATE}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    assert convert_checkpoint(directory) == [0, 1]


@pytest.mark.parametrize(
    ("port", "original", "fix"),
    [
        (lambda: mint.nn.BatchNorm2d(4, momentum=0.01), lambda: tn.BatchNorm2d(4), "momentum=0.1"),
        (lambda: mint.nn.Conv2d(4, 4, 3), lambda: tn.Conv2d(4, 4, 3, padding=1), "padding=(1, 1)"),
        (lambda: mint.nn.LayerNorm(8, 1e-3), lambda: tn.LayerNorm(8), "eps=1e-5"),
    ],
)
def test_a_mint_layer_gets_mint_arguments(port, original, fix):
    assert [fault.fix for fault in compare(port(), original(), (2, 4, 8, 8)).faults] == [fix]


@pytest.mark.parametrize(("cache_factor", "verdict"), [(1, "match"), (0, "mismatch")])
def test_one_decode_step_is_checked(cache_factor, verdict):
    class CachingTarget(Target):
        def construct(self, input_ids, past_key_values=0, use_cache=True):
            sums = self.embed(input_ids).cumsum(1) + past_key_values * cache_factor
            return sums, sums[:, -1:]

    class CachingReference(Reference):
        def forward(self, input_ids, past_key_values=0, use_cache=True):
            sums = self.embed(input_ids).cumsum(1) + past_key_values
            return {"logits": sums, "past_key_values": sums[:, -1:]}

    assert compare(CachingTarget(), CachingReference(), "input_ids=[2,5]").verdict == verdict


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_compiled_and_checkpointed_references(use_reentrant):
    original = Original(lambda s, x: checkpoint(s.fc, x, use_reentrant=use_reentrant), fc=tn.Linear(WIDTH, 2))
    assert_match(
        Port(lambda s, x: s.fc(x), fc=nn.Dense(WIDTH, 2)), torch.compile(original), TOKENS, train=True
    )


def test_a_failure_of_the_tracer_is_not_the_models():
    original = Original(lambda _, x: x + 1 // (not torch._C._len_torch_function_stack()))
    with pytest.raises(NotCheckedError, match="runs, but cannot be traced"):
        compare(Port(lambda _, x: x + 1), original, TOKENS)


@functools.cache
def compute_ramp(size):
    return torch.arange(size) / 2


def test_a_cached_function_does_not_change_the_trace():
    assert_match(
        Port(lambda _, x: x + mint.arange(WIDTH) / 2), Original(lambda _, x: x + compute_ramp(WIDTH)), TOKENS
    )


def test_a_dropout_function_may_get_a_rate_of_zero_in_eval_mode():
    port = Port(lambda s, x: s.drop(s.fc(x)), fc=nn.Dense(WIDTH, 2), drop=mint.nn.Dropout(0.1))
    original = Original(
        lambda s, x: tn.functional.dropout(s.fc(x), 0.1 * s.training, s.training), fc=tn.Linear(WIDTH, 2)
    )
    assert_match(port, original, TOKENS)


@pytest.mark.parametrize(("scale", "verdict"), [(WIDTH**-0.5, "match"), (1.0, "mismatch")])
def test_fused_attention_in_float16(scale, verdict):
    """The values overflow when the input is 100 times as large."""

    def attend(s, x):
        heads = [(s.project(x)[:, None] * factor).half() for factor in (1, 1, 1000)]
        primitive = ms.ops.operations.nn_ops.FlashAttentionScore(1, scale_value=scale, input_layout="BNSD")
        return primitive(*heads)[3].float()

    original = Original(
        lambda s, x: tn.functional.scaled_dot_product_attention(
            *[s.project(x)[:, None] * factor for factor in (1, 1, 1000)]
        ),
        project=tn.Linear(WIDTH, WIDTH),
    )
    result = compare(Port(attend, project=mint.nn.Linear(WIDTH, WIDTH)), original, TOKENS)
    assert result.verdict == verdict, result
    assert "Smaller differences in attention were not checked" in str(result)


@pytest.mark.parametrize(("pads", "verdict"), [((2, 0), "match"), ((0, 2), "mismatch")])
def test_a_subclass_of_a_convolution_may_pad_inside(pads, verdict):
    def construct(self, x):
        return mint.nn.Conv1d.construct(self, mint.nn.functional.pad(x, pads))

    def forward(self, x):
        return tn.Conv1d.forward(self, tn.functional.pad(x, (2, 0)))

    port = type("CausalConv", (mint.nn.Conv1d,), {"construct": construct})(5, 5, 3)
    original = type("CausalConv", (tn.Conv1d,), {"forward": forward})(5, 5, 3)
    result = compare(
        Port(lambda s, x: s.conv(x), conv=port), Original(lambda s, x: s.conv(x), conv=original), TOKENS
    )
    assert (result.verdict, result.coverage.ms_weights_paired) == (verdict, 2), result


@pytest.mark.parametrize(("base", "verdict"), [(-9.2103404, "match"), (-9.2, "mismatch")])
def test_a_timestep_embedding_amplifies_rounding(base, verdict):
    def embed_steps(framework, base):
        def compute_embedding(_, steps):
            return (1000 * steps[:, None] * framework.exp(base * framework.arange(64).float() / 64)).sin()

        return compute_embedding

    port = Port(lambda s, x: s.embed(x), embed=Port(embed_steps(mint, base)))
    original = Original(lambda s, x: s.embed(x), embed=Original(embed_steps(torch, -9.2103404)))
    result = compare(port, original, (4,))
    assert result.verdict == verdict, result


def test_arguments_that_an_emulation_cannot_take_are_no_mismatch(monkeypatch):
    monkeypatch.setattr(creation, "to_number", None)  # so the emulation of arange raises TypeError
    result = compare(*create_mint_pair(), TOKENS)
    assert result.verdict == "inconclusive"
    assert "no kernel for arange" in str(result)


def test_a_custom_layer_may_have_a_kernel_size_and_no_padding():
    port = Port(lambda s, x: s.block(x), block=Port(lambda s, x: x * s.kernel_size, kernel_size=3))
    original = Original(
        lambda s, x: s.block(x), block=Original(lambda s, x: x * s.kernel_size, kernel_size=3)
    )
    assert_match(port, original, TOKENS)


def test_a_mask_of_two_axes_beside_a_slice():
    def select_tokens(_, x):
        return x[x[..., 0] > 0, :] + x[0, 0]

    result = assert_match(Port(select_tokens), Original(select_tokens), TOKENS)
    assert result.emulated_operators == ["Tensor.__getitem__"]
