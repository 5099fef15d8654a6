"""`check_compile` and `assert_compiles`."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tierkit import mindspore_setup
from tierkit.errors import NotCheckedError
from tierkit.hardware.tiers import choose_tier
from tierkit.models.inputs import ModelInputs
from tierkit.models.loading import parse_net
from tierkit.models.pytree import map_leaves
from tierkit.system.files import StrPath, create_run_directory, make_directory
from ut_compile.execution.watchdog import Watchdog
from ut_compile.schema.options import DEFAULT_TIMEOUT, PHASES, Options, parse_variable_axes
from ut_compile.schema.report import PhaseReport, Report
from ut_compile.workers.supervisor import Request, check_in_worker

mindspore_setup.prepare_process()  # on import, since the caller may run a convolution before the first check


def check_compile(
    cell: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    phases: str | Sequence[str] = PHASES,
    gradients: bool = True,
    other_batch: bool = True,
    keep_weights: bool = False,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    out_path: StrPath | None = None,
    variable_axes: int | str | Sequence[int | str] = (),
    graph_mode: bool = False,
) -> Report:
    """Compile a net for each phase, and compare its outputs, gradients and state with PyNative mode's.

    Args:
        cell: A built cell or a function, which is checked in this process and restored afterwards. Or a
            net's name, such as "net.py:Net", which is built in a worker, where a crash is only a finding.
        inputs: The positional arguments of one call. NumPy arrays become tensors, at any depth.
        kwargs: Its keyword arguments.
        phases: "train", "eval" or both.
        gradients: Whether to compare gradients.
        other_batch: Whether to try another batch size, which costs a compilation.
        keep_weights: Use the weights as they are, even those that would hide a difference.
        seed: For the weights that are replaced and the gradients of the outputs.
        timeout: Seconds for the whole check.
        out_path: Write report.json and MindSpore's full texts in a time-stamped directory inside this one.
            Without it they go to a temporary directory, and only if there are such texts.
        variable_axes: Axes that one graph must serve at any size, each as AXIS or "INPUT:AXIS".
        graph_mode: Compile the whole net even if it calls `@jit` functions.

    Returns:
        The report, which is true only if the net was checked and passed.

    Raises:
        InputError: An argument is wrong, or the net fails on these inputs even in PyNative mode.
    """
    names = tuple(dict.fromkeys([phases] if isinstance(phases, str) else phases))
    options = Options(
        names,
        gradients,
        other_batch,
        keep_weights,
        seed,
        timeout,
        parse_variable_axes(variable_axes),
        graph_mode,
    )
    if out_path:
        make_directory(out_path)  # to refuse a bad one before the work
    with tempfile.TemporaryDirectory(prefix="ut-compile-") as work_directory:
        if isinstance(cell, str | Path):
            report = _check_by_name(cell, inputs, dict(kwargs or {}), options)
        else:
            report = _check_in_process(cell, inputs, dict(kwargs or {}), options, Path(work_directory))
    if out_path or report.has_full_texts:
        report.save(
            create_run_directory(out_path) if out_path else Path(tempfile.mkdtemp(prefix="ut-compile-"))
        )
    return report


def assert_compiles(cell: Any, *inputs: Any, **options: Any) -> Report:
    """`check_compile` for tests: AssertionError if the net is wrong, NotCheckedError if not checked."""
    __tracebackhide__ = True
    report = check_compile(cell, *inputs, **options)
    if not report.ok:
        raise (AssertionError if report.verdict == "wrong" else NotCheckedError)(str(report))
    return report


def _check_in_process(
    cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options, work_directory: Path
) -> Report:
    mindspore_setup.start_mindspore()
    from ut_compile import pipeline

    name = getattr(cell, "__name__", type(cell).__name__)
    report = Report(name, {phase: PhaseReport() for phase in options.phases})
    pipeline.check_model(cell, args, kwargs, options, Watchdog(work_directory, options.timeout), report)
    return report


def _check_by_name(name: StrPath, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Report:
    net, tensor_type = parse_net(name), getattr(sys.modules.get("mindspore"), "Tensor", ())
    inputs = ModelInputs.from_arguments(*map_leaves((args, kwargs), tensor_type, lambda item: item.asnumpy()))
    inputs.format_template()  # to refuse an object that the worker could not rebuild
    tier = choose_tier()
    return check_in_worker(Request(net, [], [], inputs, options, tier.name, tier.device_id))
