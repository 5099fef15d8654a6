"""The one context in which the target's code runs."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ms_pt_compare.protocols.backend import ExecutionMode
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.schema.trace import Call
from tierkit.mindspore_setup import find_missing_kernel, use_execution_mode
from tierkit.mindspore_support.cells import disable_jit
from tierkit.mindspore_support.private_api import discard_pending_errors, synchronize_operators
from tierkit.models.source_locations import find_error_location


@contextmanager
def enter_execution_context(mode: ExecutionMode = "eager", call: Call | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(disable_jit() if mode == "eager" else use_execution_mode(mode))
        stack.enter_context(attribute_errors(call))
        yield


@contextmanager
def attribute_errors(call: Call | None) -> Iterator[None]:
    """Raise an error of the user's code or of a kernel, even an asynchronous one, as a `TargetError`."""
    try:
        yield
        synchronize_operators()
    except TargetError:
        raise
    except (Exception, SystemExit) as error:
        discard_pending_errors()
        message = f"{type(error).__name__}: " + " ".join(str(error).strip().split("\n\n")[0].split())
        is_in_gradient_kernel = bool(re.search(r"For '\w+Grad\b", message))
        if kernel := find_missing_kernel(error):  # MindSpore's message lists every dtype that it has
            message = f"this device has no kernel for {kernel} with these types"
        raise TargetError(message, call, find_error_location(error), kernel, is_in_gradient_kernel) from None
