from pathlib import Path

import pytest

from tierkit.errors import InputError, NotCheckedError
from tierkit.hardware.devices import detect_tier, get_ascend_generation
from tierkit.hardware.tiers import choose_tier

GPUS = "0, GPU-aa11, Tesla V100-SXM2-32GB\n1, GPU-bb22, NVIDIA H100 80GB HBM3\n"


@pytest.mark.parametrize(
    ("sample", "names", "generation"),
    [
        ("910a_old_driver", ["910A"], "ascend910"),
        ("910a", ["910A"], "ascend910"),
        ("910b_with_processes", ["910B2C"], "ascend910b"),
        ("310p", ["310P3"], "ascend310p"),
        ("a3", ["Ascend910", "Ascend910"], "ascend910_93"),
    ],
)
def test_reads_real_npu_smi_output(stand_in, sample, names, generation):
    stand_in("npu-smi", (Path(__file__).parent / "smi" / f"{sample}.txt").read_text())
    tier = detect_tier("ascend")
    assert [(device.device_id, device.name) for device in tier.cards] == list(enumerate(names))
    assert tier.generation == generation


@pytest.mark.parametrize(
    ("chip", "generation"),
    [
        ("910B", "ascend910"),
        ("910ProB", "ascend910"),
        ("910B4-1", "ascend910b"),
        ("910_9391", "ascend910_93"),
        ("950", "ascend950"),
        ("950PR_9599", "ascend950"),
        ("X1", None),
    ],
)
def test_generations(chip, generation):
    assert get_ascend_generation(chip) == generation


@pytest.mark.parametrize(
    ("setting", "count"), [("4,5,7", 3), ("1, 2,3", 1), ("0,9,1", 1), ("", 0), ("3,1", 0)]
)
def test_ascend_visible_devices_are_renumbered(ascend, monkeypatch, setting, count):
    ascend(8)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", setting)
    tier = detect_tier("ascend")
    assert [device.device_id for device in tier.cards] == list(range(count))
    assert count or "ASCEND_RT_VISIBLE_DEVICES" in tier.reason


def test_a_sick_chip_is_not_used(ascend):
    ascend(3, health={0: "Critical", 1: "Warning"})
    assert [device.device_id for device in detect_tier("ascend").cards] == [1, 2]
    assert detect_tier("ascend").device_id == 1


@pytest.mark.parametrize(
    ("setting", "models"),
    [
        ("1", ["H100"]),
        ("1,0", ["H100", "V100"]),
        ("GPU-aa", ["V100"]),
        ("0,7,1", ["V100"]),
        ("-1", []),
        ("", []),
    ],
)
def test_cuda_visible_devices(stand_in, monkeypatch, setting, models):
    stand_in("nvidia-smi", GPUS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [device.name.split()[1][:4] for device in detect_tier("gpu").cards] == models


def test_auto_says_why_it_is_on_the_cpu():
    tier = choose_tier()
    assert tier.name == "cpu"
    assert tier.reason == "no ascend: npu-smi failed: no driver; no gpu: nvidia-smi failed: no driver"


def test_a_named_tier_never_falls_back():
    with pytest.raises(NotCheckedError, match="no ascend: npu-smi failed"):
        choose_tier("Ascend")
    with pytest.raises(InputError, match="did you mean 'ascend'"):
        choose_tier("acsend")


def test_auto_passes_over_a_card_that_mindspore_cannot_open(stand_in):
    stand_in("nvidia-smi", GPUS)
    tier = choose_tier()
    assert tier.name == "cpu"
    assert "found 2 x Tesla V100-SXM2-32GB, but mindspore cannot open device 0: " in tier.reason


def test_auto_takes_the_best_tier_that_opens(stand_in, ascend):
    stand_in("nvidia-smi", GPUS)
    ascend(8)
    assert choose_tier(get_interpreter=lambda _: "true").name == "ascend"
    assert choose_tier(get_interpreter={"ascend": "false", "gpu": "true"}.get).name == "gpu"
    assert choose_tier(framework="tensorflow", get_interpreter=lambda _: "true").name == "gpu"
