"""Training step by step: the gradients, their sums over the ranks, and the update."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.events import Reporter
from st_resnet_4p.training.collectives import FusedSum, GatheredProduct, SeparateSums
from st_resnet_4p.training.evaluation import Evaluation
from st_resnet_4p.training.layers import MatmulConv, list_layers
from st_resnet_4p.training.loaders import load_training_batches
from st_resnet_4p.training.network import Loss
from st_resnet_4p.training.optimizers import build_momentum_optimizer, is_matrix
from st_resnet_4p.training.thor import Curvature, Preconditioned


class Gradients(nn.Cell):
    """A batch's loss, the weights' gradients as a mean over the ranks, and the probes' own gradients.

    The gradients are in the order of `weights`: vectors first, then matrices by how they are sent.
    """

    def __init__(self, plan: Plan, net: Any, weights: Sequence[Any], probes: Sequence[Any] = ()):
        super().__init__(auto_prefix=False)
        run = plan.profile.run
        gathered = _gather_thin_layers(plan, net) if run.gather_thin_layers and run.ranks > 1 else {}
        matrices = [weight for weight in weights if is_matrix(weight) and weight.name not in gathered]
        small = [weight for weight in weights if not is_matrix(weight)]
        small += [weight for weight in matrices if weight.size < run.fuse_below]
        large = [weight for weight in matrices if weight.size >= run.fuse_below]
        self.weights = ms.ParameterTuple([*small, *large, *gathered.values()])
        self.ranks, self.count = run.ranks, len(weights)
        self.small_end, self.large_end = len(small), len(small) + len(large)
        self.net, self.loss = net, Loss(plan)
        self.sum_small, self.sum_large = FusedSum(small, run.ranks), SeparateSums(run.ranks)
        self.differentiate = ms.value_and_grad(self.compute_loss_term, None, [*self.weights, *probes])
        self.set_train()

    def compute_loss_term(self, images: Any, labels: Any) -> Any:
        # Dividing here makes the sum over ranks a mean, and saves a pass over the gradients.
        return self.loss(self.net(images), labels) / self.ranks

    def construct(self, images: Any, labels: Any) -> Any:
        share, gradients = self.differentiate(images, labels)
        return share * self.ranks, self.sum_small(gradients[: self.small_end]) + gradients[self.small_end :]

    def __call__(self, images: Any, labels: Any) -> Any:
        loss, found = super().__call__(images, labels)
        # These sums get a graph of their own. In one that also computes, MindSpore's kernel threads spin
        # while the ranks exchange data, and take the processor from that exchange.
        large = found[self.small_end : self.large_end]
        sums = self.sum_large(*large) if large else ()
        return (
            loss,
            (*found[: self.small_end], *sums, *found[self.large_end : self.count]),
            found[self.count :],
        )


def _gather_thin_layers(plan: Plan, net: Any) -> dict[str, Any]:
    """Switch to `GatheredProduct` in the layers that have less to send that way, and return their weights."""
    weights = {}
    for layer in list_layers(net):
        gathered = plan.global_batch * layer.shape.output_size**2 * (layer.fan_in + layer.shape.outputs)
        if isinstance(layer, MatmulConv) and gathered < layer.weight.size:
            del layer.product
            layer.product = GatheredProduct(layer.shape.outputs, layer.fan_in)
            weights[layer.weight.name] = layer.weight
    return weights


def train(plan: Plan, net: Any, reporter: Reporter) -> Sequence[Any]:
    """Train and evaluate, and return the weights."""
    run, weights = plan.profile.run, net.trainable_params()
    curvature = Curvature(plan, list_layers(net)) if plan.job == "thor" else None
    gradient_cell = Gradients(plan, net, weights, curvature.probes if curvature else ())
    optimizer = build_momentum_optimizer(plan, gradient_cell.weights)
    if curvature:
        optimizer = Preconditioned(optimizer, curvature.inverses)
    evaluation = Evaluation(plan, net, reporter)
    epoch = load_training_batches(plan, reporter.rank).create_tuple_iterator()
    batches = (batch for _ in range(plan.steps + 1) for batch in epoch)
    for step, (images, labels) in enumerate(batches):
        loss, gradients, signals = gradient_cell(images, labels)
        # Evaluation comes between a forward pass and its update, when BatchNorm's statistics belong to the
        # present weights. So the last pass is made for those statistics alone.
        if step == plan.steps or (step and run.evaluate_every and step % run.evaluate_every == 0):
            float(loss)  # the pass has to end before the clock is paused
            with reporter.throughput.paused():
                accuracy = evaluation.run(step)
            if step == plan.steps or 0 < run.stop_at_accuracy <= accuracy:
                break
        if curvature:
            curvature.update_inverses(step, signals)
        optimizer(ms.mutable(gradients))  # a plain tuple would be a constant, compiled in at every step
        del gradients, signals  # or the next pass would need memory for a second set
        gradient_cell.weights[-1].asnumpy()  # waits for the update
        reporter.report_steps(step + 1, float(loss))
        if step == 0 and plan.checks_first_step:
            with reporter.throughput.paused():
                after = [weight.asnumpy() for weight in weights] if reporter.rank == 0 else []
                batch = {"images": images.asnumpy(), "labels": labels.asnumpy()}
                np.savez(plan.get_rank_path(reporter.rank, ".npz"), *after, **batch)
    return weights
