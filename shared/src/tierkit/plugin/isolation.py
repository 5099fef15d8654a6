"""--isolate, in pytest's own process: it imports no test file, and holds a proxy item for each test."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal

import pytest

from tierkit.plugin.options import get_run_tier
from tierkit.system.importing import build_module_command
from tierkit.system.processes import Job, describe_exit
from tierkit.system.supervision import request_stack_dump

_Listing = list[tuple[tuple[str, ...], int | None, list[Any]]]  # names below the file, line, markers


class _ProcessLostError(Exception):
    """A process died or hung. The message ends a sentence that begins "The test's process"."""


class _Server:
    """The client of `fork_server`. It is started when first needed, and again after a hang."""

    def __init__(self, config: pytest.Config):
        self._config = config
        self._directory = tempfile.TemporaryDirectory(prefix="tierkit-")
        self._log_path = Path(self._directory.name, "output")
        self._log_path.touch()
        self._log = self._log_path.open(encoding="utf-8", errors="replace")
        self._job: Job | None = None
        self._open_file: Path | None = None
        self._runners = 0

    def collect(self, path: Path) -> tuple[_Listing, tuple[str, str] | None]:
        """Start a runner for the file; return its tests, and the error or skip that its import met."""
        if self._job is None:
            self._start_server()
        if self._open_file:
            self._connection.send(None)
            self._receive_message(time.monotonic(), self._config.option.deadline)
        self.read_new_output()
        self._connection.send((str(path), self._build_arguments()))
        kind, *content = self._receive_message(time.monotonic(), self._config.option.deadline)
        if kind != "collected":
            raise _ProcessLostError(describe_exit(content[0]))
        self._open_file = path
        return content[0], content[1]

    def run(self, path: Path, names: tuple[str, ...], timeout: float) -> list[dict[str, Any]]:
        """Run one test, and return its serialized reports."""
        if self._open_file != path:
            self.collect(path)
        self.read_new_output()
        self._connection.send(names)
        start, pid, reports = time.monotonic(), None, None
        while True:
            kind, content = self._receive_message(start, timeout, pid)
            if kind == "started":
                pid = content
            elif kind == "reports":
                reports = content
            elif reports is None:
                raise _ProcessLostError(describe_exit(content))
            else:
                return reports

    def read_new_output(self) -> str:
        return self._log.read()

    def close(self) -> None:
        self._stop_server()
        self._log.close()
        self._directory.cleanup()

    def _start_server(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection, self._log_path.open("ab") as log:
            self._job = Job(
                build_module_command("tierkit.plugin.fork_server", child_connection.fileno()),
                pass_fds=[child_connection.fileno()],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self._config.invocation_params.dir,
            )
        self._connection.send(sys.path)

    def _stop_server(self) -> None:
        if self._job:
            self._job.stop_processes()
            self._connection.close()
        self._job = self._open_file = None

    def _receive_message(self, start: float, timeout: float, pid: int | None = None) -> Any:
        try:
            if self._connection.poll(max(0, start + timeout - time.monotonic())):
                message = self._connection.recv()
                if message[0] == "closed":
                    self._open_file = None
                return message
            if pid:
                request_stack_dump(pid)
            what = f"did not end within {timeout:g} s (--deadline)"
        except (EOFError, OSError):
            what = "was lost, with the server that started it"
        self._stop_server()
        raise _ProcessLostError(what)

    def _build_arguments(self) -> list[str]:
        config = self._config
        self._runners += 1
        base = config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]
        options = [
            "-s",
            f"--basetemp={base}/file{self._runners}",
            "-W",
            "ignore::pytest.PytestAssertRewriteWarning",
        ]
        options += ["-n0"] if hasattr(config.option, "numprocesses") else []
        options += ["--cov-append"] if getattr(config.option, "cov_source", None) else []
        options += ["--tier", get_run_tier(config).name] if config.option.tier else []
        user_arguments = list(map(str, config.invocation_params.args))
        end = user_arguments.index("--") if "--" in user_arguments else len(user_arguments)
        return [*user_arguments[:end], *options, *user_arguments[end:]]


_SERVER_KEY = pytest.StashKey[_Server]()


class IsolatedTest(pytest.Item):
    def __init__(self, *, names: tuple[str, ...], line: int | None, marks: list[Any], **options: Any):
        super().__init__(**options)
        self.names, self._line = names, line
        for name, args, kwargs in marks:
            self.add_marker(getattr(pytest.mark, name).with_args(*args, **kwargs))

    def runtest(self) -> None:
        raise AssertionError("IsolationPlugin runs this test in another process")

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.path, self._line, ".".join(self.names)


class IsolatedClass(pytest.Collector):
    def __init__(self, *, tests: _Listing, depth: int, **options: Any):
        super().__init__(**options)
        self._tests, self._depth = tests, depth

    def collect(self) -> Iterator[pytest.Item | pytest.Collector]:
        return _build_children(self, self._tests, self._depth)


class IsolatedFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item | pytest.Collector]:
        server = self.config.stash[_SERVER_KEY]
        try:
            tests, problem = server.collect(self.path)
        except _ProcessLostError as error:
            raise self.CollectError(
                f"The process that imported it {error}.\n{server.read_new_output()}"
            ) from None
        if problem and problem[0] == "skipped":
            pytest.skip(problem[1].removeprefix("Skipped: "), allow_module_level=True)
        if problem:
            raise self.CollectError(problem[1])
        return _build_children(self, tests, 0)


def _build_children(
    parent: pytest.Collector, tests: _Listing, depth: int
) -> Iterator[pytest.Item | pytest.Collector]:
    by_name: dict[str, _Listing] = {}
    for test in tests:
        by_name.setdefault(test[0][depth], []).append(test)
    for name, group in by_name.items():
        names, line, marks = group[0]
        if len(names) == depth + 1:
            yield IsolatedTest.from_parent(parent, name=name, names=names, line=line, marks=marks)
        else:
            yield IsolatedClass.from_parent(parent, name=name, tests=group, depth=depth + 1)


class IsolationPlugin:
    def __init__(self, config: pytest.Config):
        self._server = config.stash[_SERVER_KEY] = _Server(config)
        config.add_cleanup(self._server.close)
        config.option.continue_on_collection_errors = True  # a file that crashes at import fails alone too

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> IsolatedFile:
        return IsolatedFile.from_parent(parent, path=module_path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if not isinstance(item, IsolatedTest):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = self._run_test(item)
        output = self._server.read_new_output()
        if item.config.option.capture == "no":
            sys.stdout.write(output)
        for report in reports:
            report.nodeid = item.nodeid
            if output and (report.when != "setup" or not report.passed):
                report.sections.append(("Captured stdout call", output))
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """pytest-timeout acts in the test's process instead."""
        return isinstance(item, IsolatedTest) or None

    def _run_test(self, item: IsolatedTest, crash_count: int = 0) -> list[pytest.TestReport]:
        config, mark, start = item.config, item.get_closest_marker("deadline"), time.monotonic()
        try:
            stored = self._server.run(item.path, item.names, mark.args[0] if mark else config.option.deadline)
        except _ProcessLostError as error:
            failure = _build_report(item, "call", f"The test's process {error}.", time.monotonic() - start)
            reruns = sys.modules.get("pytest_rerunfailures") if hasattr(config.option, "reruns") else None
            if reruns and crash_count < (reruns.get_reruns_count(item) or 0):
                vars(failure).update(outcome="rerun", rerun=crash_count)
                return [failure, *self._run_test(item, crash_count + 1)]
            return [_build_report(item, "setup"), failure, _build_report(item, "teardown")]
        return [config.hook.pytest_report_from_serializable(config=config, data=data) for data in stored]


def _build_report(
    item: pytest.Item,
    when: Literal["setup", "call", "teardown"],
    failure: str | None = None,
    seconds: float = 0,
) -> pytest.TestReport:
    outcome: Literal["failed", "passed"] = "failed" if failure else "passed"
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when, duration=seconds)
