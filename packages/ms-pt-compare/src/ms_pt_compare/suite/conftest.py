import os

import pytest

from tierkit.mindspore_setup import DRY_RUN_VARIABLE


@pytest.fixture(autouse=True)
def _shorten_dry_run(monkeypatch: pytest.MonkeyPatch) -> None:
    """Without values every layer differs, and repeating the run dispatches nothing new."""
    if DRY_RUN_VARIABLE in os.environ:
        monkeypatch.setattr("ms_pt_compare.execution.convergence._MAX_RUN_COUNT", 1)
