"""Which of the user's functions a call of a net runs, and which of them `@jit` compiles."""

import contextlib
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from mindspore import nn

from tierkit.mindspore_support import private_api
from tierkit.models.source_locations import is_user_file
from ut_compile.execution.arguments import Arguments, call_with_arguments, copy_inputs
from ut_compile.execution.runner import enter_mode
from ut_compile.execution.snapshot import Snapshot
from ut_compile.execution.watchdog import Watchdog


@dataclass
class CodeTrace:
    methods: dict[nn.Cell, set[CodeType]] = field(default_factory=lambda: defaultdict(set))
    """The methods that ran, by their `self`."""
    jit_functions: list[str] = field(default_factory=list)


def trace_code(net: nn.Cell, arguments: Arguments, start: Snapshot, watchdog: Watchdog) -> CodeTrace:
    """One eager call, up to its first error if it has one. `start` is restored afterwards."""
    trace, previous_tracer = CodeTrace(), sys.gettrace()

    def record_call(frame: FrameType, _event: str, _argument: Any) -> None:
        if not is_user_file(frame.f_code.co_filename):
            return
        if isinstance(cell := frame.f_locals.get("self"), nn.Cell):
            trace.methods[cell].add(frame.f_code)
        if private_api.get_capture_mode(frame.f_back) and frame.f_code.co_name not in trace.jit_functions:
            trace.jit_functions.append(frame.f_code.co_name)

    inputs = copy_inputs(arguments)
    try:
        with (
            contextlib.suppress(Exception, SystemExit),
            enter_mode("pynative"),
            watchdog.guard_call(f"tracing {type(net).__name__} in PyNative mode"),
        ):
            sys.settrace(record_call)
            call_with_arguments(net, inputs)
    finally:
        sys.settrace(previous_tracer)
        private_api.reset_executor()
        start.restore_state()
    return trace
