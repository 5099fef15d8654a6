"""--tier and --level: choosing the tests, listing those that nothing can choose, and opening the device."""

import os
import platform
import sys
from collections.abc import Generator
from typing import Any

import pytest

from tierkit import mindspore_setup
from tierkit.errors import MissingPrivateNameError
from tierkit.hardware.tiers import TIER_VARIABLE
from tierkit.plugin.marker_rules import (
    DEFAULT_DEVICE_COUNT,
    WHOLE_MACHINE,
    Host,
    get_skip_reason,
    select_test,
)
from tierkit.plugin.options import get_run_tier
from tierkit.reporting.runs import NOT_RUN_PREFIX

DESELECTED_KEY = pytest.StashKey[dict[str, str]]()
_MAX_LISTED_TEST_COUNT = 20


def get_required_device_count(item: pytest.Item) -> int | None:
    """How many cards a whole-machine test needs; None for any other test."""
    marks = (mark for mark in item.iter_markers() if mark.name in WHOLE_MACHINE)
    return next((mark.kwargs.get("cards", DEFAULT_DEVICE_COUNT) for mark in marks), None)


class SelectionPlugin:
    def __init__(self, config: pytest.Config):
        self._config = config
        self._tier = get_run_tier(config) if config.option.tier else None
        self._deselected = config.stash[DESELECTED_KEY] = {}
        self._has_executed_test = False
        if self._tier:
            patch = pytest.MonkeyPatch()
            config.add_cleanup(patch.undo)
            patch.setenv(TIER_VARIABLE, self._tier.name)
            # MindSpore's own test helpers read these.
            os.environ.setdefault("DEVICE_TARGET", mindspore_setup.DEVICE_TARGETS[self._tier.name])
            if self._tier.cards:
                os.environ.setdefault("DEVICE_ID", str(self._tier.device_id))

    def pytest_report_header(self) -> str | None:
        return f"tier: {self._tier.name} ({self._tier.reason})" if self._tier else None

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        host = Host("arm" if platform.machine().lower() in ("aarch64", "arm64") else "x86", sys.platform)
        kept: list[pytest.Item] = []
        dropped: list[pytest.Item] = []
        for item in items:
            selection = select_test(
                {mark.name for mark in item.iter_markers()}, self._tier, config.option.level, host
            )
            (kept if selection.selected else dropped).append(item)
            if selection.problem:
                self._deselected[item.nodeid] = selection.problem
        items[:] = kept
        config.hook.pytest_deselected(items=dropped)
        if hasattr(config, "workeroutput"):
            config.workeroutput["tierkit_left_out"] = self._deselected

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._tier is None:
            return
        marks = {mark.name for mark in item.iter_markers()}
        simulating = "MS_SIMULATION_LEVEL" in os.environ
        if reason := get_skip_reason(
            marks, self._tier, get_required_device_count(item) or 1, simulating=simulating
        ):
            pytest.skip(reason)
        if "mindspore" in sys.modules:  # left alone, MindSpore would pick a device of its own
            mindspore_setup.start_mindspore(self._tier.name, self._tier.device_id)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and call.excinfo.errisinstance(MissingPrivateNameError):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(call.excinfo.value))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_expected_failure = not getattr(report, "wasxfail", NOT_RUN_PREFIX).startswith(NOT_RUN_PREFIX)
        self._has_executed_test |= report.when == "call" and (not report.skipped or is_expected_failure)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._deselected.update(getattr(node, "workeroutput", {}).get("tierkit_left_out", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._has_no_executed_test():
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._deselected:
            terminalreporter.section(f"{len(self._deselected)} left out for their markers", yellow=True)
            shown = list(self._deselected.items())[
                : None if self._config.option.verbose > 0 else _MAX_LISTED_TEST_COUNT
            ]
            for test, problem in shown:
                terminalreporter.line(f"{test}: {problem}")
            if len(shown) < len(self._deselected):
                terminalreporter.line(f"and {len(self._deselected) - len(shown)} more; -v lists all")
        if self._has_no_executed_test():
            terminalreporter.line("No test ran, so nothing was checked.", red=True)

    def _has_no_executed_test(self) -> bool:
        is_worker = hasattr(self._config, "workerinput")
        return not (self._has_executed_test or is_worker or self._config.option.collectonly)
