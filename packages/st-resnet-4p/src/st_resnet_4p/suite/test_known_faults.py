"""Faults of MindSpore's. Each is a strict xfail, so the release that fixes one says so."""

import numpy as np
import pytest

from tierkit import mindspore_setup
from tierkit.hardware.devices import Tier
from tierkit.marks import runs_on


@runs_on("ascend", level=1)
@pytest.mark.xfail(
    reason="nn.thor's Ascend layers call ops.CusImg2Col, which MindSpore has not exported since 2.7",
    raises=AttributeError,
    strict=True,
)
def test_nn_thor_can_be_built(tier: Tier) -> None:
    ms = mindspore_setup.start_for_checks(tier.name, tier.device_id)
    net = ms.nn.SequentialCell(ms.nn.Conv2d(3, 16, 3), ms.nn.Flatten(), ms.nn.Dense(16, 16))
    rates = ms.Tensor(np.full(4, 0.01, np.float32))
    optimizer = ms.nn.thor(net, rates, rates, 0.9, frequency=2)
    assert len(optimizer.parameters) == len(net.trainable_params())
