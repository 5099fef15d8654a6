"""The search for a patch: apply candidates in memory, run the patched source, and keep what removes
faults."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ms_pt_compare.diagnosis.candidates import get_layer_key
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.patching.code_edits import Candidate, propose_code_edits
from ms_pt_compare.patching.edits import Edit
from ms_pt_compare.patching.layer_edits import propose_layer_edits
from ms_pt_compare.patching.workspace import Workspace
from ms_pt_compare.schema.findings import Finding
from ms_pt_compare.schema.result import Result

# Runs that remove no fault are limited by their size, so that the outcome does not depend on the clock.
_ELEMENT_BUDGET, _ELEMENTS_PER_OPERATION, _ELEMENTS_PER_SOURCE_BYTE = 1e8, 1e4, 200
_MIN_FAILURE_COUNT, _MAX_FAILURE_COUNT = 3, 40
_BLOCKING_KINDS = ("no-kernel", "random")


@dataclass(frozen=True)
class Trial:
    workspace: Workspace
    result: Result
    state: ComparisonState

    @property
    def plan(self) -> Plan:
        return self.state.plan

    @property
    def fault_keys(self) -> set[object]:
        return set(map(get_layer_key, self.result.faults))


@dataclass(frozen=True)
class Step:
    """Edits of `trial`'s source, and the faults of that trial which they removed."""

    trial: Trial
    faults: list[Finding]
    edits: Candidate


