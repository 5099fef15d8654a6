"""Waiting for work that TensorFlow has only queued."""

import tensorflow as tf


def has_asynchronous_device() -> bool:
    """Whether a call can return before it has finished: on an accelerator, or in asynchronous eager mode."""
    has_accelerator = any(device.device_type != "CPU" for device in tf.config.list_logical_devices())
    return has_accelerator or not tf.config.experimental.get_synchronous_execution()


def wait_for_devices() -> None:
    tf.test.experimental.sync_devices()
