"""One process under msrun: `python -m st_resnet_4p.training.rank PLAN`. msrun's scheduler runs it too."""

import contextlib
import hashlib
import os
import resource
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.events import Reporter
from tierkit import mindspore_setup
from tierkit.mindspore_setup import DRY_RUN_VARIABLE
from tierkit.system.processes import exit_with_parent

_BACKENDS = {"cpu": "mccl", "gpu": "nccl", "ascend": "hccl"}


def start_mindspore(plan: Plan, local_rank: int) -> Any:
    """MindSpore in graph mode, on this rank's card and cores."""
    if plan.profile.run.pin_cores:
        os.sched_setaffinity(0, plan.cores[local_rank])
    ms = mindspore_setup.start_mindspore(plan.tier, local_rank)
    ms.set_context(mode=ms.GRAPH_MODE)
    if plan.profile.run.backend == "kernel" or DRY_RUN_VARIABLE in os.environ:  # the stub has no GE
        mindspore_setup.select_graph_backend()
    if plan.profile.run.check_first_step:
        mindspore_setup.disable_reduced_precision()
    if plan.tier == "cpu":
        ms.runtime.dispatch_threads_num(1)
        ms.device_context.cpu.op_tuning.threads_num(len(plan.cores[local_rank]))
    return ms


def _join_cluster(plan: Plan, local_rank: int) -> None:
    ms = start_mindspore(plan, local_rank)
    # MindSpore drops a connection to the scheduler that is accepted before the connecting thread has gone
    # on. Under the batch policy a thread that wakes does not preempt, and joining is many seconds quicker.
    if plan.tier == "cpu":
        with contextlib.suppress(OSError):  # some sandboxes refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    ms.communication.init(_BACKENDS[plan.tier])


def _train(plan: Plan, reporter: Reporter) -> None:
    from st_resnet_4p.training import model_loop, step_loop
    from st_resnet_4p.training.collectives import Sum
    from st_resnet_4p.training.user_network import build_network

    reporter.report_stage("compiling")
    net, ranks = build_network(plan), plan.profile.run.ranks
    before = _compute_digests(net.trainable_params())
    after = _compute_digests((step_loop if plan.loop == "steps" else model_loop).train(plan, net, reporter))
    # Every rank learns every digest, so that each node can compare them all.
    table = np.zeros((ranks, hashlib.sha256().digest_size), np.float32)
    table[reporter.rank] = list(hashlib.sha256(b"".join(after)).digest())
    (table,) = Sum(ranks).sum_arrays([table])
    reporter.report_result(
        digests=[row.astype(np.uint8).tobytes().hex() for row in table],
        unchanged_weights=sum(old == new for old, new in zip(before, after, strict=True)),
        memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    )


def _compute_digests(weights: Sequence[Any]) -> list[bytes]:
    return [hashlib.sha256(weight.asnumpy()).digest() for weight in weights]


def _run_scheduler(plan: Plan) -> None:
    try:
        mindspore_setup.start_mindspore(plan.tier).communication.init(_BACKENDS[plan.tier])
    except Exception:
        traceback.print_exc()
        (plan.directory / "scheduler.failed").touch()
        os._exit(1)


def main() -> None:
    exit_with_parent()
    plan = Plan.read(Path(sys.argv[1]))
    if os.environ["MS_ROLE"] == "MS_SCHED":
        return _run_scheduler(plan)
    reporter = Reporter(plan, int(os.environ["MS_NODE_ID"]))
    try:
        _join_cluster(plan, int(os.environ["DEVICE_ID"]))
        _train(plan, reporter)
    except Exception:
        traceback.print_exc()
        reporter.report_failure(traceback.format_exc())
        sys.stdout.flush()
        os._exit(1)  # at a normal exit MindSpore waits for the other ranks


if __name__ == "__main__":
    main()
