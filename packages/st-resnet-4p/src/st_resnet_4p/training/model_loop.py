"""Training under `Model.train`, with MindSpore's own data parallelism, mixed precision and data sinking."""

import math
from collections.abc import Sequence
from typing import Any

import mindspore as ms

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.events import Reporter
from st_resnet_4p.training.evaluation import Evaluation
from st_resnet_4p.training.loaders import load_training_batches
from st_resnet_4p.training.network import Loss
from st_resnet_4p.training.optimizers import build_momentum_optimizer


class _Reporting(ms.train.Callback):
    def __init__(self, reporter: Reporter, last_step: float):
        self._reporter, self._last_step = reporter, last_step

    def on_train_step_end(self, run_context: Any) -> None:
        state = run_context.original_args()
        loss = state.net_outputs[0] if isinstance(state.net_outputs, tuple | list) else state.net_outputs
        self._reporter.report_steps(state.cur_step_num, float(loss.asnumpy().mean()))
        if state.cur_step_num >= self._last_step:
            run_context.request_stop()


def train(plan: Plan, net: Any, reporter: Reporter) -> Sequence[Any]:
    """Train and evaluate, and return the weights."""
    if plan.profile.run.ranks > 1:
        ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    model = build_model(plan, net)
    # A card runs a whole sink of steps between two callbacks. A CPU cannot sink.
    sinks = plan.tier != "cpu"
    round_steps = plan.steps_per_epoch if plan.training.epochs or not sinks else 1
    model.train(
        math.ceil(plan.steps / round_steps),
        load_training_batches(plan, reporter.rank),
        callbacks=_Reporting(reporter, math.inf if sinks else plan.steps),
        dataset_sink_mode=sinks,
        sink_size=round_steps if sinks else -1,
    )
    ms.reset_auto_parallel_context()
    Evaluation(plan, net, reporter).run(plan.steps)
    return net.trainable_params()


def build_model(plan: Plan, net: Any) -> Any:
    scale = plan.training.loss_scale
    return ms.train.Model(
        net,
        Loss(plan),
        build_momentum_optimizer(plan, net.trainable_params(), loss_scale=scale),
        loss_scale_manager=ms.amp.FixedLossScaleManager(scale, drop_overflow_update=False),
        amp_level=plan.profile.run.amp,
        keep_batchnorm_fp32=False,
    )
