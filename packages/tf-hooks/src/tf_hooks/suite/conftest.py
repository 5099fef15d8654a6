from collections.abc import Iterator

import pytest
import tensorflow as tf

from tf_hooks.testing import ManualClock, MockBenchmarkLogger
from tierkit.hardware.devices import Tier


@pytest.fixture
def clock() -> ManualClock:
    return ManualClock()


@pytest.fixture
def logger() -> MockBenchmarkLogger:
    return MockBenchmarkLogger()


@pytest.fixture(autouse=True)
def device(tier: Tier) -> Iterator[str]:
    """Run eager code on the tier's device, and give its name."""
    name = f"/device:GPU:{tier.device_id}" if tier.name == "gpu" else "/device:CPU:0"
    gpus = tf.config.list_physical_devices("GPU")
    if tier.name == "gpu" and tier.device_id >= len(gpus):
        pytest.fail(f"TensorFlow has no {name}, and would run these tests on the CPU instead")
    with tf.device(name):
        yield name


@pytest.fixture
def graph(device: str) -> Iterator[tf.Graph]:
    """A new default graph that has a global step."""
    with tf.Graph().as_default() as new, new.device(device):
        tf.compat.v1.train.get_or_create_global_step()
        yield new
