"""Models of mindcv against those of torchvision and timm, which were written independently."""

import pytest
import torch
from small_nets import list_fault_paths

from ms_pt_compare import assert_match, compare

IMAGE = (2, 3, 64, 64)


@pytest.fixture(scope="module")
def libraries():
    # PyPI's torchvision cannot load its C++ operators beside a CPU build of torch, and wants their schemas.
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(
                f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            )
    import mindcv
    import timm
    import torchvision

    return mindcv, timm, torchvision.models


def test_mobilenet_matches_although_its_names_differ(libraries):
    mindcv, _, torchvision = libraries
    covered = assert_match(
        mindcv.create_model("mobilenet_v2_100", num_classes=10),
        torchvision.mobilenet_v2(num_classes=10),
        IMAGE,
    ).coverage
    assert covered.ms_weights_paired == covered.pt_weights == 262


def test_resnet_has_one_wrong_pool(libraries):
    mindcv, _, torchvision = libraries
    result = compare(
        mindcv.create_model("resnet18", num_classes=10), torchvision.resnet18(num_classes=10), IMAGE
    )
    assert [(fault.ms_layer, fault.pt_layer, fault.confirmed) for fault in result.faults] == [
        ("max_pool", "maxpool", True)
    ]
    assert result.fixed_output_error.relative < 1e-5


def test_efficientnet_has_five_strided_convolutions(libraries):
    mindcv, _, torchvision = libraries
    result = compare(
        mindcv.create_model("efficientnet_b0", num_classes=10),
        torchvision.efficientnet_b0(num_classes=10),
        IMAGE,
    )
    assert [("same" in fault.cause, fault.confirmed) for fault in result.faults] == [(True, True)] * 5


def test_vit_has_two_faint_faults(libraries):
    mindcv, timm, _ = libraries
    sizes = {"patch_size": 16, "embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 10}
    port = mindcv.models.vit.VisionTransformer(image_size=64, **sizes)
    result = compare(port, timm.models.VisionTransformer(img_size=64, **sizes), IMAGE)
    assert list_fault_paths(result) == ["blocks.0.mlp.act", "blocks.0.norm1", "blocks.0.norm2", "norm"]
    assert {(fault.fix, fault.confirmed) for fault in result.faults} == {
        ("epsilon=1e-6", True),
        ("approximate=False", True),
    }


def test_swin_pairs_separate_projections_with_fused_ones(libraries):
    mindcv, timm, _ = libraries
    sizes = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "num_classes": 10}
    port = mindcv.models.swintransformer.SwinTransformer(image_size=64, **sizes)
    result = compare(port, timm.models.SwinTransformer(img_size=64, **sizes), IMAGE)
    assert {(fault.fix, fault.confirmed) for fault in result.faults} == {
        ("epsilon=1e-5", True),
        ("approximate=False", True),
    }
    assert result.coverage.pt_weights_paired == result.coverage.pt_weights
