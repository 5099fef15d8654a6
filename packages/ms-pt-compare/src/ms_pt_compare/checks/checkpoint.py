"""Conversion of the reference's weights to a checkpoint, and the check of one that the user converted."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array, take_sample
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.pairing.unpaired_weights import find_unpaired_weights
from ms_pt_compare.pairing.weight_mapping import WeightMapping
from ms_pt_compare.schema.findings import CheckResult, Finding, create_fault, create_note
from ms_pt_compare.schema.fixes import Instruction
from ms_pt_compare.schema.result import get_verdict
from tierkit.errors import InputError
from tierkit.models.arrays import measure_difference
from tierkit.system.files import make_directory

_MAX_LISTED_KEY_COUNT = 5


def check_checkpoint(session: Session, state: ComparisonState, path: Path) -> CheckResult:
    _require_real_weights(state, "--ms-weights")
    store = session.backend.checkpoints
    stored = store.read_checkpoint(path)
    result = CheckResult(_compare_arrays(session, state.plan, stored))
    count = sum(store.get_checkpoint_key(name) in stored for name in state.plan.weight_map.by_name)
    summary = f"All {count} weights in {path.name} are PyTorch's."
    return result if result.faults else CheckResult(result.findings, [summary])


def save_checkpoint(
    session: Session, state: ComparisonState, path: Path, findings: list[Finding]
) -> CheckResult:
    """The file is kept only if it loads back into the model with every weight correct."""
    _require_real_weights(state, "--save-ms-weights")
    plan, model, store = state.plan, session.backend.model, session.backend.checkpoints
    has_swapped_layers = any(finding.is_fault and finding.kind == "swapped" for finding in findings)
    if find_unpaired_weights(plan).target or plan.weight_map.conflicts or has_swapped_layers:
        cause = f"{path.name} was not written, because the weights do not pair one to one"
        return CheckResult([create_note("checkpoint", cause, unchecked=True)])
    if path.exists() and (verdict := get_verdict(findings)) != "match":
        return CheckResult(
            [create_note("checkpoint", f"{path.name} was not replaced, because the verdict is {verdict}")]
        )
    session.start_stage("writing the checkpoint", plan)
    staged_path = Path(str(session.request.staged_checkpoint_path))
    make_directory(staged_path.parent)
    store.write_checkpoint(staged_path)
    for name in filter(model.is_parameter, plan.weight_map.by_name):
        model.write_weight(name, np.full(model.weights[name].shape, np.nan, np.float32))
    store.load_checkpoint(staged_path)
    arrays = {store.get_checkpoint_key(name): model.read_weight(name) for name in plan.weight_map.by_name}
    if faults := CheckResult(_compare_arrays(session, plan, arrays)).faults:
        raise InputError(f"{path.name} was not written, because it does not load back: {faults[0].cause}")
    return CheckResult(
        summaries=[
            f"Wrote {len(arrays)} weights to {path}, loaded them back, and found them equal to PyTorch's."
        ]
    )


def _require_real_weights(state: ComparisonState, flag: str) -> None:
    if state.graph.weight_source in ("random", "ones"):
        raise InputError(f"{flag} needs a recording that was made with --pt-weights")


def _select_stored_weights(plan: Plan, stored_names: Collection[str]) -> dict[str, WeightMapping]:
    """A checkpoint may omit a constant that the target's constructor computes."""
    return {
        name: mapping
        for name, mapping in plan.weight_map.by_name.items()
        for source in [plan.get_source_weight(name)]
        if not source.is_constant or name in stored_names or (source.is_random and source.is_persistent)
    }


def _compare_arrays(session: Session, plan: Plan, stored: dict[str, Array]) -> list[Finding]:
    mappings = _select_stored_weights(
        plan,
        stored_names={
            name
            for name in plan.weight_map.by_name
            if session.backend.checkpoints.get_checkpoint_key(name) in stored
        },
    )
    keys = {name: session.backend.checkpoints.get_checkpoint_key(name) for name in plan.target.weights}
    keys_by_sample = {take_sample(array).tobytes(): key for key, array in stored.items()}
    session.progress.start_stage("checking the checkpoint", len(mappings))
    findings = []
    for name, expected in session.loader.fetch_weights(mappings):
        weight, key = plan.target.weights[name], keys[name]
        if cause := _describe_difference(key, stored.get(key), expected.reshape(weight.shape)):
            other_key = keys_by_sample.get(take_sample(expected).tobytes(), key)
            cause += f"; its values are stored as {other_key}" if other_key != key else ""
            fix = Instruction(f"store {' + '.join(mappings[name].sources)} as {key}")
            source = plan.target.layers[weight.owner].definition_source
            findings.append(
                create_fault(
                    "checkpoint",
                    weight.owner,
                    plan.get_source_weight(name).owner,
                    cause,
                    fix,
                    ms_source=source,
                )
            )
    known_keys = set(keys.values())
    if extra_keys := [
        key for key, array in stored.items() if key not in known_keys and array.dtype.kind == "f"
    ]:
        listing = ", ".join(extra_keys[:_MAX_LISTED_KEY_COUNT])
        findings.append(
            create_note(
                "checkpoint",
                f"the net has no weight for {len(extra_keys)} tensors of the checkpoint: {listing}",
            )
        )
    return findings


def _describe_difference(key: str, actual: Array | None, expected: Array) -> str | None:
    if actual is None:
        return f"{key} is missing from the checkpoint, and load_param_into_net skips it without raising"
    if actual.shape != expected.shape:
        return f"{key} has shape {actual.shape} in the checkpoint, and {expected.shape} in the net"
    difference = measure_difference(actual, expected)
    if difference.relative <= (
        tolerances.CHECKPOINT_FLOAT16 if actual.dtype == np.float16 else tolerances.CHECKPOINT
    ):
        return None
    is_transposed = actual.ndim == 2 and np.array_equal(actual.T, expected)
    return f"{key} in the checkpoint is " + (
        "transposed" if is_transposed else f"not PyTorch's ({difference})"
    )
