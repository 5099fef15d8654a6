"""A rank with the fault that FAULT names."""

import os
import time

from st_resnet_4p import events
from st_resnet_4p.training import rank

fault, original_train, original_report_steps = os.environ["FAULT"], rank._train, events.Reporter.report_steps


def train(plan, reporter):
    import mindspore as ms

    from st_resnet_4p.training import step_loop

    if fault == "no all-reduce":

        class Dropped(ms.nn.Cell):
            def construct(self, gradients):
                return gradients

        step_loop.FusedSum = lambda *arguments: Dropped()
    if fault == "idle optimizer":
        step_loop.build_momentum_optimizer = lambda *arguments: lambda gradients: None
    if fault in ("error", "hang"):  # before anything is compiled, which is quicker
        if fault == "error" and reporter.rank == 1:
            raise MemoryError("rank one ran out of room")
        reporter.report_stage("hanging")
        time.sleep(600)
    original_train(plan, reporter)
    if fault == "corrupt results" and reporter.rank == 0:
        plan.get_rank_path(0, ".json").unlink()


def report_steps(reporter, step, loss):
    original_report_steps(
        reporter, step, float("nan") if fault == "corrupt results" and reporter.rank == 1 else loss
    )


rank._train, events.Reporter.report_steps = train, report_steps
rank.main()
