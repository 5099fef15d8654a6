"""The processes behind --isolate.

    server       imports MindSpore once, and no test file
    - runner     a fork for each test file: a pytest session that collects only that file
      - test     a fork for each test

A fork hangs once its parent has run an operator. So a runner whose file did that at import (its threads
show it) runs one test itself and ends. All three talk to pytest over one connection, one at a time.
"""

import gc
import importlib
import importlib.metadata
import importlib.util
import io
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import psutil
import pytest
from _pytest._io import TerminalWriter

from tierkit import mindspore_setup
from tierkit.plugin import RUNNER_NAME
from tierkit.system.processes import exit_with_parent
from tierkit.system.supervision import initialize_worker

_SCALAR_TYPES = (str, int, float, bool, type(None))


class Runner:
    """The plugin of a runner's session."""

    __name__ = RUNNER_NAME

    def __init__(self, connection: Connection, path: str):
        self._connection = connection
        self._path = path
        self._items: dict[tuple[str, ...], pytest.Item] = {}
        self._reports: list[pytest.TestReport] = []
        self._problem: tuple[str, str] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.args = [self._path]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        chain = item.listchain()
        file = next(index for index, node in enumerate(chain) if isinstance(node, pytest.File))
        self._items[tuple(node.name for node in chain[file + 1 :])] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            self._problem = (report.outcome, text)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        can_fork = psutil.Process().num_threads() == 1
        session.config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]  # or each fork clears it
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            reporter._tw = TerminalWriter(io.StringIO())  # its progress is not the test's output
        gc.freeze()
        tests = [(names, item.location[1], _serialize_marks(item)) for names, item in self._items.items()]
        self._connection.send(("collected", tests, self._problem))
        while names := self._connection.recv():
            if can_fork:
                self._connection.send(("ended", _run_in_fork(partial(self._run_test, names))))
            else:
                self._run_test(names)
                break
        os._exit(0)  # before pytest writes its cache, JUnit file and summary

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def _run_test(self, names: tuple[str, ...]) -> None:
        """Through pytest's own protocol, so that plugins can repeat the test or limit its time."""
        self._connection.send(("started", os.getpid()))
        item = self._items[names]
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        _save_coverage()
        serialize_report = partial(item.config.hook.pytest_report_to_serializable, config=item.config)
        self._connection.send(("reports", [serialize_report(report=report) for report in self._reports]))


def _save_coverage() -> None:
    """pytest-cov saves at a session's end, which no runner reaches. pytest's own process combines the
    files."""
    if (module := sys.modules.get("coverage")) and (coverage := module.Coverage.current()):
        coverage.save()


def _serialize_marks(item: pytest.Item) -> list[tuple[str, list[Any], dict[str, Any]]]:
    """The item's markers with their scalar arguments, which is enough to select and schedule it."""
    return [
        (
            mark.name,
            [value for value in mark.args if type(value) in _SCALAR_TYPES],
            {name: value for name, value in mark.kwargs.items() if type(value) in _SCALAR_TYPES},
        )
        for mark in item.iter_markers()
    ]


def _run_in_fork(function: Callable[[], object]) -> int:
    """Call `function` in a forked child, and return its exit code."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        exit_with_parent()
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve_requests(connection: Connection) -> None:
    initialize_worker()
    sys.path[:] = connection.recv()
    if importlib.util.find_spec("mindspore"):
        mindspore_setup.start_mindspore()
    for plugin in importlib.metadata.entry_points(group="pytest11"):
        if plugin.dist and plugin.dist.name in ("hypothesis", "pytest-xdist", "tierkit"):
            plugin.load()
    importlib.import_module("tierkit.plugin.selection")
    gc.freeze()  # or each fork's first collection copies every page of MindSpore's objects
    while True:
        path, arguments = connection.recv()
        connection.send(("closed", _run_in_fork(partial(pytest.main, arguments, [Runner(connection, path)]))))


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
