"""One framework's side of a comparison, as a program whose arguments are ROLE CONTROL PEER.

CONTROL and PEER are the descriptors of sockets to the coordinator and to the other worker.
"""

import gc
import os
import select
import socket
import sys
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from ms_pt_compare.protocols.channel import PROTOCOL_VERSION, Channel, ChannelClosedError
from ms_pt_compare.protocols.recording import RecordedReference, write_recording
from ms_pt_compare.protocols.reference import LiveReference, Reference, serve_requests
from ms_pt_compare.schema.options import BuiltModel, Request
from ms_pt_compare.schema.result import Result
from ms_pt_compare.workers.reloading import SourceLoader
from tierkit.errors import InputError, NotCheckedError
from tierkit.mindspore_setup import start_for_checks, start_mindspore
from tierkit.models.inputs import (
    ModelInputs,
    bind_inputs,
    generate_inputs,
    load_inputs,
    parse_inputs,
    read_array_names,
)
from tierkit.models.loading import parse_arguments
from tierkit.system.files import read_file_versions
from tierkit.system.serialization import deserialize_dataclass
from tierkit.system.supervision import initialize_worker

_HEARTBEAT_SECONDS = 0.5
_GC_THRESHOLDS = (50_000, 20, 100)  # importing a framework creates a million objects that all survive


def _prepare_inputs(request: Request) -> ModelInputs:
    if request.input_template:
        inputs = ModelInputs.from_template_text(load_inputs(request.input_files), request.input_template)
    elif request.input_files:
        inputs = ModelInputs.from_arguments(load_inputs(request.input_files))
    else:
        specs = parse_inputs(request.input_shape, request.options.input_dtype)
        inputs = bind_inputs(generate_inputs(specs, seed=request.options.seed), [spec.name for spec in specs])
    return inputs.add_arguments(*parse_arguments(request.options.call_args or ""))


class Worker:
    def __init__(self, role: str, peer: Channel, control: Channel | None = None):
        """Without `control` it runs in the caller's thread, and reports no progress."""
        self._role, self._peer, self._control = role, peer, control
        self._live_reference, self._last_heartbeat = LiveReference(peer), time.monotonic()
        self._loader: SourceLoader | None = None

    def run_request(self, request: Request, built: BuiltModel) -> None:
        """Send the result or the error to the coordinator."""
        assert self._control
        with suppress(ChannelClosedError):
            try:
                with self._control.send_errors():
                    if self._role == "target":
                        self._control.send_message("done", self.run_target(request, built).to_dict())
                    else:
                        self._run_reference(request, built)
                        self._control.send_message("done")
            except ChannelClosedError:
                self._control.send_message("abandoned")  # the other worker reports the reason

    def run_target(self, request: Request, built: BuiltModel) -> Result:
        options, is_first_run = request.options, self._loader is None
        if request.reloads_reference and not (is_first_run or options.reference):
            self._live_reference.release_model()
        with ExitStack() as stack:
            reference: Reference = self._live_reference
            if options.reference:
                reference = stack.enter_context(closing(RecordedReference(options.reference, options)))
            # Only the reference's signature says how the names in an .npz file bind.
            inputs = (
                None
                if options.reference or any(read_array_names(request.input_files))
                else _prepare_inputs(request)
            )
            if request.ms_net and is_first_run:
                start_for_checks(options.device_target, options.device)
            start_mindspore()
            if is_first_run and request.ms_net and options.device_target == "cpu" and not options.reference:
                _restrict_to_half_of_cores()
            from ms_pt_compare.workers.target import TargetRunner

            runner = TargetRunner(
                request, built, reference, inputs, self._reset_loader(), self._report_progress
            )
            return runner.run_comparison()

    def _run_reference(self, request: Request, built: BuiltModel) -> None:
        """Serve the target's requests, or record every response."""
        inputs = _prepare_inputs(request)
        try:
            from ms_pt_compare.backends.pytorch.provider import open_provider
        except ImportError as error:
            raise NotCheckedError(
                f"PyTorch cannot be imported ({error}); install ms-pt-compare[torch], "
                "or use --pt-python or --reference"
            ) from None
        with ExitStack() as stack:
            if request.pt_net:
                stack.enter_context(self._reset_loader().import_sources({}))
            provider = stack.enter_context(open_provider(request, built, inputs, self._send_heartbeat))
            if request.recording_descriptor is not None:
                write_recording(request.recording_descriptor, provider, request.options)
            else:
                serve_requests(self._peer, provider)

    def _reset_loader(self) -> SourceLoader:
        """The first call must follow the framework's import, since what is imported by then is kept."""
        self._loader = self._loader or SourceLoader(
            lambda path: self._send_message("file", read_file_versions([path]))
        )
        self._loader.unload_user_modules()
        return self._loader

    def _report_progress(self, stage: str, step_count: int, total: int) -> None:
        self._send_message("progress", (stage, step_count, total))

    def _send_heartbeat(self) -> None:
        if time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            self._report_progress("", 0, 0)

    def _send_message(self, key: str, value: Any) -> None:
        if self._control:
            self._control.send_message(key, value)


def _restrict_to_half_of_cores() -> None:
    """MindSpore's idle threads spin on every core that they may use. Concurrent runs take either half."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[os.getpid() % 2 :: 2] or cores)


def main(role: str, control_descriptor: str, peer_descriptor: str) -> None:
    initialize_worker()
    gc.set_threshold(*_GC_THRESHOLDS)
    control, peer = (
        Channel(socket.socket(fileno=int(item))) for item in (control_descriptor, peer_descriptor)
    )
    worker = Worker(role, peer, control)
    with suppress(ChannelClosedError), control.send_errors():
        while True:
            version, document = control.receive_message()[1]
            if version != PROTOCOL_VERSION:
                raise InputError(
                    f"{sys.executable} has another release of ms-pt-compare; "
                    "install the same in both environments"
                )
            worker.run_request(deserialize_dataclass(Request, document), BuiltModel())
            sys.stdout.flush()
            if not select.select([control.connection], [], [], 0)[0]:  # idle until the next request
                gc.collect()
    os._exit(0)  # a framework's teardown takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
