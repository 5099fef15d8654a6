"""A nox session that runs beside the calling one."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ci.bootstrap import ROOT


@contextmanager
def run_in_background(session_name: str, *arguments: str) -> Iterator[Callable[[], bool]]:
    """Yields a function that waits for the session, prints its output and returns whether it passed."""
    command = [sys.executable, "-m", "nox", "-s", session_name, "--", *arguments]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):

        def wait_for_session() -> bool:
            exit_code = process.wait()
            log.seek(0)
            print(log.read(), flush=True)
            return exit_code == 0

        try:
            yield wait_for_session
        finally:
            process.terminate()
