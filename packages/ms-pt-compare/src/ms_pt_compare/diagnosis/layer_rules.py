"""The cause and the fix for a pair of layers that differ."""

from dataclasses import replace
from typing import Any

from ms_pt_compare.diagnosis.candidates import FindingCandidate, build_layer_finding
from ms_pt_compare.layers.registry import get_kind, propose_replacement
from ms_pt_compare.layers.setting_differences import SettingDifference, are_settings_equal, join_descriptions
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.schema.fixes import SetAttributes
from ms_pt_compare.schema.trace import Call

_ATTRIBUTE_ALIASES = {"epsilon": "eps", "variance_epsilon": "eps"}


def diagnose_layer(
    plan: Plan, target: Call, reference: Call, differences: list[SettingDifference]
) -> FindingCandidate:
    """`differences` is empty if the settings show no cause."""
    cause = join_descriptions(differences)
    if target.is_custom or reference.is_custom:
        cause = cause or f"{target.type_name} computes something other than PyTorch's {reference.type_name}"
        finding = build_layer_finding(
            plan, target, reference, "layer", cause, propose_attributes(target, reference)
        )
        return FindingCandidate(finding, target=target, reference=reference)
    kind = get_kind(target.kind)
    fix = (
        propose_replacement(target, reference)
        if differences or (kind.known_difference and kind.replacement)
        else None
    )
    if fix and plan.target.layers[target.path].is_mint and target.kind == reference.kind:
        arguments = _list_mint_arguments(reference, differences)
        fix = replace(fix, changed_arguments=arguments) if arguments else None
    previous_call = plan.target.calls[target.index - 1]
    has_unpaired_padding = "pad" in previous_call.kind and previous_call.key not in plan.expectations
    if has_unpaired_padding and any(difference.name == "padding" for difference in differences):
        cause += f"; the padding that {previous_call.path} adds before it does not act as PyTorch's"
        fix = fix and replace(fix, removed_layer=previous_call.path)
    finding = build_layer_finding(
        plan,
        target,
        reference,
        "setting" if differences else "layer",
        cause or _describe_equal_settings(target),
        fix,
        training_only=bool(differences) and all(difference.is_training_only for difference in differences),
    )
    return FindingCandidate(finding, target=target, reference=reference)


def _list_mint_arguments(reference: Call, differences: list[SettingDifference]) -> dict[str, Any]:
    """PyTorch's own arguments; empty if a setting is not one of them."""
    arguments = {item.name: reference.settings[item.name] for item in differences}
    if isinstance(padding := arguments.get("padding"), tuple):  # a setting holds both ends of each axis
        if padding[::2] != padding[1::2]:
            return {}
        arguments["padding"] = padding[::2]
    return arguments if arguments.keys() <= get_kind(reference.kind).parameters.keys() else {}


def _describe_equal_settings(target: Call) -> str:
    other_causes = "its other arguments, such as a mask, or " if len(target.inputs) > 1 else ""
    known_difference = get_kind(target.kind).describe_known_difference(target.settings)
    return known_difference or f"its settings are PyTorch's, so {other_causes}MindSpore's kernel must differ"


def propose_attributes(target: Call, reference: Call) -> SetAttributes | None:
    """The reference's value for each numeric attribute that both layers have and that differs."""
    expected = {_ATTRIBUTE_ALIASES.get(name, name): value for name, value in reference.settings.items()}
    attributes = {
        name: value
        for name, actual in (target.settings.items() if target.is_custom else ())
        if isinstance(value := expected.get(_ATTRIBUTE_ALIASES.get(name, name)), int | float)
        if not are_settings_equal(actual, value)
    }
    return SetAttributes(attributes) if attributes else None
