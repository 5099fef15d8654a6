"""The verdicts that compare runs with each other, and the order in which all verdicts are reached."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from st_fit import promises
from st_fit.dropout import find_dropout_in_evaluation
from st_fit.learning import check_gradients
from st_fit.outcomes import (
    Outcome,
    build_metrics_outcome,
    describe_differences,
    find_differences,
    get_outcome,
)
from st_fit.replay import replay_training, replay_validation
from st_fit.report import Verdict
from st_fit.runner import FitRunner
from st_fit.trace import Trace
from tierkit.mindspore_support.private_api import get_metrics

# A difference counts against fit only if it is this many times what the same run differs from itself.
_NOISE_FACTOR = 100
_FIXED_REMARK = "with dropout and random draws replaced by fixed values"


class FitChecker:
    """A plain loop cannot know what the user's callbacks do, so they get a fit of their own."""

    trace: Trace
    """The fit that is most like the user's: with the callbacks, and with real randomness."""

    def __init__(self, runner: FitRunner, callbacks: Sequence[Any], tolerance: float):
        self.verdicts: dict[str, Verdict] = {}
        self._runner, self._callbacks, self._tolerance = runner, callbacks, tolerance

    def check_promises(self) -> None:
        runner = self._runner
        self.trace = runner.fit_from_start()
        self._store_verdicts(*promises.check_trace(self.trace))
        self._store_verdicts(*self._compare_fit(runner, self.trace))
        if random_names := [name for name, item in self.verdicts.items() if item.is_random]:
            with runner.fix_randomness() as fixed:
                for verdict in self._compare_fit(fixed, fixed.fit_from_start()):
                    if verdict.promise in random_names:
                        self._store_verdicts(replace(verdict, detail=verdict.detail or _FIXED_REMARK))
        if self._callbacks:
            self.trace = runner.fit_from_start(self._callbacks)
            checks = promises.check_modes, promises.check_finite, promises.check_learning
            self._store_verdicts(*(check(self.trace) for check in checks))
        if self.verdicts["learning"].status == "kept" and self.verdicts["finite"].status != "broken":
            self._store_verdicts(
                check_gradients(runner, self.trace), promises.check_validated_weights(self.trace)
            )
        if runner.valid and (detail := find_dropout_in_evaluation(runner)):
            self._store_verdicts(Verdict("modes", "broken", detail))

    def _store_verdicts(self, *verdicts: Verdict | None) -> None:
        self.verdicts |= {verdict.promise: verdict for verdict in verdicts if verdict}

    def _compare_fit(self, runner: FitRunner, trace: Trace) -> list[Verdict]:
        def run_plain_loop() -> Outcome:
            runner.reset_model()
            return replay_training(runner.model, trace)

        updates = self._compare_runs(
            "updates", get_outcome(trace), run_plain_loop, lambda: get_outcome(runner.fit_from_start())
        )
        metrics = self._check_metrics(trace)
        if not runner.has_checkpoint:
            reason = f"epoch {runner.plan.epochs - 1} never ended"
            return [updates, metrics, *(Verdict(name, "unchecked", reason) for name in ("resume", "stop"))]
        resumed = runner.resume_fit(trace)
        resumption = self._check_resumption(runner, trace, resumed, updates)
        if resumption.status == "kept" and self._callbacks:
            trace = runner.fit_from_start(self._callbacks)
            if runner.plan.epochs in promises.list_begun_epochs(trace):  # unless a callback stopped it
                resumed_end = runner.resume_fit(trace, self._callbacks).end
                resumption = self._compare_resumed_run(runner, trace, resumed_end, self._callbacks)
        return [updates, metrics, resumption, promises.check_stop(resumed)]

    def _check_resumption(self, runner: FitRunner, trace: Trace, resumed: Trace, updates: Verdict) -> Verdict:
        begun, epoch_count = promises.list_begun_epochs(resumed), runner.plan.epochs
        if begun[:1] != [epoch_count]:
            return Verdict("resume", "broken", f"initial_epoch={epoch_count - 1} ran epochs {begun}")
        if promises.check_stop(resumed).status != "kept":
            return Verdict("resume", "unchecked", "the resumed run did not stop where it was asked to")
        if updates.status == "unchecked":
            return replace(updates, promise="resume")
        if updates.status == "broken":
            return Verdict("resume", "unchecked", "the unbroken run is itself wrong")
        return self._compare_resumed_run(runner, trace, resumed.end, ())

    def _compare_resumed_run(
        self, runner: FitRunner, trace: Trace, resumed_end: Outcome, callbacks: Sequence[Any]
    ) -> Verdict:
        verdict = self._compare_runs(
            "resume", resumed_end, lambda: trace.end, lambda: runner.resume_fit(trace, callbacks).end
        )
        if verdict.status != "broken":
            return verdict
        hints = (
            [f"no checkpoint holds {promises.format_names(runner.unsaved_names)}"]
            if runner.unsaved_names
            else []
        )
        hints += (
            ["it resumes correctly without the callbacks, whose cur_step_num starts again at 1"]
            if callbacks
            else []
        )
        return replace(verdict, detail="; ".join([verdict.detail, *hints]))

    def _check_metrics(self, trace: Trace) -> Verdict:
        if not trace.validations:
            return Verdict("metrics", "unchecked", promises.explain_missing_validation(trace))
        model = self._runner.model
        unused = copy.deepcopy(get_metrics(model))
        reported = {v.epoch: trace.epoch_metrics.get(v.epoch, {}) for v in trace.validations}
        return self._compare_runs(
            "metrics", build_metrics_outcome(reported), lambda: replay_validation(model, trace, unused)
        )

    def _compare_runs(
        self,
        promise: str,
        actual: Outcome,
        reference: Callable[[], Outcome],
        repeat_actual: Callable[[], Outcome] | None = None,
    ) -> Verdict:
        """Report a difference only if both sides are deterministic. A kept promise costs no second run."""
        expected, start = reference(), self._runner.start
        found = find_differences(actual, expected, self._tolerance, start)
        if not found:
            return Verdict(promise, "kept")
        noise_limit = min(max(difference.size for difference in found), 1.0) / _NOISE_FACTOR
        for first, repeat_run in ((expected, reference), (actual, repeat_actual)):
            if repeat_run and (noise := find_differences(repeat_run(), first, noise_limit, start)):
                return Verdict(
                    promise,
                    "unchecked",
                    f"the model does not repeat itself: run again, {noise[0].text}",
                    is_random=True,
                )
        return Verdict(promise, "broken", describe_differences(found))
