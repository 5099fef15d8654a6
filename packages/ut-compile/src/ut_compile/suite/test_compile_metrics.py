"""The figures by which two builds are compared."""

import mindspore as ms
import numpy as np
from mindspore import nn

from tierkit import measurements
from tierkit.device_precision import measure_device_precision
from tierkit.gates import against_limit
from tierkit.marks import runs_on
from tierkit.mindspore_setup import use_execution_mode
from tierkit.models.arrays import measure_difference
from tierkit.plugin.fixtures import Recorder

_MAX_ERROR = 1e-5


def build_convnet() -> nn.Cell:
    ms.set_seed(0)
    blocks = [(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(4)]
    return nn.SequentialCell([layer for block in blocks for layer in block])


@runs_on(level=0)
def test_metrics_of_a_compiled_convnet(record: Recorder) -> None:
    images = ms.Tensor(np.random.default_rng(0).standard_normal((8, 16, 32, 32), np.float32))
    net = build_convnet()
    with use_execution_mode("pynative"):
        expected = net(images).asnumpy()
    with use_execution_mode("graph"):
        error = measure_difference(net(images).asnumpy(), expected).relative_l2
        error_metric = measurements.create_error_metric("ut_compile.graph_error", error)
        record.metric(
            measurements.measure_time("ut_compile.compile_time", lambda: build_convnet().compile(images)),
            measurements.measure_time("ut_compile.step_time", lambda: net(images).asnumpy()),
            error_metric,
            measurements.measure_peak_memory("ut_compile.peak_memory"),
        )
    precision = measure_device_precision()
    if limits := precision.describe_limits():
        record.note(limits)
    record.gates(against_limit(error_metric, "<", max(_MAX_ERROR, precision.max_tolerance)))
