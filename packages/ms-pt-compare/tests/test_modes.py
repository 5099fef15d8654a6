"""Graph mode, low precision, checkpoints and recordings."""

import json
import zipfile

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from safetensors.torch import save_file
from small_nets import IMAGE, get_only_fault, list_fault_paths, wrap_layers
from torch import nn as tn

from ms_pt_compare import assert_match, compare, record
from tierkit.errors import InputError


def port(stride_mode="pad"):
    conv = nn.Conv2d(4, 4, 3, 2, stride_mode, int(stride_mode == "pad"))
    return nn.SequentialCell(
        conv, nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dense(64, 8), nn.Dense(8, 8)
    )


def original():
    return tn.Sequential(
        tn.Conv2d(4, 4, 3, 2, 1, bias=False),
        tn.BatchNorm2d(4),
        tn.ReLU(),
        tn.Flatten(),
        tn.Linear(64, 8),
        tn.Linear(8, 8),
    )


def test_a_fault_of_the_port_is_not_attributed_to_graph_mode():
    result = compare(port("same"), original(), IMAGE, graph=True)
    get_only_fault(result, "0")
    assert "belong to the port" in result.checks[0]


@ops.constexpr(reuse_result=False)
def gain():
    return 2 if ms.get_context("mode") == ms.GRAPH_MODE else 1


class ModeDependent(nn.Cell):
    def construct(self, x):
        return x * gain()


class Uncompilable(nn.Cell):
    def construct(this, x):
        return x * 1


@pytest.mark.parametrize(
    ("cell", "words"), [(ModeDependent, "comes from compiling"), (Uncompilable, "raises in graph mode")]
)
def test_a_fault_of_graph_mode(cell, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a failed compilation leaves files
    assert_match(cell(), tn.Identity(), IMAGE)
    assert words in get_only_fault(compare(cell(), tn.Identity(), IMAGE, graph=True), "").cause
    assert ms.get_context("mode") == ms.PYNATIVE_MODE


def test_rounding_in_float16_is_no_fault():
    assert "float16" in assert_match(port(), original(), IMAGE, precision="float16").checks[0]


def test_an_overflow_in_float16_is_placed():
    def normalize_in_float16(x):
        return x * ops.rsqrt(((x * 300) ** 2).mean(-1, True))

    def normalize_in_float32(x):
        return (x * ((x.float() * 300) ** 2).mean(-1, True).rsqrt()).to(x.dtype)

    assert wrap_layers(normalize_in_float16, normalize_in_float32)
    assert (
        get_only_fault(
            wrap_layers(normalize_in_float16, normalize_in_float32, precision="float16"), "part"
        ).kind
        == "precision"
    )


def test_a_precision_without_kernels_is_inconclusive():
    if ms.get_context("device_target") != "CPU":
        pytest.skip("bfloat16 kernels are missing on CPU only")
    result = compare(port(), original(), IMAGE, precision="bfloat16")
    assert result.verdict == "inconclusive"
    assert "bfloat16 was not checked: this device has no kernel for Conv2D" in str(result)


@pytest.fixture
def trained():
    net = original()
    net(torch.randn(IMAGE) * 2 + 1)
    return net.eval()


SAVERS = {
    "plain.safetensors": save_file,
    "plain.pth": torch.save,
    "wrapped.pth": lambda state, path: torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, path
    ),
}


@pytest.mark.parametrize(
    ("name", "suffix"), [(name, "ckpt") for name in SAVERS] + [("plain.pth", "safetensors")]
)
def test_a_converted_checkpoint_gives_the_same_output(trained, tmp_path, name, suffix):
    SAVERS[name](trained.state_dict(), tmp_path / name)
    converted = tmp_path / f"converted.{suffix}"
    assert_match(port(), original(), IMAGE, pt_weights=tmp_path / name, save_ms_weights=converted)
    fresh, x = port(), torch.randn(IMAGE)
    assert ms.load_param_into_net(fresh, ms.load_checkpoint(str(converted), format=suffix))[0] == []
    np.testing.assert_allclose(fresh(ms.Tensor(x.numpy())).asnumpy(), trained(x).detach().numpy(), atol=1e-5)
    assert_match(port(), original(), IMAGE, pt_weights=tmp_path / name, ms_weights=converted)


def test_the_wrong_tensors_of_a_users_checkpoint_are_named(trained, tmp_path):
    path = str(tmp_path / "net.ckpt")
    assert_match(port(), trained, IMAGE, init="keep", save_ms_weights=path)
    stored = {key: value.asnumpy() for key, value in ms.load_checkpoint(path).items()}
    stored["1.running_var"], stored["5.weight"], stored["4.bias"] = (
        stored.pop("1.moving_variance"),
        stored["5.weight"].T,
        stored["4.bias"] + 1,
    )
    ms.save_checkpoint(
        [{"name": key, "data": ms.Tensor(value.copy())} for key, value in stored.items()], path
    )
    result = compare(port(), trained, IMAGE, init="keep", ms_weights=path)
    assert list_fault_paths(result) == ["1", "4", "5"]
    assert "stored as 1.running_var" in result.faults[0].cause
    assert "transposed" in result.faults[2].cause


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


@pytest.mark.parametrize(
    ("content", "words"),
    [({"0.weight": Trap()}, "other than tensors"), ({"0.weight": torch.zeros(1)}, "lacks 1.weight")],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, content, words):
    torch.save(content, tmp_path / "net.pth")
    with pytest.raises(InputError, match=words):
        compare(port(), original(), IMAGE, pt_weights=tmp_path / "net.pth")


@pytest.mark.parametrize("options", [{}, {"train": True, "precision": "float16"}])
def test_a_recording_gives_the_findings_of_a_direct_run(tmp_path, options):
    wrong = port("same")
    wrong[2] = nn.ReLU6()
    path = record(original(), tmp_path / "reference.zip", IMAGE, **options)
    direct, recorded = compare(wrong, original(), IMAGE, **options), compare(wrong, reference=path, **options)
    assert list_fault_paths(direct) == ["0", "2"]
    assert [(f.ms_layer, f.cause, f.fix, f.confirmed, f.evidence) for f in recorded.findings] == [
        (f.ms_layer, f.cause, f.fix, f.confirmed, f.evidence) for f in direct.findings
    ]
    assert (recorded.layers, recorded.checks) == (direct.layers, direct.checks)


def test_a_damaged_or_unfit_recording_is_refused(tmp_path):
    path = record(original(), tmp_path / "reference.zip", IMAGE)
    with pytest.raises(InputError, match="recorded without --train"):
        compare(port(), reference=path, train=True)
    whole = path.read_bytes()
    for damaged in (whole[:-100], whole[:3000] + bytes([whole[3000] ^ 1]) + whole[3001:], b""):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            compare(port(), reference=path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("ms-pt-compare.json", json.dumps({"schema": 99}))
    with pytest.raises(InputError, match="schema 99"):
        compare(port(), reference=path)
