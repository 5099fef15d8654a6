"""The check of a built cell in this process: each phase, repeated until it shows no further fault."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mindspore as ms
from mindspore import nn

from tierkit.device_precision import measure_device_precision
from tierkit.errors import InputError
from tierkit.mindspore_support import private_api
from tierkit.mindspore_support.cells import list_cells
from tierkit.releases import describe_untested_release
from tierkit.state import preserve_generators
from ut_compile.execution.arguments import Arguments, convert_arrays, pack_arguments
from ut_compile.execution.call_plan import declare_variable_axes
from ut_compile.execution.functions import FunctionCell
from ut_compile.execution.runner import enter_mode
from ut_compile.execution.snapshot import Snapshot
from ut_compile.execution.watchdog import CheckTimeout, Watchdog
from ut_compile.localization import error_text
from ut_compile.localization.cell_search import CallSite
from ut_compile.localization.isolation import CellStubs, list_hidden_sites
from ut_compile.localization.localizer import FaultLocalizer, set_location
from ut_compile.phase_check import PhaseCheck
from ut_compile.schema.options import Options
from ut_compile.schema.report import Finding, PhaseReport, Report

_MAX_ROUND_COUNT = 24
_TIMEOUT_HINT = (
    "raise the timeout; a loop over a Python range is unrolled, and a long one takes long to compile"
)


def check_model(
    net: Any, args: Arguments, kwargs: dict[str, Any], options: Options, watchdog: Watchdog, report: Report
) -> None:
    """Update `report` incrementally, so that it is usable after a crash."""
    is_torch_module = hasattr(net, "forward")
    if not isinstance(net, nn.Cell) and (isinstance(net, type) or is_torch_module or not callable(net)):
        raise InputError(
            f"the net must be a built mindspore.nn.Cell or a function, not {_describe_type(net)}"
        )
    private_api.require_private_names("compile")
    report.device, report.mindspore = ms.get_context("device_target"), ms.__version__
    private_api.synchronize_operators()  # a pending error of the caller's is not the net's
    cell = net if isinstance(net, nn.Cell) else FunctionCell(net)
    inputs = pack_arguments(
        tuple(map(convert_arrays, args)), {name: convert_arrays(value) for name, value in kwargs.items()}
    )
    is_as_written = not options.graph_mode and ms.get_context("mode") != ms.GRAPH_MODE
    with watchdog.guard_process(), enter_mode("pynative"), _preserve_model(cell, inputs) as snapshot:
        if options.variable_axes:
            inputs = declare_variable_axes(cell, inputs, options.variable_axes)
            snapshot = Snapshot(cell, inputs)
        notes = [
            measure_device_precision().describe_limits(),
            describe_untested_release("mindspore", ms.__version__),
        ]
        for phase_report in report.phases.values():
            phase_report.notes += filter(None, notes)
        localizer = FaultLocalizer(cell, watchdog, options.seed)
        for watchdog.phase in options.phases:
            try:
                site = CallSite(cell, [inputs], is_as_written=is_as_written)
                _check_phase(site, snapshot, options, localizer, report)
            except CheckTimeout as error:
                report.findings.append(_describe_timeout(error, watchdog.phase, watchdog))
                break
    _validate_model_runs(report)


@contextlib.contextmanager
def _preserve_model(net: nn.Cell, inputs: Arguments) -> Iterator[Snapshot]:
    # Any first call does these two.
    net.init_parameters_data()
    net.check_names_and_refresh_name()
    with preserve_generators(), Snapshot(net, inputs) as snapshot:
        try:
            yield snapshot
        finally:
            private_api.reset_executor()


def _check_phase(
    root: CallSite, snapshot: Snapshot, options: Options, localizer: FaultLocalizer, report: Report
) -> None:
    """After a fault, check the net again with a stub for the faulty cell, and that cell's children alone."""
    phase, stubs = localizer.watchdog.phase, CellStubs()

    def prepare_net() -> None:
        snapshot.restore_state()
        root.cell.set_train(phase == "train")
        stubs.install_stubs([entry.cell for entry in list_cells(root.cell)])

    PhaseCheck(root, options, localizer, report.phases[phase], report.findings).check_phase(prepare_net)
    checked_site = root
    pending_sites: list[CallSite] = []
    for _ in range(_MAX_ROUND_COUNT):
        for faulty_site in localizer.take_faulty_sites():
            prepare_net()
            pending_sites += list_hidden_sites(faulty_site, pending_sites, localizer.watchdog)
            # A cell that `construct` creates is another one at the next call.
            is_child = faulty_site.cell is not checked_site.cell and faulty_site.cell in snapshot.cells
            if is_child and stubs.add_stub(faulty_site, localizer.watchdog):
                pending_sites.append(checked_site)
        if not pending_sites:
            return
        checked_site = pending_sites.pop()
        _add_further_faults(checked_site, replace(options, other_batch=False), localizer, prepare_net, report)
    report.phases[phase].notes.append(f"the search for further faults ended after {_MAX_ROUND_COUNT} rounds")


def _add_further_faults(
    site: CallSite,
    options: Options,
    localizer: FaultLocalizer,
    prepare_net: Callable[[], None],
    report: Report,
) -> None:
    findings: list[Finding] = []
    PhaseCheck(site, options, localizer, PhaseReport(), findings).check_phase(prepare_net)
    for finding in findings:
        known = {(item.phase, item.kind, item.file, item.line) for item in report.findings}
        is_new = (finding.phase, finding.kind, finding.file, finding.line) not in known
        # Alone, a cell also compiles again for arguments that are no constants inside the net.
        if finding.is_fault and finding.kind != "recompiles" and is_new:
            report.findings.append(finding)


def _describe_timeout(error: CheckTimeout, phase: str, watchdog: Watchdog) -> Finding:
    log = watchdog.read_log()
    reason = f"the time limit passed while {watchdog.stage}"
    finding = Finding(
        "timeout", phase, reason, hint=_TIMEOUT_HINT, full_text=error_text.format_full_text(error) + log
    )
    interrupted = log.rpartition(CheckTimeout.__name__)[2] if CheckTimeout.__name__ in log else ""
    set_location(
        finding,
        next(iter([*error_text.list_error_locations(error), *error_text.parse_locations(interrupted)]), None),
    )
    return finding


def _validate_model_runs(report: Report) -> None:
    """A net that PyNative mode cannot run in any phase has been given the wrong inputs, or is broken."""
    errors = [finding for finding in report.findings if finding.kind == "pynative_error"]
    if len(errors) == len(report.phases) and not any(p.forward_seconds for p in report.phases.values()):
        first = errors[0]
        cell = f"\n  in cell {first.cell} ({first.cell_type})" if first.cell else ""
        where = f"\n  at {first.file}:{first.line}: {first.code}" if first.file else ""
        raise InputError(f"the net fails on these inputs even in PyNative mode: {first.reason}{cell}{where}")


def _describe_type(net: Any) -> str:
    return (
        f"the class {net.__name__}"
        if isinstance(net, type)
        else f"a {type(net).__module__}.{type(net).__name__}"
    )
