"""`set_train` must change what BatchNorm and Dropout do, there and back, on one and the same net."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from tierkit.marks import build_marks
from ut_compile.suite.cases import assert_close

pytestmark = [*build_marks(level=0), pytest.mark.usefixtures("ms_mode")]
SWITCHES = (True, False, True, False)


def test_batch_norm_uses_the_batch_in_train_and_its_running_statistics_in_eval() -> None:
    norm = nn.BatchNorm2d(3, eps=1e-5, momentum=0.9)
    x = np.random.default_rng(0).normal(2, 3, (4, 3, 5, 5)).astype(np.float32)
    running_mean, running_variance = np.zeros(3), np.ones(3)
    for training in SWITCHES:
        output = norm.set_train(training)(ms.Tensor(x)).asnumpy()
        mean, variance = running_mean, running_variance
        if training:
            mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3))
            running_mean = 0.9 * running_mean + 0.1 * mean
            running_variance = 0.9 * running_variance + 0.1 * x.var((0, 2, 3), ddof=1)
        assert_close(output, (x - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5))
        assert_close(norm.moving_mean.asnumpy(), running_mean)
        assert_close(norm.moving_variance.asnumpy(), running_variance)


def test_dropout_drops_afresh_in_train_and_nothing_in_eval() -> None:
    dropout, ones = nn.Dropout(p=0.25), ms.Tensor(np.ones((100, 100), np.float32))
    masks = []
    for training in SWITCHES:
        output = dropout.set_train(training)(ones).asnumpy()
        if training:
            masks.append(output != 0)
            assert masks[-1].mean() == pytest.approx(0.75, abs=0.03)  # seven standard deviations
            np.testing.assert_allclose(output[masks[-1]], 1 / 0.75, rtol=1e-3)
        else:
            np.testing.assert_array_equal(output, 1)
    assert not np.array_equal(*masks)
