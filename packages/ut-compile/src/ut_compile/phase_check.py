"""One comparison of a cell's two modes in one phase, up to the first fault that blocks the rest."""

from collections.abc import Callable

from mindspore import nn

from tierkit.mindspore_support.cells import list_cells
from ut_compile.comparison.arbitration import arbitrate_gradients
from ut_compile.comparison.modes import Outcome, compare
from ut_compile.execution import weights
from ut_compile.execution.arguments import (
    OPAQUE_DTYPE,
    Arguments,
    list_values,
)
from ut_compile.execution.call_plan import FIRST, NEW_VALUES, OTHER_BATCH, SAME, plan_calls
from ut_compile.execution.code_trace import trace_code
from ut_compile.execution.functions import get_model_name
from ut_compile.execution.runner import (
    CallError,
    CellRunner,
    RunRecord,
    find_differentiable,
    get_output_shapes,
)
from ut_compile.execution.snapshot import Snapshot
from ut_compile.localization import error_text
from ut_compile.localization.cell_search import CallSite
from ut_compile.localization.frozen_attributes import find_frozen_attributes
from ut_compile.localization.localizer import FaultLocalizer, describe_failure, describe_outcome
from ut_compile.numerics.values import Part, measure_nan_fraction
from ut_compile.schema.options import Options
from ut_compile.schema.report import Finding, PhaseReport, Status

_RECOMPILE_HINT = (
    "a Python number, a NumPy array, or a tensor inside a tuple, list or dict is a constant of the graph; "
    "pass a Tensor, or wrap the argument in ms.mutable"
)


