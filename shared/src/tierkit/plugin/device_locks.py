"""Sharing a machine between pytest-xdist workers: a card for each, and whole-machine tests alone."""

import fcntl
import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from tierkit.plugin.options import get_run_tier
from tierkit.plugin.selection import get_required_device_count


class DeviceAllocatorPlugin:
    """Runs in the controller."""

    def __init__(self, config: pytest.Config):
        self._tier = get_run_tier(config) if config.option.tier else None
        self._free_device_ids = [device.device_id for device in self._tier.cards] if self._tier else []
        self._requested_count = len(config.option.tx)
        self._locks = tempfile.TemporaryDirectory(prefix="tierkit-")
        config.add_cleanup(self._locks.cleanup)
        if self._free_device_ids:
            config.option.tx = config.option.tx[: len(self._free_device_ids)]

    def pytest_report_header(self) -> str | None:
        if self._tier and 0 < len(self._tier.cards) < self._requested_count:
            return (
                f"workers: {len(self._tier.cards)}, not {self._requested_count}: each needs a card of its own"
            )
        return None

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["tierkit_locks"] = self._locks.name
        if self._tier:
            node.workerinput["tierkit_tier"] = self._tier.name
        if self._free_device_ids:
            node.workerinput["tierkit_card"] = self._free_device_ids.pop(0)

    def pytest_testnodedown(self, node: Any) -> None:
        if "tierkit_card" in node.workerinput:  # for the worker that replaces a crashed one
            self._free_device_ids.append(node.workerinput.pop("tierkit_card"))


class DeviceLockPlugin:
    """Runs in each worker."""

    def __init__(self, workerinput: dict[str, Any]):
        self._locks = Path(workerinput["tierkit_locks"])
        if "tierkit_card" in workerinput:
            os.environ["DEVICE_ID"] = str(workerinput["tierkit_card"])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with (self._locks / "queue").open("w") as queue, (self._locks / "machine").open("w") as machine:
            # A whole-machine test holds the queue while it waits, so that small tests cannot starve it.
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(machine, fcntl.LOCK_EX if get_required_device_count(item) else fcntl.LOCK_SH)
            fcntl.flock(queue, fcntl.LOCK_UN)
            try:
                return (yield)
            finally:
                fcntl.flock(machine, fcntl.LOCK_UN)  # closing is not enough if the test has forked
