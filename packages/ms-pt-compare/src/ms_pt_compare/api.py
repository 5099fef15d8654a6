"""The Python interface: `compare`, `assert_match` and `record`."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ms_pt_compare.execution.progress import ProgressCallback
from ms_pt_compare.reporting.writers import preload_report_modules, write_reports
from ms_pt_compare.request_builder import build_request, is_path, list_input_paths, resolve_output_path
from ms_pt_compare.schema.options import BuiltModel
from ms_pt_compare.schema.result import Result
from ms_pt_compare.workers.coordinator import ignore_progress, run_workers
from ms_pt_compare.workers.output_files import stage_checkpoint, stage_recording
from ms_pt_compare.workers.warm import WarmWorkers
from tierkit.errors import InputError
from tierkit.hardware.tiers import choose_tier
from tierkit.system.files import StrPath, check_output_path, create_run_directory


def compare(
    ms_net: Any,
    pt_net: Any = None,
    input_shape: Any = None,
    *,
    inputs: Any = None,
    out_path: StrPath | None = None,
    pairing: StrPath | Mapping[str, Any] | None = None,
    loss: tuple[Any, Any] | None = None,
    optimizer: tuple[Any, Any] | None = None,
    progress: ProgressCallback | None = None,
    workers: WarmWorkers | None = None,
    **options: Any,
) -> Result:
    """Compare a MindSpore port with its PyTorch original.

    Args:
        ms_net, pt_net: A built net, whose state is restored afterwards; or `file.py`, `file.py:Name` or
            `package.module:factory`, which runs in a process of its own.
        input_shape: One shape for each input, as a list or as text. The values are random.
        inputs: Real inputs instead: arrays, tensors, or paths of .npy and .npz files.
        out_path: The reports go into a new directory inside it. Without it nothing is written.
        pairing: A pairing file, or its content.
        loss, optimizer: MindSpore's and PyTorch's, for built nets under `train=True`.
        progress: Called with the stage's name, the count of completed steps, and their total or 0.
        workers: Processes that several comparisons of named nets share.
        options: The command's other flags, such as `input_dtype`, `seed`, `train` and `pt_weights`.

    Raises:
        InputError: An argument, a file or the PyTorch net is wrong.
        NotCheckedError: A framework or device is missing, or a worker crashed or hung.
    """
    if (pt_net is None) == (not options.get("reference")):
        raise InputError("give either the PyTorch net (-pt) or a recording of it (--reference)")
    if (options.get("scripts") or options.get("dump")) and out_path is None:
        raise InputError("scripts and dumps need out_path")
    if options.get("fix") and (out_path is None or not is_path(ms_net)):
        raise InputError(
            "fix needs a MindSpore net that is given by name, and out_path for the reverse patch"
        )
    if workers is not None and not (is_path(ms_net) and (is_path(pt_net) or pt_net is None)):
        raise InputError("workers= needs nets that are given by name")
    if (loss or optimizer) and (is_path(ms_net) or is_path(pt_net)):
        raise InputError("loss= and optimizer= go with built nets; a net's file defines its own")
    (ms_loss, pt_loss), (ms_optimizer, pt_optimizer) = loss or (None, None), optimizer or (None, None)
    with ExitStack() as stack:
        request = build_request(ms_net, pt_net, input_shape, inputs, pairing, options, stack)
        pairing_paths = [pairing] if pairing and not isinstance(pairing, Mapping) else []
        if request.output_path:
            # Whether an existing file is a checkpoint of this port is known only once the port is built.
            check_output_path(
                request.output_path, inputs=[*list_input_paths(request), *pairing_paths], overwrite=True
            )
            request.staged_checkpoint_path = str(
                stack.enter_context(stage_checkpoint(Path(request.output_path)))
            )
        if out_path is not None:
            request.run_directory = str(create_run_directory(out_path))
            stack.callback(_remove_if_empty, Path(request.run_directory))
        if request.ms_net:
            python = request.options.ms_python or sys.executable
            tier = choose_tier(
                request.options.device_target,
                get_interpreter=lambda _: python,
                device_id=request.options.device,
            )
            request.options.device_target, request.options.device = tier.name, tier.device_id
        models = _wrap_model(ms_net, ms_loss, ms_optimizer), _wrap_model(pt_net, pt_loss, pt_optimizer)
        callback = progress or ignore_progress
        if workers is None:
            document = run_workers(request, *models, callback, preload_report_modules if out_path else None)
        else:
            paths = [*list_input_paths(replace(request, ms_net=None)), *pairing_paths]
            document = workers.run_comparison(
                request, [path for path in paths if Path(path).exists()], callback
            )
        result = Result.from_dict({**document, "folder": request.run_directory})
        if request.run_directory:
            write_reports(result, Path(request.run_directory))
    return result


def assert_match(ms_net: Any, pt_net: Any = None, input_shape: Any = None, **options: Any) -> Result:
    """`compare`, which raises AssertionError with the diagnosis unless the verdict is a match."""
    __tracebackhide__ = True
    result = compare(ms_net, pt_net, input_shape, **options)
    if result.verdict != "match":
        raise AssertionError(str(result))
    return result


def record(
    pt_net: Any,
    to: StrPath,
    input_shape: Any = None,
    *,
    inputs: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    **options: Any,
) -> Path:
    """Store all that `compare(ms_net, reference=to)` needs from PyTorch. The arguments are `compare`'s."""
    from ms_pt_compare.protocols.recording import is_recording

    with ExitStack() as stack:
        request = build_request(None, pt_net, input_shape, inputs, None, options, stack)
        request.output_path = resolve_output_path(to)
        path = Path(request.output_path)
        check_output_path(
            path,
            inputs=list_input_paths(request),
            is_earlier_output=is_recording,
            overwrite=request.options.overwrite,
        )
        request.recording_descriptor = stack.enter_context(stage_recording(path))
        run_workers(request, BuiltModel(), _wrap_model(pt_net, loss, optimizer), ignore_progress)
    return path


def _wrap_model(net: Any, loss: Any, optimizer: Any) -> BuiltModel:
    components = {name: item for name, item in (("loss", loss), ("optimizer", optimizer)) if item is not None}
    return BuiltModel(None if is_path(net) else net, components)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
