"""The target's optimizer on the reference's gradients, so that a difference is the optimizer's own."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.backend import TargetOptimizer
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import CheckResult, Finding, create_fault
from ms_pt_compare.schema.fixes import Instruction

_CLASSIC_DIFFERENCES = {
    "AdamWeightDecay": (
        "nn.AdamWeightDecay has no bias correction, and other defaults for eps and weight_decay"
    ),
    "RMSProp": "nn.RMSProp starts its mean square at 1, has eps under the root, and a default decay of 0.9",
    "Adagrad": "nn.Adagrad starts its accumulator at 0.1 unless it is given accum=0.0",
    "Adam": "check the rate, betas and weight_decay; nn.Adam also weighs eps more when gradients are tiny",
    "SGD": "check the rate (nn.SGD's default is 0.1, PyTorch's 1e-3), momentum and weight_decay",
    "Momentum": "check the rate, momentum and weight_decay",
}
_NAN_SQUARED_ERROR = 1e30  # finite, because a non-finite total means that the reference is at fault


@dataclass(frozen=True)
class _UpdateComparison:
    """The errors of the changes to the weights, relative to the reference's changes."""

    optimizer: TargetOptimizer
    reference: dict[str, Any]
    max_weight_error: float
    total_error: float

    @property
    def is_match(self) -> bool:
        is_classic_adam = (
            self.optimizer.is_classic and self.optimizer.type_name == self.reference["type"] == "Adam"
        )
        total_tolerance = tolerances.CLASSIC_ADAM_TOTAL if is_classic_adam else tolerances.OPTIMIZER_TOTAL
        return self.max_weight_error <= tolerances.OPTIMIZER_STEP and self.total_error <= total_tolerance


def check_optimizer(session: Session, plan: Plan) -> CheckResult:
    trainer = session.backend.trainer

    def report_fault(cause: str) -> Finding:
        return create_fault(
            "optimizer",
            "optimizer",
            "optimizer",
            cause,
            ms_source=trainer.get_optimizer_source(),
            training_only=True,
        )

    try:
        comparison = _run_steps(session, plan, trainer.build_optimizer())
    except TargetError as error:
        finding = report_fault(f"the optimizer raises: {error}")
        return CheckResult([finding.to_unchecked() if error.missing_kernel else finding])
    optimizer, reference, step_count = (
        comparison.optimizer,
        comparison.reference,
        comparison.reference["steps"],
    )
    if not math.isfinite(comparison.total_error):
        cause = (
            f"PyTorch's weights do not move, or do not stay finite, in {step_count} steps; try another rate"
        )
        return CheckResult([report_fault(cause).to_unchecked()])
    if comparison.is_match:
        summary = (
            f"After {step_count} optimizer steps the changes to the weights are "
            f"within {comparison.total_error:.1g} of PyTorch's."
        )
        return CheckResult(summaries=[summary])
    cause = f"{optimizer.type_name} updates the weights differently from PyTorch's {reference['type']}"
    if optimizer.is_classic and optimizer.type_name in _CLASSIC_DIFFERENCES:
        cause += f": {_CLASSIC_DIFFERENCES[optimizer.type_name]}"
    largest_error = max(comparison.total_error, comparison.max_weight_error)
    evidence = (
        f"after {step_count} steps on PyTorch's gradients, "
        "the changes to the weights have a relative L2 error "
        f"of {largest_error:.2g} (tolerance {tolerances.OPTIMIZER_STEP:g})"
    )
    finding = replace(report_fault(cause), evidence=evidence)
    if equivalent := trainer.find_equivalent_optimizer(reference["type"], reference["settings"]):
        code, factory = equivalent
        with suppress(TargetError):
            is_confirmed = _run_steps(session, plan, trainer.build_optimizer(factory)).is_match
            finding = replace(finding.replace_fix(Instruction(code)), confirmed=is_confirmed)
    return CheckResult([finding])


def _run_steps(session: Session, plan: Plan, optimizer: TargetOptimizer) -> _UpdateComparison:
    model, mappings = session.backend.model, plan.weight_map.by_name
    initial_values = {
        name: model.read_weight(name).copy() for name in mappings if model.weights[name].is_trainable
    }

    def map_arrays(arrays: dict[str, Array]) -> dict[str, Array]:
        return {
            name: mapping.convert_arrays([arrays[source] for source in mapping.sources]).reshape(
                model.weights[name].shape
            )
            for name, mapping in mappings.items()
            if all(source in arrays for source in mapping.sources)
        }

    reference: dict[str, Any] = {}
    arrays: dict[str, Array] = {}
    first_magnitudes: dict[str, Array] = {}
    try:
        for key, value in session.reference.request_items(RequestType.STEPS):
            session.progress.count_step()
            match key.split("/"):
                case ["optimizer"]:
                    reference = value
                case ["gradients", _, *name] | ["weights", *name]:
                    arrays["/".join(name)] = value
                case ["step", _]:
                    gradients, arrays = map_arrays(arrays), {}
                    first_magnitudes = first_magnitudes or {
                        name: np.abs(gradients[name]) for name in initial_values if name in gradients
                    }
                    optimizer.apply_gradients(gradients)
        final_values = map_arrays(arrays)
        updates = [
            (initial_values[name], model.read_weight(name), final_values[name], magnitudes)
            for name, magnitudes in first_magnitudes.items()
            if name in final_values
        ]
        return _UpdateComparison(optimizer, reference, *_measure_updates(updates, reference["steps"]))
    finally:
        for weight_name, array in initial_values.items():
            model.write_weight(weight_name, array)


def _measure_updates(
    updates: list[tuple[Array, Array, Array, Array]], step_count: int
) -> tuple[float, float]:
    """From each weight's initial, actual and expected values and its first gradient's magnitudes."""
    noise_floor = tolerances.GRADIENT_NOISE_FLOOR * float(
        np.median([update[-1].mean() for update in updates] or [0])
    )
    max_weight_error = total_squared_error = total_squared_change = 0.0
    for initial, actual, expected, magnitudes in updates:
        rounding = tolerances.WEIGHT_ROUNDING_PER_STEP * step_count * np.abs(expected)
        squared_error = np.maximum(np.abs(actual - expected) - rounding, 0).astype(np.float64) ** 2
        squared_change = (expected - initial).astype(np.float64) ** 2
        is_ordinary = magnitudes > tolerances.ORDINARY_GRADIENT
        if squared_change[is_ordinary].any():
            max_weight_error = max(
                max_weight_error,
                math.sqrt(squared_error[is_ordinary].sum() / squared_change[is_ordinary].sum()),
            )
        is_significant = (magnitudes > noise_floor) | (magnitudes == 0)
        total_squared_error += np.nan_to_num(squared_error[is_significant], nan=_NAN_SQUARED_ERROR).sum()
        total_squared_change += squared_change[is_significant].sum()
    return max_weight_error, math.sqrt(
        total_squared_error / total_squared_change
    ) if total_squared_change > 0 else math.nan