class PhaseCheck:
    """Updates `result` and `findings` incrementally, so that they are usable after a crash."""

    def __init__(
        self,
        site: CallSite,
        options: Options,
        localizer: FaultLocalizer,
        result: PhaseReport,
        findings: list[Finding],
    ):
        self._site, self._net = site, site.cell
        self._watchdog = localizer.watchdog
        self._name = self._watchdog.phase
        self._options = options
        self._findings = findings
        self._result = result
        self._localizer = localizer

    def check_phase(self, prepare_net: Callable[[], None]) -> None:
        """`prepare_net` puts the net in the state in which the phase starts."""
        inputs = self._site.calls_arguments[0]
        calls = plan_calls(self._net, inputs, other_batch=self._options.other_batch)
        if any(type(value) in (int, float) for value in list_values(inputs)):
            self._result.notes.append("each new value of an input that is a Python number compiles again")
        for keep_weights in (self._options.keep_weights, True):
            prepare_net()
            if not keep_weights:
                weights.apply_test_weights(
                    [entry.cell for entry in list_cells(self._net)], self._options.seed
                )
            start = Snapshot(self._net, list(calls.values()))
            self._trace = trace_code(self._net, inputs, start, self._watchdog)
            is_as_written = self._site.is_as_written and bool(self._trace.jit_functions)
            runner = CellRunner(
                self._net,
                list(calls.values()),
                self._watchdog,
                self._options.seed,
                None,
                start,
                is_as_written=is_as_written,
            )
            reference = self._run_reference(runner, calls)
            if keep_weights or self._is_usable(reference):
                break
        if keep_weights != self._options.keep_weights and self._is_usable(reference):
            self._result.notes.append(
                "the net's own weights were used, since it fails or gives NaN with others"
            )
        if is_as_written:
            self._result.notes.append(
                f"checked as written: only the @jit functions ({', '.join(self._trace.jit_functions)}) were "
                "compiled; --graph-mode (graph_mode=True) compiles the whole net"
            )
        with runner:
            if isinstance(reference, CallError):
                self._report_failure(runner, reference)
                return
            can_check_gradients = self._check_forward(runner, list(calls), reference)
        if not self._options.gradients:
            self._result.gradients = "skipped"
        elif can_check_gradients:
            self._check_gradients(runner, list(calls), reference)

    def _run_reference(self, runner: CellRunner, calls: dict[str, Arguments]) -> RunRecord | CallError:
        """The PyNative run, without the derived calls that the net rejects."""
        while True:
            try:
                return runner.run("pynative")
            except CallError as failure:
                name = list(calls)[failure.call]
                if name in (FIRST, SAME):
                    return failure
                reason = error_text.extract_reason(failure.error)
                self._result.notes.append(f"not tried with {name}, which PyNative mode refuses: {reason}")
                del calls[name], runner.calls_arguments[failure.call]

    @staticmethod
    def _is_usable(reference: RunRecord | CallError) -> bool:
        return isinstance(reference, RunRecord) and not measure_nan_fraction(reference.values, "outputs")

    def _check_forward(self, runner: CellRunner, calls: list[str], reference: RunRecord) -> bool:
        """Return whether gradients can be checked."""
        result = self._result
        result.forward_seconds["pynative"] = min(reference.seconds[1:3])
        try:
            actual = runner.run("graph")
            result.compiles = True
            result.forward_seconds["graph"] = min(actual.seconds[1:3])
            result.compile_seconds = max(actual.seconds[0] - actual.seconds[1], 0)
            self._check_recompiles(dict(zip(calls, actual.compiled, strict=True)))
            outcome = compare(runner, reference, actual)
        except CallError as failure:
            if self._report_failure(runner, failure, calls).is_fault:
                result.compiles = not failure.is_compile_error
                result.outputs = "not checked" if failure.is_compile_error else "fail"
            return False
        wrong = {difference.key.part for difference in outcome.differences} | (
            {"outputs"} if outcome.is_frozen else set()
        )
        result.outputs = "differ" if "outputs" in wrong else self._get_agreement_status(reference, "outputs")
        result.state = "differ" if "state" in wrong else self._get_agreement_status(reference, "state")
        if result.outputs == result.state == "none":
            result.outputs = self._report_inconclusive("the net returns nothing and updates nothing")
        result.outputs = self._report_outcome(runner, outcome) or result.outputs
        if not outcome.is_wrong:
            for cell, finding in find_frozen_attributes(runner, self._trace, reference):
                self._localizer.set_cell(finding, cell)
                self._findings.append(finding)
        return True

    def _check_recompiles(self, compiled: dict[str, bool]) -> None:
        self._result.same_call_recompiles = compiled[SAME]
        self._result.new_values_recompile = compiled.get(NEW_VALUES)
        self._result.other_batch_recompiles = compiled.get(OTHER_BATCH)
        # With `set_inputs`, every other call differs only on a variable axis.
        resized = [
            name for name in compiled if name not in (FIRST, SAME, NEW_VALUES) and self._net.get_inputs()
        ]
        self._result.variable_axis_recompiles = any(map(compiled.get, resized)) if resized else None
        if cause := next((name for name in (SAME, NEW_VALUES, *resized) if compiled.get(name)), None):
            reason = f"{cause} started another compilation"
            finding = Finding(
                "recompiles", self._name, reason, "", get_model_name(self._net), hint=_RECOMPILE_HINT
            )
            self._findings.append(finding)

    def _check_gradients(self, forward: CellRunner, calls: list[str], outputs: RunRecord) -> None:
        result = self._result
        # Another batch size would cost another compilation, unless the shapes are dynamic.
        second_name = NEW_VALUES if NEW_VALUES in calls else SAME
        call_indices = [
            index
            for index, name in enumerate(calls)
            if name in (FIRST, second_name) or (name != SAME and self._net.get_inputs())
        ]
        calls_arguments, shapes = (
            [forward.calls_arguments[index] for index in call_indices],
            get_output_shapes(outputs, call_indices),
        )
        contains_optimizer = any(isinstance(cell, nn.Optimizer) for cell in forward.start.cells)
        if contains_optimizer or not shapes or not any(find_differentiable(self._net, calls_arguments[0])):
            result.gradients = "none"
            return
        with forward.derive_runner(calls_arguments, shapes, forward.start) as runner:
            try:
                reference = runner.run("pynative")
                result.gradient_seconds["pynative"] = reference.seconds[1]
                actual = runner.run("graph")
                result.gradient_seconds["graph"] = actual.seconds[1]
                result.gradient_compile_seconds = max(actual.seconds[0] - actual.seconds[1], 0)
                outcome = arbitrate_gradients(runner, reference, actual, compare(runner, reference, actual))
            except CallError as failure:
                if self._report_failure(runner, failure).is_fault:
                    result.gradients = "fail"
                return
            result.gradients = (
                "differ" if outcome.is_wrong else self._get_agreement_status(reference, "gradients")
            )
            if "differ" not in (result.outputs, result.state):  # else the cause is already named
                result.gradients = self._report_outcome(runner, outcome) or result.gradients

    def _get_agreement_status(self, reference: RunRecord, part: Part) -> Status:
        """The status of a part in which no difference was found."""
        values = {key: value for key, value in reference.values.items() if key.part == part}
        if not any(value.array.size for value in values.values()):
            return "none"
        for key, value in values.items():
            if value.dtype == OPAQUE_DTYPE and part == "outputs":
                return self._report_inconclusive(
                    f"output{key.name} is a {value.array}; return tensors, tuples or dicts"
                )
        fraction = measure_nan_fraction(values, part)
        if fraction == 1:
            return self._report_inconclusive(
                f"the {part} are all NaN in both modes; give real inputs with --inputs"
            )
        if fraction:
            self._result.notes.append(f"{fraction:.2%} of the {part} are NaN in both modes, and show nothing")
        return "agree"

    def _report_inconclusive(self, reason: str) -> Status:
        self._findings.append(Finding("unclear", self._name, reason, "", get_model_name(self._net)))
        return "not checked"

    def _report_outcome(self, runner: CellRunner, outcome: Outcome) -> Status | None:
        """Add the outcome's findings. Return the status, if localization has changed it."""
        self._result.notes += outcome.notes
        site = CallSite(self._net, runner.calls_arguments, is_as_written=runner.is_as_written)
        gradients = runner.shapes is not None
        runner.start.restore_state()
        status: Status | None = None
        needs_child_check = outcome.is_coarse and not outcome.is_wrong
        if needs_child_check and (inner := self._localizer.find_differing_child(site, gradients=gradients)):
            (site, outcome), status = inner, "differ"
        if outcome.is_wrong:
            finding = describe_outcome(outcome, self._name)
            self._findings.append(finding)
            self._localizer.localize_difference(finding, site, outcome, gradients=gradients)
        elif outcome.is_dominated_by_noise:
            status = self._report_inconclusive(
                "rounding alone changes the results completely; try real inputs and weights"
            )
        return status

    def _report_failure(
        self, runner: CellRunner, failure: CallError, calls: list[str] | None = None
    ) -> Finding:
        gradients = runner.shapes is not None
        finding = describe_failure(failure, self._name, gradients=gradients)
        if calls and failure.call:
            finding.reason = f"with {calls[failure.call]}: {finding.reason}"
        self._findings.append(finding)
        runner.start.restore_state()
        site = CallSite(
            self._net, runner.calls_arguments[: failure.call + 1], is_as_written=runner.is_as_written
        )
        self._localizer.localize_failure(finding, site, failure, gradients=gradients)
        return finding
