import sys
from pathlib import Path

import pytest

from tierkit import mindspore_setup

mindspore_setup.prepare_process()
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session", autouse=True)
def _disable_operator_threads():
    """As in the command's own worker. On a busy machine these tests take several times longer without it."""
    if "mindspore" in sys.modules:  # unit/ needs no framework
        from tierkit.mindspore_support import private_api

        private_api.disable_operator_threads()
