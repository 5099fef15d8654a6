"""Child processes that never outlive their job."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import psutil

_PR_SET_PDEATHSIG = 1
_OWNER = "TIERKIT_OWNER_PID"


_JobT = TypeVar("_JobT", bound="Job")


class Job:
    """A command and everything that it starts. Leaving the `with` block kills them all.

    Members are found by a tag in their environment, so those that were orphaned or started a session
    of their own (as msrun's workers do) are found too. The job has its own session: Ctrl-C reaches only
    the caller. `env` adds to the caller's environment; other options go to `subprocess.Popen`.
    """

    def __init__(self, command: Sequence[Any], *, env: Mapping[str, str] | None = None, **options: Any):
        self._tag = f"TIERKIT_JOB_{uuid.uuid4().hex}"
        options.setdefault("stdin", subprocess.DEVNULL)
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {}), self._tag: "1", _OWNER: str(os.getpid())},
            start_new_session=True,
            **options,
        )

    def list_processes(self) -> list[psutil.Process]:
        """The job's living processes."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if self._tag in (process.info["environ"] or ())
        ]

    def stop_processes(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        while members := self.list_processes():  # again, in case one started another meanwhile
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        self.process.wait()

    def __enter__(self: _JobT) -> _JobT:
        return self

    def __exit__(self, *_error: object) -> None:
        self.stop_processes()
        for stream in (self.process.stdin, self.process.stdout, self.process.stderr):
            if stream:
                with contextlib.suppress(BrokenPipeError):
                    stream.close()


def exit_with_parent() -> None:
    """Call this first in a worker: Linux then kills it when its parent dies, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Linux sends nothing for a parent that died while this process was starting.
    if _OWNER in os.environ and not _is_descendant_of(int(os.environ[_OWNER])):
        os._exit(1)


def _is_descendant_of(pid: int) -> bool:
    ancestor = os.getppid()
    with contextlib.suppress(psutil.Error):
        while ancestor not in (pid, 0):
            ancestor = psutil.Process(ancestor).ppid()
    return ancestor == pid


def describe_exit(returncode: int) -> str:
    """For messages: "was killed by SIGSEGV" or "exited with code 1"."""
    if returncode < 0:
        return f"was killed by {signal.Signals(-returncode).name}"
    return f"exited with code {returncode}"
