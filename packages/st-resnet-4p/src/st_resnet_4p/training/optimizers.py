"""Momentum, alone or inside LARS."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.config.profile import Momentum
from st_resnet_4p.training import schedules


def is_matrix(weight: Any) -> bool:
    """BatchNorm's weights and biases are not, and get neither weight decay nor LARS."""
    return bool(weight.ndim > 1)


def build_momentum_optimizer(plan: Plan, weights: Sequence[Any], *, loss_scale: float = 1.0) -> Any:
    training = plan.training
    groups: list[dict[str, Any]] = [
        {
            "params": [weight for weight in weights if is_matrix(weight)],
            "weight_decay": training.weight_decay,
        },
        {"params": [weight for weight in weights if not is_matrix(weight)], "weight_decay": 0.0},
        {"order_params": list(weights)},
    ]
    groups = [group for group in groups if group.get("params") != []]  # a user's net may lack either kind
    rates = ms.Tensor(schedules.compute_rates(training, plan.steps, plan.steps_per_epoch))

    def create_momentum(params: Sequence[Any], scale: float) -> Any:
        if training.nesterov and training.momentum and plan.tier == "cpu":  # where nn.Momentum ignores it
            return nn.SGD(params, rates, training.momentum, nesterov=True, loss_scale=scale)
        return nn.Momentum(params, rates, training.momentum, loss_scale=scale, use_nesterov=training.nesterov)

    if not (isinstance(training, Momentum) and training.lars_coefficient):
        return create_momentum(groups, loss_scale)
    return Lars(create_momentum(list(weights), 1.0), training, loss_scale)


class Lars(nn.Optimizer):
    """LARS (You et al., arXiv:1708.03888) around Momentum. `nn.LARS` is deprecated, and has no CPU kernel."""

    def __init__(self, inner: Any, settings: Momentum, loss_scale: float):
        super().__init__(0.0, list(inner.parameters), loss_scale=loss_scale)
        self.inner = inner
        self.are_matrices = tuple(map(is_matrix, inner.parameters))
        self.decay, self.coefficient = settings.weight_decay, settings.lars_coefficient
        self.epsilon = settings.lars_epsilon
        self.map, self.square, self.sum, self.sqrt = ops.Map(), ops.Square(), ops.ReduceSum(), ops.Sqrt()

    def construct(self, gradients: Any) -> Any:
        return self.inner(
            self.map(self._compute_direction, self.parameters, self.scale_grad(gradients), self.are_matrices)
        )

    def _compute_direction(self, weight: Any, gradient: Any, of_matrix: bool) -> Any:
        if not of_matrix:
            return gradient
        weight_norm = self.sqrt(self.sum(self.square(weight)))
        gradient_norm = self.sqrt(self.sum(self.square(gradient)))
        trust = self.coefficient * weight_norm / (gradient_norm + self.decay * weight_norm + self.epsilon)
        trust = ops.select(weight_norm * gradient_norm > 0, trust, ops.ones_like(trust))
        return trust * (gradient + self.decay * weight)
