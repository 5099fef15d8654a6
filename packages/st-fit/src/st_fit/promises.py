"""The checks of a trace. The suite and `check_fit` both get their verdicts here."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from st_fit.outcomes import build_metrics_outcome
from st_fit.report import Verdict
from st_fit.trace import Batch, Step, Trace, hash_batch, list_changed_names

_MAX_LISTED_NAME_COUNT = 5


def check_trace(trace: Trace) -> list[Verdict]:
    """The verdicts that need nothing but the trace. Randomness in the model cannot affect them."""
    checks = [
        check_callbacks,
        check_batches,
        check_modes,
        check_finite,
        check_learning,
        check_schedule,
        check_evaluation,
    ]
    if trace.plan.dataset_sink_mode or (trace.plan.valid_dataset_sink_mode and trace.valid):
        checks.append(check_sinking)
    return [check(trace) for check in checks]


def check_callbacks(trace: Trace) -> Verdict:
    for number, (observed, expected) in enumerate(
        zip_longest(trace.events, trace.generate_expected_events()), 1
    ):
        if observed != expected:
            return Verdict(
                "callbacks",
                "broken",
                f"call {number} was {observed or 'missing'}; expected: {expected or 'none'}",
            )
    return Verdict("callbacks", "kept")


def check_batches(trace: Trace) -> Verdict:
    passes = [] if trace.uses_sinking else [("training", trace.steps, trace.list_expected_batches())]
    passes += [
        (f"validation after epoch {validation.epoch}", validation.steps, list(trace.valid))
        for validation in trace.validations
        if not validation.uses_sinking
    ]
    for name, steps, expected in passes:
        if fault := _find_wrong_batch(steps, expected):
            return Verdict("batches", "broken", f"{name}: {fault}")
    if trace.uses_sinking or any(validation.uses_sinking for validation in trace.validations):
        return Verdict(
            "batches",
            "unchecked",
            "a callback cannot see batches under data sinking, only their losses and metrics",
        )
    return Verdict("batches", "kept")


def _find_wrong_batch(steps: Sequence[Step], expected: Sequence[Batch]) -> str | None:
    if len(steps) != len(expected):
        return f"{len(steps)} batches were used, not {len(expected)}"
    for number, (step, batch) in enumerate(zip(steps, expected, strict=True), 1):
        if step.batch != hash_batch(batch):
            return f"step {number} did not get the batch that was next"
    return None


def check_modes(trace: Trace) -> Verdict:
    for number, step in enumerate(trace.steps, 1):
        if not step.training:
            return Verdict("modes", "broken", f"training step {number} ran in evaluation mode")
    for validation in trace.validations:
        if any(step.training for step in validation.steps):
            return Verdict(
                "modes", "broken", f"validation after epoch {validation.epoch} ran in training mode"
            )
    return Verdict("modes", "kept") if trace.steps else Verdict("modes", "unchecked", "no step ran")


def check_finite(trace: Trace) -> Verdict:
    for number, step in enumerate(trace.steps, 1):
        # A loss-scale manager expects overflows, and drops those steps.
        if step.loss is not None and not np.isfinite(step.loss) and not step.overflowed:
            return Verdict(
                "finite", "broken", f"the loss of step {number * trace.steps_per_callback} is {step.loss}"
            )
    # A mask may hold infinities from the start.
    non_finite_names = [
        name for name in list_changed_names(trace.start, trace.end) if not np.isfinite(trace.end[name]).all()
    ]
    if non_finite_names:
        return Verdict("finite", "broken", f"NaN or infinity in {format_names(non_finite_names)}")
    for name, value in build_metrics_outcome(trace.epoch_metrics).items():
        # Single elements can be undefined, such as the precision of a class that was never predicted.
        if value.size and value.dtype.kind == "f" and not np.isfinite(value).any():
            return Verdict("finite", "broken", f"{name} is {value.flat[0]}")
    if all(step.loss is None for step in trace.steps):
        return Verdict("finite", "unchecked", "no training step returned a loss")
    return Verdict("finite", "kept")


def check_learning(trace: Trace) -> Verdict:
    changed_names = set(list_changed_names(trace.start, trace.end))
    unchanged_names = [name for name in trace.weight_names if name not in changed_names]
    if len(unchanged_names) < len(trace.weight_names):
        # Some weights rightly get no gradient, such as an unused head's.
        return Verdict(
            "learning",
            "kept",
            f"but these did not move: {format_names(unchanged_names)}" if unchanged_names else "",
        )
    if trace.steps and all(step.overflowed for step in trace.steps):
        return Verdict("learning", "unchecked", "every step overflowed and was dropped; run more steps")
    return Verdict(
        "learning",
        "broken",
        f"no weight changed in {len(trace.steps) * trace.steps_per_callback} steps: look for a zero learning "
        "rate or gradient, an optimizer that is missing or holds another network's weights, or weights "
        "loaded in PyNative mode after the model first trained",
    )


def check_schedule(trace: Trace) -> Verdict:
    if not trace.valid and not trace.validations:
        return Verdict("schedule", "unchecked", explain_missing_validation(trace))
    expected, ran = trace.list_expected_validations(), [validation.epoch for validation in trace.validations]
    if ran != expected:
        return Verdict("schedule", "broken", f"it ran after epochs {ran}, not {expected}")
    if list(trace.epoch_metrics) != expected:
        return Verdict(
            "schedule",
            "broken",
            f"callbacks got metrics at the end of epochs {list(trace.epoch_metrics)}, not {expected}",
        )
    return Verdict("schedule", "kept")


def check_evaluation(trace: Trace) -> Verdict:
    for validation in trace.validations:
        if validation.changed:
            detail = f"validation after epoch {validation.epoch} changed {format_names(validation.changed)}"
            return Verdict("evaluation", "broken", detail)
    if not trace.validations:
        return Verdict("evaluation", "unchecked", explain_missing_validation(trace))
    return Verdict("evaluation", "kept")


def check_validated_weights(trace: Trace) -> Verdict | None:
    """The broken verdict, if training had moved weights and the last validation used none of them."""
    last = trace.validations[-1] if trace.validations else None
    if (
        last
        and last.has_initial_weights
        and set(list_changed_names(trace.start, last.state)) & set(trace.weight_names)
    ):
        detail = (
            f"validation after epoch {last.epoch} used only weights that training never updates; "
            "build eval_network on the network that is trained"
        )
        return Verdict("metrics", "broken", detail)
    return None


def list_begun_epochs(trace: Trace) -> list[int | None]:
    return [event.epoch for event in trace.events if event.hook == "on_train_epoch_begin"]


def check_stop(trace: Trace) -> Verdict:
    last = trace.plan.stop_after
    asked = next(
        (n for n, event in enumerate(trace.events) if event[:2] == ("on_train_epoch_end", last)), None
    )
    if asked is None:
        return Verdict("stop", "unchecked", f"epoch {last} never ended, so nothing asked to stop")
    after = trace.events[asked + 1 :]
    if [event.hook for event in after] != ["on_train_end"]:
        return Verdict(
            "stop", "broken", f"asked at the end of epoch {last}, then came: {format_names(map(str, after))}"
        )
    return Verdict("stop", "kept")


def check_sinking(trace: Trace) -> Verdict:
    uses_sinking = {"training": [trace.uses_sinking]} if trace.plan.dataset_sink_mode else {}
    if trace.plan.valid_dataset_sink_mode and trace.validations:
        uses_sinking["validation"] = [validation.uses_sinking for validation in trace.validations]
    if not uses_sinking:
        return Verdict("sinking", "unchecked", explain_missing_validation(trace))
    ignored = " and ".join(name for name, flags in uses_sinking.items() if not all(flags))
    if not ignored:
        return Verdict("sinking", "kept")
    # The documentation allows these two to ignore the request, although PyNative does sink on a card.
    if trace.device == "CPU" or not trace.graph_mode:
        where = "on CPU" if trace.device == "CPU" else "in PyNative mode"
        return Verdict(
            "sinking", "unchecked", f"MindSpore ignores sinking {where}, so {ignored} ran without it"
        )
    return Verdict("sinking", "broken", f"{ignored} ran without sinking on {trace.device}")


def explain_missing_validation(trace: Trace) -> str:
    return "no validation ran" if trace.valid else "there is no validation data"


def format_names(names: Iterable[str]) -> str:
    items = list(names)
    more = f" and {len(items) - _MAX_LISTED_NAME_COUNT} more" if len(items) > _MAX_LISTED_NAME_COUNT else ""
    return (", ".join(items[:_MAX_LISTED_NAME_COUNT]) or "nothing") + more
