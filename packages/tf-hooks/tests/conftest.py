import pytest
import tensorflow as tf

from tf_hooks.suite.workloads import SessionWork
from tf_hooks.testing import ManualClock, MockBenchmarkLogger


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def logger():
    return MockBenchmarkLogger()


@pytest.fixture
def work(clock):
    """Operations in a new default graph that has a global step."""
    with tf.Graph().as_default():
        tf.compat.v1.train.get_or_create_global_step()
        yield SessionWork(clock)
