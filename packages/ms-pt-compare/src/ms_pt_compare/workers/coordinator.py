"""Start and supervision of the two workers. It imports neither framework.

A model that is given by name gets a process of its own. One that is already built stays in the caller's.
"""

import select
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from ms_pt_compare.execution.progress import ProgressCallback
from ms_pt_compare.protocols.channel import PROTOCOL_VERSION, Channel, ChannelClosedError
from ms_pt_compare.schema.options import BuiltModel, Request
from ms_pt_compare.workers.process import WorkerProcess
from tierkit.errors import NotCheckedError
from tierkit.system.serialization import serialize_dataclass


@dataclass
class WorkerGroup:
    """Both mappings are by role. A worker in a thread has a channel and no process."""

    timeout: float
    channels: dict[str, Channel] = field(default_factory=dict)
    processes: dict[str, WorkerProcess] = field(default_factory=dict)
    imported_files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The versions of the user's files that each worker has reported."""
    failed_role: str | None = None

    def start_processes(self, request: Request, peers: list[socket.socket], stack: ExitStack) -> None:
        """One for each model that is given by name."""
        for role, name, peer in zip(
            ("target", "reference"), (request.ms_net, request.pt_net), peers, strict=True
        ):
            if name:
                self.processes[role] = WorkerProcess(role, request, peer, stack)
                self.channels[role] = self.processes[role].control
        self.send_request(request, reloads_reference=True)

    def send_request(self, request: Request, *, reloads_reference: bool) -> None:
        message = [PROTOCOL_VERSION, {**serialize_dataclass(request), "reloads_reference": reloads_reference}]
        for role, process in self.processes.items():
            if role == "target" or reloads_reference:
                with suppress(ChannelClosedError):
                    process.control.send_message("request", message)

    def wait_for_result(self, final_role: str, callback: ProgressCallback) -> Any:
        """The first error of either worker is raised."""
        roles = {channel.connection: role for role, channel in self.channels.items()}
        while roles:
            ready, _, _ = select.select(list(roles), [], [], self.timeout if self.processes else None)
            if not ready:
                self._check_stall(final_role)
            for connection in sorted(
                ready, key=roles.__getitem__
            ):  # the reference first: its errors cause the target's
                role = self.failed_role = roles[connection]
                try:
                    key, value = self.channels[role].receive_message()
                except ChannelClosedError:
                    if role in self.processes:
                        raise self.processes[role].build_exit_error() from None
                    key = "closed"
                if key == "done" and role == final_role:
                    return value
                if key == "progress":
                    callback(*value)
                elif key == "file":
                    self.imported_files.setdefault(role, {}).update(value)
                elif key != "done":
                    del roles[connection]
        raise NotCheckedError("both sides stopped without a result")

    def _check_stall(self, final_role: str) -> None:
        """A process that waits for a model in the caller's process has not stalled."""
        locations = [
            location for process in self.processes.values() if (location := process.find_blocked_location())
        ]
        if locations or (self.processes.keys() == self.channels.keys() and final_role == "target"):
            raise NotCheckedError(
                f"no progress for {self.timeout:g} s (see --timeout) in "
                f"{' and '.join(locations) or 'either net'}"
            )


def ignore_progress(_stage: str, _step_count: int, _total: int) -> None:
    pass


def run_workers(
    request: Request,
    target: BuiltModel,
    reference: BuiltModel,
    callback: ProgressCallback,
    during_startup: Callable[[], None] | None = None,
) -> Any:
    """The serialized result, or None for a recording."""
    with ExitStack() as stack:
        if target.net is not None and "mindspore" in sys.modules:
            from tierkit.mindspore_support.private_api import require_private_names

            require_private_names("compare")
        if target.net is not None or reference.net is not None:
            from tierkit.state import preserve_state

            stack.enter_context(preserve_state(vars(target), vars(reference)))
        target_socket, reference_socket = map(stack.enter_context, socket.socketpair())
        workers = WorkerGroup(request.options.timeout)
        workers.start_processes(request, [target_socket, reference_socket], stack)
        if reference.net is not None:
            workers.channels["reference"] = _start_reference_thread(
                request, reference, reference_socket, stack
            )
        if during_startup:
            during_startup()
        if target.net is not None:
            return _run_target_in_process(request, target, target_socket, workers)
        return workers.wait_for_result("target" if request.ms_net else "reference", callback)


def _shutdown_socket(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _start_reference_thread(
    request: Request, reference: BuiltModel, peer: socket.socket, stack: ExitStack
) -> Channel:
    from ms_pt_compare.workers.worker import Worker

    parent_socket, child_socket = map(stack.enter_context, socket.socketpair())

    def serve_reference() -> None:
        with peer, child_socket:
            Worker("reference", Channel(peer), Channel(child_socket)).run_request(request, reference)

    thread = threading.Thread(target=serve_reference, daemon=True)
    thread.start()
    stack.callback(thread.join)
    for connection in (parent_socket, peer):  # the thread ends when it finds them closed
        stack.callback(_shutdown_socket, connection)
    return Channel(parent_socket)


def _run_target_in_process(
    request: Request, target: BuiltModel, peer: socket.socket, workers: WorkerGroup
) -> Any:
    """MindSpore runs on the caller's thread, so another thread supervises the reference."""
    from ms_pt_compare.workers.worker import Worker

    def supervise_reference() -> None:
        try:
            workers.wait_for_result("reference", ignore_progress)
        finally:
            _shutdown_socket(peer)

    with ThreadPoolExecutor(1) as pool:
        supervision = pool.submit(supervise_reference) if workers.channels else None
        try:
            return Worker("target", Channel(peer)).run_target(request, target).to_dict()
        except ChannelClosedError:
            assert supervision
            supervision.result()  # raises the reference's error
            raise
        finally:
            _shutdown_socket(peer)
            for process in workers.processes.values():
                process.job.process.kill()
