"""The shipped suite fails on a MindSpore whose kernels are wrong."""

from types import SimpleNamespace

import pytest
from mindspore import nn, ops

from ms_pt_compare.suite import nets
from ms_pt_compare.suite import test_against_pytorch as suite

RECORD = SimpleNamespace(link=lambda *_: None, metric=lambda *_: None)
DEFECTS = {
    "forward": lambda output: output * 1.001,
    "backward": lambda output: output * 0.9 + ops.stop_gradient(output * 0.1),
    "float16": lambda output: output * (1.1 if "16" in str(output.dtype) else 1),
}


@pytest.mark.parametrize(
    ("test", "name", "defect"),
    [
        (suite.test_layer, "dense", "forward"),
        (suite.test_layer_gradients, "dense", "backward"),
        (suite.test_model, "resnet", "forward"),
        (suite.test_model_gradients, "transformer", "backward"),
        (suite.test_model_in_float16, "transformer", "float16"),
    ],
)
def test_a_wrong_kernel_fails_the_suite(test, name, defect, monkeypatch, tmp_path):
    construct = nn.Dense.construct
    monkeypatch.setattr(nn.Dense, "construct", lambda self, x: DEFECTS[defect](construct(self, x)))
    pair = {
        "ms_net": nets.build_net(name, nets.create_mindspore_factory()),
        "pt_net": nets.build_reference(name),
    }
    fixtures = (RECORD, tmp_path) if name in nets.MODELS else ()
    with pytest.raises(AssertionError, match="MISMATCH"):
        test(name, pair, *fixtures)
