"""Run by the repository's tests on the stub of CANN, where operators have shapes and dtypes but no values."""

import functools

import mindspore as ms
import numpy as np
import pytest
import test_emulated_operators as cases
from mindspore import nn, ops

from tierkit import mindspore_setup
from tierkit.mindspore_support import private_api
from tierkit.models.pytree import list_leaves, map_leaves

pytestmark = [pytest.mark.platform_ascend910b, pytest.mark.level0]
EXCLUDED_NAMES = {
    *("construct", "__call__", *cases.DISTRIBUTIONS),
    *(
        "bincount",
        "nonzero",
        "one_hot",
        "pad",
        "unique",
        "where",
        "__getitem__",
    ),  # their shapes depend on values
    "speed_fusion_attention",  # only its first result is emulated
    "einsum",  # ops.einsum has no kernel on Ascend either
    "leaky_relu",  # its case passes `inplace`, which mint's function lacks
}


@pytest.fixture(autouse=True)
def open_device(tier):
    mindspore_setup.start_for_checks(tier.name, tier.device_id)
    yield
    private_api.reset_executor()


def test_legal_gru():
    nn.GRU(8, 16)(ops.ones((2, 6, 8)))


def test_illegal_gru():
    nn.GRU(8, 5)(ops.ones((2, 6, 8)))


def test_nn_thor():
    nn.thor(nn.SequentialCell(nn.Conv2d(3, 16, 3)), ops.ones(4), ops.ones(4), 0.9)


def describe_results(function, arguments):
    values = map_leaves(
        map_leaves(arguments, np.ndarray, ms.Tensor), cases.Floats, lambda shape: ops.ones(tuple(shape))
    )
    results = function(*values[:-1], **values[-1]) if isinstance(values[-1], dict) else function(*values)
    return [(tensor.shape, tensor.dtype) for tensor in list_leaves(results, ms.Tensor)]


def test_emulated_signatures():
    differences = {}
    for name, emulation in cases.OPERATORS.items():
        operator = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), ms)
        if operator and name.rpartition(".")[2] not in EXCLUDED_NAMES:
            for arguments in cases.list_argument_sets(name):
                found = []
                for function in (emulation, operator):
                    try:
                        found.append(describe_results(function, arguments))
                    except Exception as error:
                        found.append(str(error).strip()[:150])
                        private_api.reset_executor()
                if found[0] != found[1]:
                    differences[name] = found
    if differences:
        pytest.fail("\n".join(f"{name}: {found}" for name, found in differences.items()))
