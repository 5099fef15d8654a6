"""Train ResNet-50 on four ranks with Momentum and THOR, behind gates."""

from typing import TYPE_CHECKING

from tierkit.system.importing import create_lazy_getattr

if TYPE_CHECKING:
    from st_resnet_4p.api import train
    from st_resnet_4p.launcher.placement import Nodes
    from st_resnet_4p.reporting.report import Report

__all__ = ["Nodes", "Report", "train"]
__getattr__ = create_lazy_getattr(
    __name__, api=["train"], **{"reporting.report": ["Report"], "launcher.placement": ["Nodes"]}
)
