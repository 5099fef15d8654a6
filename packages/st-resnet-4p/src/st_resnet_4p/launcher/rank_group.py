"""The start and supervision of a job under msrun.

msrun alone does not supervise: it takes half a minute to end after a rank's death, exits 0 on Ctrl-C,
and leaves
its workers running on SIGTERM.
"""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.events import Progress
from st_resnet_4p.launcher.placement import LOOPBACK, Nodes
from tierkit.errors import NotCheckedError
from tierkit.system.processes import Job, describe_exit

RANK_PROGRAM = ("-m", "st_resnet_4p.training.rank")
_WORKER_EXIT_PATTERN = re.compile(r"Worker process (\d+) exit with exception(?:\. Error code: (-?\d+))?")
_WORKER_EXIT_TIMEOUT = 3  # msrun looks at its workers once a second
_LOG_TAIL_LINE_COUNT = 25


def create_python_shim(work_directory: Path) -> dict[str, str]:
    """msrun starts whichever `python` is on PATH. These variables make that this interpreter."""
    (work_directory / "bin").mkdir()
    (work_directory / "bin/python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (work_directory / "bin/python").chmod(0o700)
    # The interpreter's own directory serves where the temporary directory allows no programs.
    directories = [
        str(work_directory / "bin"),
        str(Path(sys.executable).parent),
        os.environ.get("PATH", os.defpath),
    ]
    return {"PATH": os.pathsep.join(directories)}


def start_program(plan: Plan, program: Sequence[Any], log: Path, env: Mapping[str, str]) -> Job:
    # MindSpore drops files into the working directory, so that is the job's own.
    with log.open("wb") as stream:
        return Job(
            [sys.executable, *program], env=env, cwd=plan.directory, stdout=stream, stderr=subprocess.STDOUT
        )


def read_log_tail(path: Path) -> str:
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    shown = [line for line in lines if not line.startswith(("[WARNING]", "[INFO]"))][-_LOG_TAIL_LINE_COUNT:]
    return "\n".join([*shown, f"The log is {path}"])


class RankGroup:
    """One job's ranks on this machine. Leaving the `with` block kills whatever is left of them."""

    def __init__(self, plan: Plan, nodes: Nodes, env: Mapping[str, str]):
        self.plan, self._nodes, self.env = plan, nodes, env
        local_rank_ids = nodes.get_local_ranks(plan.profile.run.ranks)
        self.ranks = {rank: Progress(plan.get_rank_path(rank, ".events")) for rank in local_rank_ids}
        self._msrun_log = plan.directory / "msrun.log"
        self._started = self._last_event_time = time.monotonic()

    def __enter__(self) -> "RankGroup":
        ranks = self.plan.profile.run.ranks
        options = {
            "worker_num": ranks,
            "local_worker_num": len(self.ranks),
            "node_rank": self._nodes.node_rank,
            "master_addr": self._nodes.master_addr,
            "master_port": self._nodes.master_port or _find_free_port(),
            "cluster_time_out": -1,
            "worker_log_name": "rank",
            "tail_worker_log": ranks,  # no such rank, so no log is copied into msrun's
            "join": True,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        program = ["-m", "st_resnet_4p.launcher.msrun", *flags, "python", *RANK_PROGRAM, self.plan.write()]
        self._job = start_program(self.plan, program, self._msrun_log, self.env)
        return self

    def __exit__(self, *_error: object) -> None:
        self.stop_ranks()

    def stop_ranks(self) -> None:
        self._job.stop_processes()

    def is_done(self) -> bool:
        """Read the ranks' new events. Raises NotCheckedError if one died or a deadline has passed."""
        code = self._job.process.poll()
        exited_ranks = [rank for rank, progress in self.ranks.items() if _has_ended(progress)]
        if [progress for progress in self.ranks.values() if progress.read()]:
            self._last_event_time = time.monotonic()
        unfinished = [rank for rank, progress in self.ranks.items() if progress.latest["stage"] != "done"]
        dead = [rank for rank in unfinished if rank in exited_ranks]
        if dead or self._find_worker_exit():
            raise NotCheckedError(self._describe_rank_failure(dead))
        if code is not None and (code or unfinished):
            raise self._create_error(f"msrun {describe_exit(code)}\n{read_log_tail(self._msrun_log)}")
        if not unfinished and self.plan.tier == "cpu" and len(self.ranks) == self.plan.profile.run.ranks:
            return True  # MindSpore takes seconds to exit, and no card or other node needs that
        if code is None:
            self._check_scheduler()
            self._check_deadlines()
        return code is not None

    def _find_worker_exit(self, wait: float = 0) -> re.Match[str] | None:
        """msrun's line about a failed worker. Only that process learns the exit code."""
        deadline = time.monotonic() + wait
        while not (found := _WORKER_EXIT_PATTERN.search(self._msrun_log.read_text(errors="replace"))):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.1)
        return found

    def _describe_rank_failure(self, dead: Sequence[int]) -> str:
        worker_exit = self._find_worker_exit(_WORKER_EXIT_TIMEOUT)
        named = [
            r
            for r, last_event in self.ranks.items()
            if worker_exit and last_event.latest.get("pid") == int(worker_exit[1])
        ]
        silent_ranks = [rank for rank, progress in self.ranks.items() if not progress.events]
        # msrun kills the others, and they may fail because of it. A single exited rank is the cause.
        rank = (dead if len(dead) == 1 else named or dead or silent_ranks or list(self.ranks))[0]
        latest = self.ranks[rank].latest
        how = (
            describe_exit(int(worker_exit[2])) if worker_exit and worker_exit[2] and rank in named else "died"
        )
        when = f"after step {latest['step']}" if "step" in latest else "before its first step"
        log = self.plan.get_rank_path(rank, ".log")
        last_event = f"{latest['error']}The log is {log}" if "error" in latest else read_log_tail(log)
        return f"{self.plan.job}: rank {rank} {how} {when}\n{last_event}"

    def _check_scheduler(self) -> None:
        """Ranks would wait for ever for a scheduler that failed, as when its port is taken."""
        if (self.plan.directory / "scheduler.failed").exists():
            raise self._create_error(
                f"msrun's scheduler failed\n{read_log_tail(self.plan.directory / 'scheduler.log')}"
            )

    def _check_deadlines(self) -> None:
        run, now = self.plan.profile.run, time.monotonic()
        if now - self._started > run.timeout:
            reason = f"not finished after {run.timeout:g} s (--timeout)"
        elif now - self._last_event_time > run.stall_timeout:
            reason = f"no progress for {run.stall_timeout:g} s (run.stall_timeout)"
        else:
            return
        states = [
            f"rank {rank}: {progress.latest['stage']}, step {progress.latest.get('step', 0)}"
            for rank, progress in self.ranks.items()
        ]
        raise self._create_error("\n".join([reason, *states]))

    def _create_error(self, text: str) -> NotCheckedError:
        return NotCheckedError(f"{self.plan.job}: {text}")


def _has_ended(progress: Progress) -> bool:
    if "pid" not in progress.latest:
        return False
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(progress.latest["pid"]).status() == psutil.STATUS_ZOMBIE)
    return True


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
