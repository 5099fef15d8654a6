"""Trains on two logical CPUs and prints what was logged. They can be set up only in a new process."""

import json

import tensorflow as tf

from tf_hooks import ExamplesPerSecondCallback, ExamplesPerSecondHook, ExamplesPerSecondMeter
from tf_hooks.suite.workloads import (
    SessionWork,
    build_keras_model,
    create_batches,
    create_monitored_session,
    v1,
)
from tf_hooks.testing import ManualClock, MockBenchmarkLogger

_DEVICES = ["CPU:0", "CPU:1"]


def main() -> None:
    tf.config.set_visible_devices([], "GPU")
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    logged = {}
    for train in (_run_callback, _run_meter, _run_hook):
        logger = MockBenchmarkLogger()
        train(ManualClock(), logger)
        logged[train.__name__.removeprefix("_run_")] = {m["name"]: m["value"] for m in logger.logged_metric}
    print(json.dumps(logged))


def _run_callback(clock: ManualClock, logger: MockBenchmarkLogger) -> None:
    observed: list[int] = []  # replicas run at once, and appending is atomic
    with tf.distribute.MirroredStrategy(_DEVICES).scope():
        model = build_keras_model(lambda examples, _: observed.append(examples))
    callback = ExamplesPerSecondCallback(8, 2, metric_logger=logger, clock=lambda: sum(observed) / 64)
    model.fit(create_batches(38, 8), epochs=2, callbacks=[callback], shuffle=False, verbose=0)


def _run_meter(clock: ManualClock, logger: MockBenchmarkLogger) -> None:
    strategy = tf.distribute.MirroredStrategy(_DEVICES)
    count = tf.function(
        lambda batch: strategy.reduce("sum", strategy.run(lambda x, _: tf.shape(x)[0], batch), None)
    )
    with strategy.scope():
        meter = ExamplesPerSecondMeter(8, 2, metric_logger=logger, clock=clock)
    with meter:
        for batch in strategy.experimental_distribute_dataset(create_batches(40, 8)):
            clock.advance(int(count(batch)) / 64)
            meter.step()


def _run_hook(clock: ManualClock, logger: MockBenchmarkLogger) -> None:
    with tf.Graph().as_default(), v1.distribute.MirroredStrategy(_DEVICES).scope():
        v1.train.get_or_create_global_step()
        work = SessionWork(clock)
        with create_monitored_session(
            ExamplesPerSecondHook(8, 2, metric_logger=logger, clock=clock)
        ) as session:
            work.train(session, *[8 / 64] * 5)


if __name__ == "__main__":
    main()
