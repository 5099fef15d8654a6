"""The first step again, in one process and with no collective: `python -m
st_resnet_4p.training.first_step PLAN`.

It takes the four batches that the ranks saved, averages their gradients, makes the optimizer's step, and
writes down how far the ranks' step was from that.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.training.rank import start_mindspore
from tierkit.models.arrays import measure_difference
from tierkit.system.files import write_json
from tierkit.system.processes import exit_with_parent


def measure_first_step(plan: Plan) -> dict[str, Any]:
    """For each weight tensor, the distance between the two steps, relative to the length of this one.

    The errors are None for a net that is random in training, as with dropout.
    """
    ms = start_mindspore(plan, 0)
    from st_resnet_4p.training.network import Loss
    from st_resnet_4p.training.optimizers import build_momentum_optimizer
    from st_resnet_4p.training.user_network import build_network
    from tierkit.device_precision import measure_device_precision

    precision, net, ranks = measure_device_precision(), build_network(plan), plan.profile.run.ranks
    weights = net.trainable_params()
    before = [weight.asnumpy().copy() for weight in weights]
    gradient_cell = ms.value_and_grad(ms.nn.WithLossCell(net, Loss(plan)).set_train(), None, weights)
    totals = [np.zeros(weight.shape) for weight in weights]
    for rank in range(ranks):
        with np.load(plan.get_rank_path(rank, ".npz")) as saved:
            batch = ms.Tensor(saved["images"]), ms.Tensor(saved["labels"])
        loss, gradients = gradient_cell(*batch)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient.asnumpy()
    if plan.profile.net.path and float(loss) != float(gradient_cell(*batch)[0]):
        return {"errors": None}
    build_momentum_optimizer(plan, weights)(tuple(ms.Tensor(total / ranks, ms.float32) for total in totals))
    with np.load(plan.get_rank_path(0, ".npz")) as saved:
        errors = {
            weight.name: measure_difference(saved[f"arr_{index}"] - old, weight.asnumpy() - old).relative_l2
            for index, (weight, old) in enumerate(zip(weights, before, strict=True))
        }
    return {"errors": errors, "device_errors": precision.errors}


if __name__ == "__main__":
    exit_with_parent()
    job_plan = Plan.read(Path(sys.argv[1]))
    write_json(job_plan.directory / "first_step.json", measure_first_step(job_plan))
