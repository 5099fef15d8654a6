"""The timeout of a check, and the redirection of MindSpore's logs and dump files."""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from unittest import mock

LOG_NAME = "mindspore.log"
GRACE_SECONDS = 5
_RETRY_SECONDS = 0.5  # the compiler swallows some of the exceptions that are raised inside it
_LOG_TAIL_BYTES = 200_000


class CheckTimeout(BaseException):
    """Not an Exception, so that no `except Exception` in the user's net can swallow it."""


class Watchdog:
    """Holds the check's current stage and its deadline. `on_call` precedes each call of the net."""

    def __init__(self, work_directory: Path, seconds: float, on_call: Callable[[], None] | None = None):
        self.phase = ""
        self.stage = "preparing the net"
        self._work_directory = work_directory
        self._deadline = time.monotonic() + seconds
        self._on_call = on_call
        self._is_in_call = False

    @contextlib.contextmanager
    def guard_process(self) -> Iterator[None]:
        directory = str(self._work_directory)
        # MindSpore writes rank_0/om/analyze_fail.ir into the current directory unless it is given another.
        with (
            mock.patch.dict(os.environ, MS_OM_PATH=directory, MS_COMPILER_CACHE_PATH=directory),
            self._redirect_log(),
            self._set_alarm(),
            _freeze_heap(),
        ):
            yield

    @contextlib.contextmanager
    def guard_call(self, stage: str) -> Iterator[None]:
        """Wrap a call of the net. Only there is it safe to interrupt the check."""
        self.stage = stage
        if self._on_call:
            self._on_call()
        self._is_in_call = True
        try:
            self._raise_if_expired()
            yield
        except Exception:
            self._raise_if_expired()  # the compiler may have wrapped our exception in its own
            raise
        finally:
            self._is_in_call = False

    def _raise_if_expired(self, _number: int = 0, _frame: FrameType | None = None) -> None:
        if self._is_in_call and time.monotonic() >= self._deadline:
            raise CheckTimeout

    @contextlib.contextmanager
    def _set_alarm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        start = time.monotonic()
        handler = signal.signal(signal.SIGALRM, self._raise_if_expired)
        delay, interval = signal.setitimer(
            signal.ITIMER_REAL, max(self._deadline - start, 1e-3), _RETRY_SECONDS
        )
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
            if delay:  # the caller's own alarm, such as pytest-timeout's
                signal.setitimer(signal.ITIMER_REAL, max(delay - (time.monotonic() - start), 1e-3), interval)

    @contextlib.contextmanager
    def _redirect_log(self) -> Iterator[None]:
        """Send MindSpore's log to a file. A crash or a hang in C++ still prints the stack on the terminal."""
        sys.stderr.flush()
        terminal, was_enabled = os.dup(2), faulthandler.is_enabled()
        with (self._work_directory / LOG_NAME).open("ab") as log:
            os.dup2(log.fileno(), 2)
        if not was_enabled:
            faulthandler.enable(terminal)
        faulthandler.dump_traceback_later(
            max(self._deadline - time.monotonic(), 0) + GRACE_SECONDS / 2, file=terminal
        )
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            if not was_enabled:
                faulthandler.disable()
            sys.stderr.flush()
            os.dup2(terminal, 2)
            os.close(terminal)

    def read_log(self) -> str:
        return read_log(self._work_directory)


def read_log(work_directory: Path) -> str:
    """The end of what MindSpore has logged."""
    with (work_directory / LOG_NAME).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")


@contextlib.contextmanager
def _freeze_heap() -> Iterator[None]:
    """MindSpore collects all garbage before each compilation, which is half the cost of a small one."""
    was_frozen = gc.get_freeze_count() > 0
    if not was_frozen:
        gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
