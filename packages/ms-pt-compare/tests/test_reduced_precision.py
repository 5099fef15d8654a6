"""A device that rounds its products as HF32 and float16 do, simulated on CPU."""

import mindspore as ms
import pytest
from mindspore import nn
from small_nets import get_only_fault, wrap_layers
from test_traps import WRONG_LAYERS

from ms_pt_compare import compare
from ms_pt_compare.suite import nets
from tierkit import device_precision
from tierkit.models.pytree import map_leaves


@pytest.fixture(autouse=True, params=["hf32", "float16"])
def round_products(request, monkeypatch):
    """Both formats have ten bits of mantissa. HF32 rounds the operands, and float16 the result too."""

    def round_tensors(value):
        return map_leaves(value, ms.Tensor, lambda x: x.half().float() if x.dtype == ms.float32 else x)

    def wrap_construct(construct):
        def construct_rounded(self, *args, **kwargs):
            result = construct(self, *round_tensors(args), **kwargs)
            return round_tensors(result) if request.param == "float16" else result

        return construct_rounded

    for layer_class in (nn.Dense, nn.Conv2d, nn.LSTM, nn.GRU):
        monkeypatch.setattr(layer_class, "construct", wrap_construct(layer_class.construct))
    monkeypatch.setattr(device_precision, "_FLOAT32_TARGETS", ())
    device_precision._measure_device.cache_clear()
    yield
    device_precision._measure_device.cache_clear()


@pytest.mark.parametrize("name", ["dense", "conv", "lstm", "gru", "encoder_layer", *nets.MODELS])
def test_a_correct_pair_matches_and_the_limits_are_printed(name):
    build, shape, *dtype = {**nets.LAYERS, **nets.MODELS}[name]
    pair = build(nets.create_mindspore_factory()), build(nets.create_pytorch_factory())
    result = compare(*pair, shape, input_dtype=dtype or None)
    assert result, result
    assert "run this check on CPU too" in str(result)


@pytest.mark.parametrize("name", ["strided same", "no bias", "gelu", "slope", "batch_first"])
def test_a_planted_fault_is_still_found(name):
    port, original, shape, cause, _ = WRONG_LAYERS[name]
    assert cause in get_only_fault(wrap_layers(port(), original(), shape), "part").cause
