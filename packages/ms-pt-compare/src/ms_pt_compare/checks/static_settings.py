"""Settings that are faults although the run in eval mode does not show them."""

from collections.abc import Iterator

from ms_pt_compare.diagnosis.candidates import FindingCandidate, build_layer_finding
from ms_pt_compare.diagnosis.layer_rules import diagnose_layer
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.layers.registry import get_family, get_kind
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.pairing.unpaired_weights import find_unpaired_weights
from ms_pt_compare.schema.findings import Finding, create_fault
from ms_pt_compare.schema.fixes import Instruction, SetArguments

_L2_NORMALIZE_DEFAULT_EPSILON = 1e-4
_L2_NORMALIZE_PYTORCH_EPSILON = 1e-24  # MindSpore compares it with the squared norm
_HIDDEN = "this input hides it"


def check_layer_settings(state: ComparisonState) -> Iterator[FindingCandidate]:
    plan = state.plan
    target_names, reference_names = (
        {weight.name for weight in weights} for weights in find_unpaired_weights(plan)
    )
    for pair in plan.pairs:
        target, reference = pair.target.call, pair.reference.call
        differences = (
            compare_settings(target, reference) if pair.is_one_to_one and not target.is_custom else []
        )
        if reference.is_function and get_family(reference.kind) == "dropout":
            continue  # its caller may pass a rate of 0 in eval mode, so only the random sites can tell
        if differences and target.key in state.result.zero_padded_max_pools:
            evidence = (
                f"{_HIDDEN}; zero padding gives 0 for an all-negative window, and PyTorch pads with -inf"
            )
            yield diagnose_layer(plan, target, reference, differences).update_finding(evidence=evidence)
            continue
        # A normalization layer may cancel a bias, but the checkpoint still has it.
        has_unpaired_bias = (
            target.weights.get("bias") in target_names or reference.weights.get("bias") in reference_names
        )
        faults = [
            difference
            for difference in differences
            if difference.name != "padding_idx"
            if difference.is_always_fault or (difference.name == "bias" and has_unpaired_bias)
        ]
        if not faults:
            continue
        candidate = diagnose_layer(plan, target, reference, faults)
        fix = candidate.finding.fix_action
        if fix and len(faults) < len(differences):  # its other settings are compensated outside the layer
            candidate = candidate.replace_fix(Instruction(str(fix)))
        elif not fix and target.kind == "layernorm":
            candidate = candidate.replace_fix(Instruction("set requires_grad = False on gamma and beta"))
        yield candidate.update_finding(
            evidence="it shows only in training" if candidate.finding.training_only else _HIDDEN
        )


def check_operator_settings(plan: Plan) -> Iterator[Finding]:
    """Primitives whose defaults show only on tiny values."""
    reference_normalizes = any(node.operation == "normalize" for node in plan.reference.nodes)
    for path, layer in plan.target.layers.items():
        paths, source = (path, plan.reference_paths.get(path)), layer.return_source
        for name, operator in layer.operators.items():
            if (
                operator["type"] == "L2Normalize"
                and reference_normalizes
                and operator["epsilon"] == _L2_NORMALIZE_DEFAULT_EPSILON
            ):
                cause = (
                    f"{name} has ops.L2Normalize's epsilon of 1e-4, which shows on vectors shorter than 0.01"
                )
                fix = SetArguments({"epsilon": _L2_NORMALIZE_PYTORCH_EPSILON})
                yield create_fault("setting", *paths, cause, fix, ms_source=source, evidence=_HIDDEN)


def list_known_differences(plan: Plan) -> Iterator[Finding]:
    """Notes on loss layers, which differ on special values that no probe has."""
    for pair in plan.pairs:
        kind = get_kind(pair.target.call.kind)
        if kind.family == "loss" and kind.known_difference:
            yield build_layer_finding(
                plan, pair.target.call, pair.reference.call, "layer", kind.known_difference
            ).to_note()
