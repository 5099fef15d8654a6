"""Conversion of a failed call or a difference to a finding with the smallest cell, its line and a hint."""

from collections.abc import Callable
from typing import TypeVar

import mindspore as ms
from mindspore import nn

from tierkit.mindspore_setup import find_missing_kernel
from tierkit.models.source_locations import SourceLocation, get_location, get_user_code
from ut_compile.comparison.arbitration import arbitrate_gradients
from ut_compile.comparison.modes import Outcome, compare
from ut_compile.execution.functions import get_model_name
from ut_compile.execution.runner import CallError, CellRunner, find_differentiable, get_output_shapes
from ut_compile.execution.watchdog import Watchdog
from ut_compile.localization import error_text, source_rules
from ut_compile.localization.call_sequences import iterate_call_sequences
from ut_compile.localization.cell_search import CallSite, find_smallest_cell, list_child_sites
from ut_compile.localization.statement_search import find_first_faulty_statement
from ut_compile.numerics.values import Difference
from ut_compile.schema.report import Finding, FindingKind

_Result = TypeVar("_Result")
_FROZEN_REASON = "the results change from call to call in PyNative mode, and never in graph mode"


def describe_failure(failure: CallError, phase: str, *, gradients: bool) -> Finding:
    """The finding for the whole net, which stands if the search for a smaller cell is cut short."""
    reason = error_text.extract_reason(failure.error)
    hint = error_text.find_hint(reason)
    kind: FindingKind = "compile_error" if failure.is_compile_error else "run_error"
    if kernel := find_missing_kernel(failure.error):
        kind, reason = "no_kernel", f"{ms.get_context('device_target')} has no kernel for {kernel} ({reason})"
        hint = "check the net on a device that has it, or use another operator or type"
    elif error_text.is_out_of_memory(failure.error):
        kind, hint = "crash", "the device ran out of memory; try smaller inputs"
    elif failure.mode == "pynative":
        kind, hint = "pynative_error", "there is nothing to compare graph mode with"
    if gradients:
        reason = f"while taking gradients: {reason}"
        if kind in ("no_kernel", "pynative_error"):
            hint = f"{hint}; --no-gradients (gradients=False) checks the rest"
    finding = Finding(
        kind, phase, reason, "", hint=hint, full_text=error_text.format_full_text(failure.error)
    )
    set_location(finding, next(iter(error_text.list_error_locations(failure.error)), None))
    return finding


def describe_outcome(outcome: Outcome, phase: str) -> Finding:
    if outcome.is_frozen:
        return Finding("frozen_random", phase, _FROZEN_REASON, "")
    finding = Finding("differs", phase, _describe_differences(outcome.differences), "")
    if outcome.arbitration:
        finding.wrong_mode = outcome.arbitration.wrong_mode
        finding.reason += f"; {outcome.arbitration.evidence}"
    return finding


def set_location(finding: Finding, location: SourceLocation | None) -> None:
    if location:
        finding.file, finding.line, finding.code = location.file, location.line, location.code


