"""The classifier that a job trains: the user's, or the package's ResNet."""

import random
from typing import Any

import mindspore as ms
from mindspore import nn

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.training.network import ResNet
from tierkit.errors import InputError
from tierkit.models.loading import load_net, parse_net


def build_network(plan: Plan) -> Any:
    """One seed gives the same weights on every rank."""
    settings, seed = plan.profile.net, plan.profile.run.seed
    if not settings.path:
        return ResNet(plan)
    ms.set_seed(seed)  # NumPy's too
    random.seed(seed)
    net = load_net(parse_net(settings.path, settings.args))
    if not isinstance(net, nn.Cell) or not net.trainable_params():
        raise InputError(f"{settings.path} must give a mindspore.nn.Cell that has trainable parameters")
    net.init_parameters_data()
    return net
