"""The target's loss on the reference's outputs, so that a difference is the loss's own."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ms_pt_compare.execution.session import Session
from ms_pt_compare.layers.registry import get_kind, propose_replacement
from ms_pt_compare.layers.setting_differences import compare_settings, join_descriptions
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import describe_mismatch
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.output_matching import match_outputs
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.protocols.reference import Items
from ms_pt_compare.schema.findings import CheckResult, ErrorMetrics, Finding, create_fault
from ms_pt_compare.schema.trace import Call
from tierkit.system.serialization import deserialize_dataclass


class _LossMismatch(NamedTuple):
    quantity: str
    error: ErrorMetrics | None
    description: str


def check_loss(session: Session, plan: Plan, response: Items) -> CheckResult:
    items: dict[str, Any] = {}
    while "loss/value" not in items:  # the optimizer's steps follow it
        items.update([next(response)])
    reference = deserialize_dataclass(Call, items["loss/call"])
    loss, target = session.backend.trainer.build_loss()

    def report_fault(cause: str, **details: Any) -> Finding:
        details = {"ms_source": target.source, "pt_source": reference.source} | details
        return create_fault("loss", "loss", "loss", cause, training_only=True, **details)

    try:
        mismatch = _compare_loss(session, plan, loss, items)
    except TargetError as error:
        finding = report_fault(
            f"the loss raises where PyTorch's runs: {error}", ms_source=error.source or target.source
        )
        return CheckResult([finding.to_unchecked() if error.missing_kernel else finding])
    if not mismatch:
        known_difference = get_kind(target.kind).known_difference
        return CheckResult(
            [report_fault(known_difference).to_note()] if known_difference else [],
            ["The loss and its gradient are PyTorch's."],
        )
    cause = (
        join_descriptions(compare_settings(target, reference))
        or f"the loss's {mismatch.quantity} is not PyTorch's"
    )
    finding = report_fault(
        cause, error=mismatch.error, evidence=f"in the loss's {mismatch.quantity}: {mismatch.description}"
    )
    fix = propose_replacement(target, reference)
    if fix and (fixed_loss := session.backend.layer_factory.build_layer(fix.spec, {})) is not None:
        with suppress(TargetError):
            finding = replace(
                finding.replace_fix(fix), confirmed=not _compare_loss(session, plan, fixed_loss, items)
            )
    return CheckResult([finding])


def _compare_loss(session: Session, plan: Plan, loss: Any, items: dict[str, Any]) -> _LossMismatch | None:
    reference_paths = plan.reference.root.output_paths
    matches = match_outputs(plan.target.root.output_paths, reference_paths)
    order = sorted(matches, key=matches.__getitem__)
    outputs = [items[f"loss/input/{index}"] for index in order]
    failures = []
    for labels in _list_label_encodings(items.get("loss/target"), outputs[0]):
        try:
            value, gradients = session.backend.trainer.compute_loss(loss, plan.target.root, outputs, labels)
            break
        except TargetError as failure:
            failures.append(failure)
    else:
        raise failures[0]
    quantities = [("value", value.squeeze(), items["loss/value"].squeeze())]
    quantities += [
        ("gradient", gradient, items[f"loss/gradient/{order[index]}"])
        for index, gradient in gradients.items()
    ]
    for quantity, actual, expected in quantities:
        comparison = session.comparator.compare_tensors(
            actual, expected, "float32", multiplier=tolerances.LOSS_MULTIPLIER
        )
        if not comparison.is_match:
            return _LossMismatch(
                quantity,
                comparison.error,
                describe_mismatch(actual, expected, comparison.tolerance, comparison.error),
            )
    return None


def _list_label_encodings(labels: Array | None, output: Array) -> list[list[Array]]:
    """MindSpore's losses take class indices as int32, as int64, or one-hot."""
    if labels is None or labels.dtype.kind == "f":
        return [[] if labels is None else [labels]]
    class_count = output.shape[-1]
    one_hot = np.eye(class_count, dtype=np.float32)[np.minimum(labels, class_count - 1)]
    return [[labels.astype(np.int32)], [labels], [one_hot]]
