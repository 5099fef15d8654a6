"""The process that builds a named net and checks it. `supervisor` starts it and reads its progress."""

import inspect
import os
import pickle
import random
import sys
import time
from pathlib import Path
from typing import Any

from tierkit import mindspore_setup
from tierkit.errors import InputError, NotCheckedError
from tierkit.models.inputs import ModelInputs, bind_inputs, generate_inputs, load_inputs, read_array_names
from tierkit.models.loading import load_net
from tierkit.models.pytree import fill_template
from tierkit.system.files import write_atomically
from tierkit.system.supervision import initialize_worker
from ut_compile.execution.watchdog import Watchdog
from ut_compile.workers.supervisor import PROGRESS_NAME, REQUEST_NAME, Progress, Request, create_empty_report


def main() -> None:
    initialize_worker()
    work_directory = Path(sys.argv.pop())
    request, deadline = pickle.loads((work_directory / REQUEST_NAME).read_bytes())
    progress = Progress(create_empty_report(request))
    try:
        _run_check(request, deadline, work_directory, progress)
    except (InputError, NotCheckedError) as error:
        progress.error = error
    progress.is_done = True
    _save_progress(progress, work_directory)
    os._exit(0)  # MindSpore's own teardown is slow, and has nothing to save


def _run_check(request: Request, deadline: float, work_directory: Path, progress: Progress) -> None:
    def report_progress() -> None:
        progress.phase, progress.stage = watchdog.phase, watchdog.stage
        _save_progress(progress, work_directory)

    seed = request.options.seed
    ms = mindspore_setup.start_for_checks(request.tier, request.device_id)
    from ut_compile import pipeline

    arrays = load_inputs(request.files) if request.files else None
    ms.set_seed(seed)  # NumPy's too
    random.seed(seed)
    sys.dont_write_bytecode = True  # no __pycache__ beside the user's file
    watchdog = Watchdog(work_directory, deadline - time.monotonic(), report_progress)
    watchdog.stage = "building the net"
    report_progress()
    os.environ["MS_OM_PATH"] = str(work_directory)  # the file may compile something as it is imported
    net = load_net(request.net, accepts_function=True)
    if request.tier != "cpu":
        os.chdir(work_directory)  # their compilers write into the current directory
    names = [spec.name for spec in request.specs]
    if arrays is None:
        arrays = generate_inputs(request.specs, seed=seed, int_limit=_get_smallest_vocabulary_size(net))
    else:
        names = _find_keywords(net, read_array_names(request.files))
    args, kwargs = _unpack_inputs(bind_inputs(arrays, names))
    other_args, other_kwargs = _unpack_inputs(request.other_inputs)
    pipeline.check_model(
        net, args + other_args, kwargs | other_kwargs, request.options, watchdog, progress.report
    )


def _unpack_inputs(inputs: ModelInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return fill_template(inputs.template, inputs.arrays)


def _find_keywords(net: Any, names: list[str]) -> list[str | None]:
    """The keys of an .npz file are keywords if all of them name parameters."""
    function = getattr(net, "construct", net)
    parameters = inspect.signature(function).parameters if callable(function) else ()
    return list(names) if set(names) <= set(parameters) else [None] * len(names)


def _get_smallest_vocabulary_size(net: Any) -> int:
    """Integer inputs stay below this, so that they are valid in every embedding of the net."""
    cells = (cell for _, cell in net.cells_and_names()) if hasattr(net, "cells_and_names") else ()
    embeddings = (cell for cell in cells if any("Embedding" in kind.__name__ for kind in type(cell).__mro__))
    tables = (table for cell in embeddings for table in cell.get_parameters(expand=False) if table.ndim == 2)
    return min((table.shape[0] for table in tables), default=2)


def _save_progress(progress: Progress, work_directory: Path) -> None:
    with write_atomically(work_directory / PROGRESS_NAME) as temporary_path:
        temporary_path.write_bytes(pickle.dumps(progress))


if __name__ == "__main__":
    main()
