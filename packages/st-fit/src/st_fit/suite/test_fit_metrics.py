"""The figures by which two builds are compared."""

import numpy as np

from st_fit.state import ms
from st_fit.suite import reference
from st_fit.suite.problem import MOMENTUM, TRAIN, create_model, run_checked_fit
from st_fit.trace import Plan
from tierkit import measurements
from tierkit.device_precision import measure_device_precision
from tierkit.marks import runs_on
from tierkit.mindspore_setup import use_execution_mode
from tierkit.models.arrays import measure_difference
from tierkit.plugin.fixtures import Recorder

_STEP_COUNT = 50  # one step is too short to time


@runs_on(level=0)
def test_metrics_of_a_fit(record: Recorder) -> None:
    batch = [ms.Tensor(column) for column in TRAIN[0]]
    with use_execution_mode("graph"):
        trace, network = run_checked_fit(Plan(2)), create_model().train_network.set_train()
        losses = np.asarray(reference.train(MOMENTUM, trace.list_expected_batches())[0])
        record.metric(
            measurements.measure_time(
                "st_fit.compile_time", lambda: create_model().train_network.compile(*batch)
            ),
            measurements.measure_time(
                f"st_fit.time_of_{_STEP_COUNT}_steps",
                lambda: [network(*batch).asnumpy() for _ in range(_STEP_COUNT)],
            ),
            measurements.create_error_metric(
                "st_fit.loss_error", measure_difference(trace.losses, losses).relative_l2
            ),
            measurements.measure_peak_memory("st_fit.peak_memory"),
        )
    if limits := measure_device_precision().describe_limits():
        record.note(limits)