class FaultLocalizer:
    """Searches one net. The cell must be in its starting state whenever a method is called."""

    def __init__(self, net: nn.Cell, watchdog: Watchdog, seed: int):
        self._paths = {cell: path for path, cell in net.cells_and_names()}
        self.watchdog = watchdog
        self._seed = seed
        self._faulty_cells: set[nn.Cell] = set()
        self._faulty_sites: list[CallSite] = []

    def take_faulty_sites(self) -> list[CallSite]:
        """The smallest cell of each fault since the last call."""
        sites, self._faulty_sites = self._faulty_sites, []
        return sites

    def set_cell(self, finding: Finding, cell: nn.Cell) -> None:
        finding.cell, finding.cell_type = self._paths.get(cell, "<unregistered>"), get_model_name(cell)

    def localize_failure(
        self, finding: Finding, site: CallSite, failure: CallError, *, gradients: bool
    ) -> None:
        def check_site(child: CallSite) -> CallError | None:
            try:
                self._run_site(child, gradients, lambda runner: runner.run(failure.mode))
            except CallError as cell_result:
                # Alone, a cell can fail for a reason of its own, such as an argument that was a constant.
                if error_text.is_same_error(cell_result.error, failure.error):
                    return cell_result
            return None

        site, cell_result = find_smallest_cell(site, failure, check_site, self.watchdog, self._faulty_cells)
        syntax = error_text.parse_unsupported_syntax(finding.reason)
        named = error_text.list_error_locations(cell_result.error)
        # MindSpore names the caller, not the line, of a statement that it cannot parse.
        location = source_rules.find_syntax(site.code, syntax) if syntax else None
        location = location or site.failed_at or next(iter(named), None)
        if error_text.is_argument_count_error(finding.reason):
            finding.hint = source_rules.explain_argument_count(
                location or _get_definition_location(site.cell)
            )
        elif finding.is_fault and (not location or location == _get_definition_location(site.cell)):
            location = find_first_faulty_statement(site.cell, lambda: check_site(site) is not None)
        self._set_site(finding, site, location)

    def localize_difference(
        self, finding: Finding, site: CallSite, outcome: Outcome, *, gradients: bool
    ) -> None:
        check_site = self._create_difference_check(gradients, may_be_random=outcome.is_random)
        detail = ""
        if outcome.arbitration and outcome.arbitration.wrong_mode == "pynative":
            site, outcome, detail = self._search_call_sequences(site, check_site) or (site, outcome, "")
        site, outcome = find_smallest_cell(site, outcome, check_site, self.watchdog, self._faulty_cells)
        cell_result = describe_outcome(outcome, finding.phase)
        finding.kind, finding.reason = cell_result.kind, cell_result.reason + detail
        finding.wrong_mode = cell_result.wrong_mode
        if outcome.is_frozen:
            rules = source_rules.FROZEN_RULES
        else:
            rules = source_rules.GRADIENT_RULES if gradients else source_rules.OUTPUT_RULES
        location, hint = source_rules.find_likely_cause(site.code, rules) or (None, None)
        finding.hint = hint and f"likely cause: {hint}"
        if not site.code:
            finding.hint = "this cell runs only MindSpore's own code, so the fault is probably MindSpore's"
        elif finding.wrong_mode == "pynative" and source_rules.overrides_gradients(site.code):
            finding.wrong_mode = None  # the intended gradient is not the derivative
        location = location or find_first_faulty_statement(site.cell, lambda: check_site(site) is not None)
        self._set_site(finding, site, location)

    def _search_call_sequences(
        self, root: CallSite, check_site: Callable[[CallSite], Outcome | None]
    ) -> tuple[CallSite, Outcome, str] | None:
        for sequence, sites in iterate_call_sequences(root, self.watchdog):
            if (outcome := check_site(sequence)) and outcome.arbitration:
                source = outcome.differences[0].key.name
                index = int(source.removeprefix("input ")) if source.startswith("input ") else 0
                if single_outcome := check_site(sites[index]):
                    return sites[index], single_outcome, ""
                shapes = ", ".join(str(x.shape) for x in sequence.calls_arguments[0])
                return sites[index], outcome, f"; it shows only when one pass calls this class on {shapes}"
        return None

    def find_differing_child(self, site: CallSite, *, gradients: bool) -> tuple[CallSite, Outcome] | None:
        """A child that differs, for a cell whose own comparison was too coarse to show it."""
        for child in list_child_sites(site, self.watchdog):
            if outcome := self._create_difference_check(gradients, may_be_random=True)(child):
                return child, outcome
        return None

    def _create_difference_check(
        self, gradients: bool, *, may_be_random: bool
    ) -> Callable[[CallSite], Outcome | None]:
        def compare_runs(runner: CellRunner) -> Outcome:
            runs = runner.run("pynative"), runner.run("graph")
            return arbitrate_gradients(runner, *runs, compare(runner, *runs, may_be_random=may_be_random))

        def check_site(child: CallSite) -> Outcome | None:
            try:
                outcome = self._run_site(child, gradients, compare_runs)
            except CallError:
                return None
            if outcome and outcome.is_coarse and not outcome.is_wrong:
                inner = self.find_differing_child(child, gradients=gradients)
                return inner[1] if inner else None
            return outcome if outcome and outcome.is_wrong else None

        return check_site

    def _run_site(
        self, site: CallSite, gradients: bool, action: Callable[[CellRunner], _Result]
    ) -> _Result | None:
        """Run `action` on the cell alone, unless `gradients` is set and it has none."""
        with CellRunner(
            site.cell, site.calls_arguments, self.watchdog, self._seed, is_as_written=site.is_as_written
        ) as forward:
            if not gradients:
                return action(forward)
            shapes = get_output_shapes(forward.run("pynative"), range(len(site.calls_arguments)))
        if not shapes or not any(find_differentiable(site.cell, site.calls_arguments[0])):
            return None
        with forward.derive_runner(site.calls_arguments, shapes, forward.start) as backward:
            return action(backward)

    def _set_site(self, finding: Finding, site: CallSite, location: SourceLocation | None) -> None:
        # A wrong reference would show again in every further comparison.
        self._faulty_sites += [site] if finding.is_fault and finding.wrong_mode != "pynative" else []
        self.set_cell(finding, site.cell)
        set_location(finding, location or _get_definition_location(site.cell) or site.called_at)


def _get_definition_location(cell: nn.Cell) -> SourceLocation | None:
    code = get_user_code(cell.construct)
    return get_location(code.co_filename, code.co_firstlineno) if code else None


def _describe_differences(differences: list[Difference]) -> str:
    first = differences[0].key
    subject = {
        "outputs": f"output{first.name} differs at call {first.call + 1}",
        "gradients": f"the gradient of {first.name} differs at call {first.call + 1}",
        "state": f"{first.name} differs after {first.call} calls",
    }[first.part]
    others = len({(difference.key.part, difference.key.name) for difference in differences}) - 1
    return f"{subject}: {differences[0].text}" + (f" (and {others} more)" if others else "")