@dataclass
class PatchSearch:
    trial: Trial
    """The run of the best source so far."""
    run_trial: Callable[[Workspace], Trial | None]
    """None for a source that cannot be imported or built."""
    steps: list[Step] = field(default_factory=list)

    def __post_init__(self) -> None:
        reference = self.trial.plan.reference
        size = sum(weight.size for weight in reference.weights.values())
        size += sum(math.prod(node.shape) + int(_ELEMENTS_PER_OPERATION) for node in reference.nodes)
        workspace, sources = self.trial.workspace, (fault.ms_source for fault in self.trial.result.faults)
        paths = {file.path for file in map(workspace.parse_file, sources) if file}
        size += sum(len(workspace.read_file(path)) for path in paths) * _ELEMENTS_PER_SOURCE_BYTE
        self._failure_budget = min(max(int(_ELEMENT_BUDGET / size), _MIN_FAILURE_COUNT), _MAX_FAILURE_COUNT)
        self._rejected: set[object] = set()

    def run_search(self) -> None:
        while self.trial.result.faults and self._advance():
            pass

    def _advance(self) -> bool:
        """Each round tries one candidate for every faulty line at once, since the run tells the faults
        apart."""
        proposals = [self._propose_steps(faults) for faults in _group_by_line(self.trial.result.faults)]
        for steps in itertools.zip_longest(*proposals):
            if self._failure_budget <= 0:
                break
            if self._try_steps([step for step in steps if step]):
                return True
        return False

    def _propose_steps(self, faults: list[Finding]) -> Iterator[Step]:
        workspace, plan = self.trial.workspace, self.trial.plan
        layer_edits = propose_layer_edits(workspace, plan, faults)
        code_edits = propose_code_edits(workspace, plan, faults[0])
        is_setting = faults[0].kind != "extra-layer" and faults[0].fix_action
        for edits in itertools.chain(
            *((layer_edits, code_edits) if is_setting else (code_edits, layer_edits))
        ):
            step = Step(self.trial, faults, _drop_conflicts(edits))
            if edits and _identify_step(step) not in self._rejected:
                yield step

    def _try_steps(self, steps: list[Step]) -> bool:
        compatible: list[Step] = []
        for step in steps:
            others = [edit for other in compatible for edit in other.edits]
            if not any(edit.conflicts_with(other) for edit in step.edits for other in others):
                compatible.append(step)
        trial = self._run_steps(compatible)
        if trial is None or self._is_worse(trial, compatible):
            if len(steps) > 1:  # one bad candidate must not reject the others
                return any(self._failure_budget > 0 and self._try_steps([step]) for step in steps)
            return self._reject_steps(steps)
        useful = [step for step in compatible if _list_removed_faults(step, trial)]
        if len(useful) < len(compatible):
            self._reject_steps([step for step in compatible if step not in useful])
            return bool(useful) and self._try_steps(useful)
        if len(useful) == 1:
            useful[0], trial = self._minimize_step(useful[0], trial)
        self.steps += [Step(self.trial, _list_removed_faults(step, trial), step.edits) for step in useful]
        self.trial = trial
        return True

    def _reject_steps(self, steps: list[Step]) -> bool:
        self._rejected.update(map(_identify_step, steps))
        self._failure_budget -= 1
        return False

    def _run_steps(self, steps: list[Step]) -> Trial | None:
        return self.run_trial(self.trial.workspace.apply_edits(edit for step in steps for edit in step.edits))

    def _minimize_step(self, step: Step, trial: Trial) -> tuple[Step, Trial]:
        """Drop the differences between the two sources that were harmless."""
        for edit in [edit for edit in step.edits if edit.reason]:
            if sum(bool(other.reason) for other in step.edits) > 1:
                smaller = Step(step.trial, step.faults, tuple(other for other in step.edits if other != edit))
                other = self._run_steps([smaller])
                if other and other.fault_keys <= trial.fault_keys and not self._is_worse(other, [smaller]):
                    step, trial = smaller, other
        return step, trial

    def _is_worse(self, trial: Trial, steps: list[Step]) -> bool:
        """A new fault is acceptable only if an old one hid it, and it is not in an edited function."""
        old, new, old_keys = self.trial.result, trial.result, self.trial.fault_keys
        if _count_blockers(new) > _count_blockers(old) or _count_correct_calls(new) < _count_correct_calls(
            old
        ):
            return True
        skipped_checks = not any(fault.scenario for fault in old.faults)
        if not skipped_checks and _count_skipped_scenarios(new) > _count_skipped_scenarios(old):
            return True  # the port now raises on the shape that showed a fault
        edits = [edit for step in steps for edit in step.edits if edit.reason]
        edited_layers = {fault.ms_layer for step in steps for fault in step.faults if edits}
        stopped_early = any(fault.kind == "raises" for fault in old.faults)
        if (
            edits
            and not stopped_early
            and 0 < len(self.trial.state.result.faults) <= len(trial.state.result.faults)
        ):
            return True  # the divergence has only moved to another layer
        return any(
            fault.ms_layer in edited_layers
            or not (stopped_early or (skipped_checks and (fault.scenario or fault.training_only)))
            for fault in new.faults
            if get_layer_key(fault) not in old_keys
        )


def _group_by_line(faults: list[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for fault in faults:
        groups.setdefault((fault.ms_source or fault.pt_source, type(fault.fix_action)), []).append(fault)
    return list(groups.values())


def _drop_conflicts(edits: Iterable[Edit]) -> Candidate:
    kept: list[Edit] = []
    for edit in dict.fromkeys(edits):
        if not any(other.conflicts_with(edit) for other in kept):
            kept.append(edit)
    return tuple(kept)


def _identify_step(step: Step) -> object:
    """The same after an edit elsewhere has moved its lines."""
    edits = tuple((edit.file, edit.span[0][1], edit.description) for edit in step.edits)
    return get_layer_key(step.faults[0]), step.faults[0].cause, edits


def _list_removed_faults(step: Step, trial: Trial) -> list[Finding]:
    remaining_keys = trial.fault_keys
    return [fault for fault in step.faults if get_layer_key(fault) not in remaining_keys]


def _count_blockers(result: Result) -> int:
    return sum(finding.unchecked and finding.kind in _BLOCKING_KINDS for finding in result.findings)


def _count_skipped_scenarios(result: Result) -> int:
    return sum(finding.kind == "inputs" and finding.ms_source is not None for finding in result.findings)


def _count_correct_calls(result: Result) -> int:
    return sum(row.status in ("ok", "equivalent") for row in result.layers)
