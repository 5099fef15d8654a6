"""Worker processes whose crash or hang can be attributed to a line of the user's code."""

import faulthandler
import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from traceback import FrameSummary
from typing import IO, Any

from tierkit.system.processes import Job, exit_with_parent

_STACK_DESCRIPTOR_VARIABLE = "TIERKIT_STACK_DESCRIPTOR"
# faulthandler does not signal that it has finished writing.
_STACK_DUMP_SECONDS = 0.5


def initialize_worker() -> None:
    """Call this first in a worker. It then exits with its parent, and dumps its stack on a crash or on
    `request_stack_dump`: to its `SupervisedProcess`, or else to standard error."""
    exit_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a framework's core file takes gigabytes
    descriptor = int(os.environ.pop(_STACK_DESCRIPTOR_VARIABLE, 2))
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(signal.SIGUSR1, descriptor, all_threads=True)


def request_stack_dump(pid: int) -> None:
    os.kill(pid, signal.SIGUSR1)
    time.sleep(_STACK_DUMP_SECONDS)


def parse_stack_dump(text: str) -> list[FrameSummary]:
    """The frames of the last stack that faulthandler printed (the main thread's), outermost first."""
    last_stack = text.rpartition("most recent call first")[2]
    matches = re.findall(r'^  File "(.+)", line (\d+) in (.*)', last_stack, re.MULTILINE)
    return [FrameSummary(file, int(line), name) for file, line, name in reversed(matches)]


class SupervisedProcess(Job):
    """A job that calls `initialize_worker`. Its output goes to `log_file`, or to a temporary file."""

    def __init__(
        self,
        command: Sequence[Any],
        *,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        log_file: IO[bytes] | None = None,
        **options: Any,
    ):
        self._log_file = log_file or tempfile.TemporaryFile()  # noqa: SIM115
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(
            command,
            env={**(env or {}), _STACK_DESCRIPTOR_VARIABLE: str(self._stack_file.fileno())},
            pass_fds=[*pass_fds, self._stack_file.fileno()],
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
            **options,
        )

    def read_log(self) -> str:
        return _read_file(self._log_file)

    def read_stack_dump(self) -> str:
        """What faulthandler has written, after a crash or `request_stack_dump`."""
        return _read_file(self._stack_file)

    def __exit__(self, *error: object) -> None:
        with self._log_file, self._stack_file:
            super().__exit__(*error)


def _read_file(file: IO[bytes]) -> str:
    # The worker shares the file offset, so seeking would move its next write.
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
