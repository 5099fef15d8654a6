"""A worker process, as the coordinator sees it."""

import os
import re
import socket
import sys
from contextlib import ExitStack
from traceback import FrameSummary

from ms_pt_compare.protocols.channel import Channel
from ms_pt_compare.schema.options import Request
from tierkit.errors import InputError, NotCheckedError
from tierkit.mindspore_setup import get_unrestricted_isa_environment
from tierkit.models.source_locations import find_user_location, format_location
from tierkit.system.importing import build_module_command
from tierkit.system.processes import describe_exit
from tierkit.system.supervision import SupervisedProcess, parse_stack_dump, request_stack_dump

_WORKER_MODULE = f"{__package__}.worker"
# Both workers share the cores, so neither may spin while it waits. Fresh memory is slow to touch, so they
# keep what they have freed, without the caches of small blocks that would fragment it.
_MALLOC_TUNABLES = (
    "hugetlb=1",
    "mmap_max=0",
    "arena_max=1",
    f"trim_threshold={2**30}",
    "tcache_count=0",
    "mxfast=0",
)
_TUNING_VARIABLES = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{tunable}" for tunable in _MALLOC_TUNABLES),
}
_LOG_TAIL_LINE_COUNT, _MAX_LINE_LENGTH = 3, 300


class WorkerProcess:
    def __init__(self, role: str, request: Request, peer: socket.socket, stack: ExitStack):
        is_target = role == "target"
        self._framework = "MindSpore" if is_target else "PyTorch"
        self._python = (
            request.options.ms_python if is_target else request.options.pt_python
        ) or sys.executable
        parent_socket, child_socket = socket.socketpair()
        self.control = Channel(stack.enter_context(parent_socket))
        descriptors = [child_socket.fileno(), peer.fileno()]
        command = build_module_command(_WORKER_MODULE, role, *descriptors, python=self._python)
        if request.recording_descriptor is not None:
            descriptors.append(request.recording_descriptor)
        variables = {name: value for name, value in _TUNING_VARIABLES.items() if name not in os.environ}
        variables |= {} if is_target else get_unrestricted_isa_environment()
        with child_socket, peer:
            try:
                self.job = stack.enter_context(
                    SupervisedProcess(command, env=variables, pass_fds=descriptors)
                )
            except OSError as error:
                raise InputError(f"cannot run {self._python}: {error.strerror}") from None

    def build_exit_error(self) -> Exception:
        """The error to raise for a worker that has closed its channel without a result."""
        exit_description = describe_exit(self.job.process.wait())
        log_tail = self.job.read_log().strip().splitlines()[-_LOG_TAIL_LINE_COUNT:]
        if missing := re.search(r"No module named '?ms_pt_compare(\.\w+)?", "\n".join(log_tail)):
            if missing[1]:  # its workers are in another module
                return InputError(
                    f"{self._python} has another release of ms-pt-compare; "
                    "install the same in both environments"
                )
            return NotCheckedError(f"ms-pt-compare is not installed for {self._python}")
        location = format_location(find_user_location(self._read_stack()))
        output = "".join(f"\n  | {line[:_MAX_LINE_LENGTH]}" for line in log_tail)
        return NotCheckedError(f"the {self._framework} process {exit_description}{location}{output}")

    def find_blocked_location(self) -> str | None:
        """None if the worker is only waiting for the other one."""
        request_stack_dump(self.job.process.pid)
        frames = self._read_stack()
        if any(
            frame.name in (Channel.send_message.__name__, Channel.receive_message.__name__)
            for frame in frames
        ):
            return None
        return f"{self._framework}{format_location(find_user_location(frames))}"

    def _read_stack(self) -> list[FrameSummary]:
        return parse_stack_dump(self.job.read_stack_dump())
