"""Supervision of the worker, so that a crash or a hang of the compiler becomes a finding."""

import pickle
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tierkit import mindspore_setup
from tierkit.errors import InputError, NotCheckedError
from tierkit.models.inputs import InputSpec, ModelInputs
from tierkit.models.loading import NetSpec
from tierkit.models.source_locations import find_user_location
from tierkit.system.importing import build_module_command
from tierkit.system.processes import describe_exit
from tierkit.system.supervision import SupervisedProcess, parse_stack_dump, request_stack_dump
from ut_compile.execution.watchdog import GRACE_SECONDS, LOG_NAME, read_log
from ut_compile.schema.options import Options
from ut_compile.schema.report import Finding, PhaseReport, Report

# Pickles, in a directory that only this user can enter.
REQUEST_NAME = "request"
PROGRESS_NAME = "progress"


@dataclass(frozen=True)
class Request:
    net: NetSpec
    specs: list[InputSpec]
    """Random inputs, for a request without `files`."""
    files: list[str]
    other_inputs: ModelInputs
    """The arguments that follow those of `specs` or `files`."""
    options: Options
    tier: str
    device_id: int


@dataclass
class Progress:
    """What the worker has found so far, and what it was about to do."""

    report: Report
    phase: str = ""
    stage: str = "importing MindSpore"
    is_done: bool = False
    error: InputError | NotCheckedError | None = None


def create_empty_report(request: Request) -> Report:
    return Report(str(request.net), {phase: PhaseReport() for phase in request.options.phases})


def check_in_worker(request: Request) -> Report:
    """Check a named net. After a crash, a new worker takes the phases that remain."""
    deadline = time.monotonic() + request.options.timeout
    worker_exit = _run_worker(request, deadline)
    progress = worker_exit.progress
    if progress.error:
        raise progress.error
    report, phases = progress.report, request.options.phases
    if progress.is_done:
        return report
    report.findings.append(_describe_worker_failure(worker_exit, progress.phase or phases[0]))
    remaining = phases[phases.index(progress.phase) + 1 :] if progress.phase else ()
    if remaining and (seconds := deadline - time.monotonic()) > 0:
        options = replace(request.options, phases=remaining, timeout=seconds)
        try:
            remaining_report = check_in_worker(replace(request, options=options))
        except InputError as error:
            report.findings.append(Finding("pynative_error", remaining[0], str(error)))
        else:
            report.phases.update(remaining_report.phases)
            report.findings += remaining_report.findings
    return report


class _WorkerExit(NamedTuple):
    progress: Progress
    returncode: int | None
    """None after a timeout."""
    log: str
    stack_dump: str


def _run_worker(request: Request, deadline: float) -> _WorkerExit:
    with tempfile.TemporaryDirectory(prefix="ut-compile-") as name:
        directory = Path(name)
        (directory / REQUEST_NAME).write_bytes(pickle.dumps((request, deadline)))
        (directory / PROGRESS_NAME).write_bytes(pickle.dumps(Progress(create_empty_report(request))))
        command = build_module_command("ut_compile.workers.worker", directory)
        log_file = (directory / LOG_NAME).open("ab")
        with SupervisedProcess(command, env=mindspore_setup.get_environment(), log_file=log_file) as worker:
            try:
                returncode = worker.process.wait(deadline - time.monotonic() + GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                returncode = None
                request_stack_dump(worker.process.pid)
            stack_dump = worker.read_stack_dump()
        progress = pickle.loads((directory / PROGRESS_NAME).read_bytes())
        return _WorkerExit(progress, returncode, read_log(directory), stack_dump)


def _describe_worker_failure(worker_exit: _WorkerExit, phase: str) -> Finding:
    progress, returncode, log, stack_dump = worker_exit
    if returncode is None:
        finding = Finding("timeout", phase, f"the time limit passed while {progress.stage}")
        finding.hint = "raise the timeout if the net is merely large"
    else:
        finding = Finding("crash", phase, f"the worker {describe_exit(returncode)} while {progress.stage}")
        if returncode == -signal.SIGKILL:
            finding.hint = "it may have run out of memory; try smaller inputs"
    finding.full_text = log + stack_dump
    if location := find_user_location(parse_stack_dump(stack_dump)):
        finding.file, finding.line, finding.code = location.file, location.line, location.code
    return finding
