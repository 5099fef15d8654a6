"""A test marked as MindSpore's own are. Run it with `pytest examples/tierkit --tier cpu --level 0`."""

import mindspore as ms
import pytest


@pytest.mark.level0
@pytest.mark.platform_x86_cpu
@pytest.mark.platform_arm_cpu
@pytest.mark.platform_x86_gpu_training
@pytest.mark.platform_arm_ascend910b_training
@pytest.mark.env_onecard
def test_relu(ms_mode):
    assert ms.nn.ReLU()(ms.Tensor([-1.0, 2.0])).asnumpy().tolist() == [0, 2]
