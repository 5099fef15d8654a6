import gc
from collections.abc import Iterator

import pytest

from tierkit import mindspore_setup
from tierkit.hardware.devices import Tier
from tierkit.mindspore_support.private_api import require_private_names, reset_autodiff


@pytest.fixture(scope="session", autouse=True)
def _short_collections() -> None:
    """MindSpore collects garbage at each compilation. Spare it the walk through its own modules."""
    mindspore_setup.start_mindspore()
    gc.freeze()


@pytest.fixture(autouse=True)
def _on_the_tier(tier: Tier) -> Iterator[None]:
    mindspore_setup.start_for_checks(tier.name, tier.device_id)
    require_private_names("fit")
    yield
    reset_autodiff()  # So that one failure does not spread to the next test.
