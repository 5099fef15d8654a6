import sys
import tempfile
from pathlib import Path

import pytest

from tierkit import mindspore_setup

mindspore_setup.prepare_process()
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """The user's current directory, empty. Temporary files go beside it."""
    for name in ("work here", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work here")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "work here"
