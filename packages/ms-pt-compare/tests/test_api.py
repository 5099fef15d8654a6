"""compare and assert_match on nets that are already built."""

import mindspore as ms
import pytest
import torch
from mindspore import nn
from small_nets import IMAGE, get_only_fault, stack, wrap_layers
from torch import nn as tn

from ms_pt_compare import assert_match
from ms_pt_compare.backends.pytorch.precision import disable_reduced_precision
from tierkit.errors import InputError


def test_code_under_jit_is_checked():
    class Compiled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.act = nn.LeakyReLU()

        @ms.jit
        def construct(self, x):
            return self.act(x)

    get_only_fault(wrap_layers(Compiled(), tn.Sequential(tn.LeakyReLU())), "part.act")
    assert wrap_layers(Compiled(), tn.Sequential(tn.LeakyReLU(0.2)))


@pytest.mark.parametrize("options", [{}, {"train": True, "precision": "float16"}])
def test_built_nets_are_left_as_they_were(options):
    port, original = stack("conv", "bn", "drop", "relu")
    port.set_train()
    port[2].set_train(False)
    original[2].eval()

    def state():
        tensors = [p.asnumpy() for p in port.get_parameters()] + [
            t.numpy() for t in original.state_dict().values()
        ]
        modes = [cell.training for _, cell in port.cells_and_names()] + [
            module.training for module in original.modules()
        ]
        return (
            [(t.dtype, t.tolist()) for t in tensors],
            modes,
            torch.get_rng_state().tolist(),
            original[0].weight.grad,
        )

    before = state()
    assert_match(port, original, IMAGE, **options)
    assert state() == before


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_products_are_whole_during_the_check_and_the_users_setting_comes_back(switch):
    backends = torch.backends
    operators = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv
    observed = set()

    def precisions():
        return [operator.fp32_precision for operator in operators]

    def original(x):
        observed.update(precisions())
        return x * 2

    with disable_reduced_precision():  # so that other tests do not inherit the setting
        if switch == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            backends.cuda.matmul.fp32_precision = "tf32"
        before = precisions()
        assert before[0] == "tf32"
        assert wrap_layers(lambda x: x * 2, original)
        assert (observed, precisions()) == ({"ieee"}, before)


def test_a_built_net_is_not_moved_to_another_device():
    with pytest.raises(InputError, match="runs where its weights are"):
        assert_match(nn.ReLU(), tn.ReLU(), IMAGE, pt_device="cuda:0")


def test_assert_match_says_what_is_wrong():
    with pytest.raises(AssertionError, match=r"(?s)MISMATCH.*slope.*alpha=0.01"):
        assert_match(nn.LeakyReLU(), tn.LeakyReLU(), IMAGE)


def test_tolerances():
    assert wrap_layers(lambda x: x * 1.001, lambda x: x * 1, rtol=0.01)
    assert wrap_layers(lambda x: x + 0.001, lambda x: x * 1, atol=0.01)
    assert wrap_layers(lambda x: x * 1.000005, lambda x: x * 1, rtol=1e-6).verdict == "mismatch"
