import os
from pathlib import Path

import pytest

from tierkit import mindspore_setup
from tierkit.hardware.devices import Tier
from tierkit.mindspore_setup import DRY_RUN_VARIABLE
from tierkit.mindspore_support.private_api import require_private_names


@pytest.fixture(autouse=True)
def _open_device(tier: Tier, monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("MS_OM_PATH", str(tmp_path))  # for the compiler's dumps
    mindspore_setup.start_for_checks(tier.name, tier.device_id)
    require_private_names("compile")
    if DRY_RUN_VARIABLE in os.environ:  # without values, a search for the cause would only add errors
        monkeypatch.setattr("ut_compile.comparison.modes.find_differences", lambda *_: [])
