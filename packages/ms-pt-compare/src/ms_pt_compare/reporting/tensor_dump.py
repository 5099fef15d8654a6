"""--dump: both sides' output of every paired layer."""

import itertools
import re
from pathlib import Path

import numpy as np

from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.reporting.capture import CapturedCall, capture_calls
from tierkit.system.files import make_directory, write_atomically

_MAX_NAME_LENGTH = 100


def write_tensor_dump(session: Session, state: ComparisonState) -> None:
    directory, indices = (
        make_directory(Path(str(session.request.run_directory), "tensors")),
        itertools.count(),
    )

    def write_arrays(captured: CapturedCall) -> None:
        call = captured.call
        if captured.actual is not None and (call.is_root or state.plan.expectations[call.key].pair):
            name = re.sub(r"[^\w.]", "_", call.path or "net")[-_MAX_NAME_LENGTH:]
            with write_atomically(directory / f"{next(indices):05}_{name}.npz") as path:
                np.savez(path, mindspore=captured.actual, pytorch=captured.expected)

    capture_calls(session, state, {}, write_arrays)
