"""Dropout and its relatives. No two frameworks draw the same masks, so rate, mask and scale are compared."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.execution.session import Session
from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import CheckResult, Finding, create_fault, create_note
from ms_pt_compare.schema.fixes import InsertLayer, LayerSpec, RemoveLayer, SetArguments
from ms_pt_compare.schema.scenario import RandomSite
from ms_pt_compare.schema.trace import Trace, format_path, is_within
from tierkit.system.serialization import deserialize_dataclass


def check_random_sites(session: Session, state: ComparisonState) -> CheckResult:
    plan, trainer = state.plan, session.backend.trainer
    if not session.reference.has_response(RequestType.RANDOM_SITES):
        return _compare_traced_layers(plan, "the recording is from an earlier release", is_required=False)
    session.start_stage("comparing dropout", plan)
    items = dict(session.reference.request_items(RequestType.RANDOM_SITES))
    if "failed" in items:
        return _compare_traced_layers(plan, "PyTorch's net raises in training mode", session.options.train)
    inputs = state.graph.inputs.replace_arrays([items[key] for key in items if key.startswith("input/")])
    try:
        try:
            actual = trainer.find_random_sites(inputs)
        except TargetError:  # it may accept only the user's shapes
            actual = trainer.find_random_sites(inputs := state.graph.inputs)
        expected = [deserialize_dataclass(RandomSite, site) for site in items["sites"]]
        count, findings = len(expected), list(_compare_sites(plan, actual, expected))
        has_missing_sites = any(finding.ms_layer is None for finding in findings)
        is_inline = items["inline"] or (has_missing_sites and trainer.has_inline_randomness(inputs))
    except TargetError as failure:
        return _compare_traced_layers(
            plan, f"the port raises in training mode ({failure})", session.options.train
        )
    if not is_inline:
        summary = f"Compared dropout and its relatives by rate, mask and scale ({count} in PyTorch)."
        return CheckResult(findings, [summary] if count else [])
    # Such code may be the equivalent of a layer that is on one side only.
    owners = ", ".join(f"PyTorch's {format_path(path)}" for path in items["inline"]) or "the port"
    cause = f"the code of {owners} draws random numbers in training, which were not compared"
    findings = [item if item.kind == "dropout" else item.to_note() for item in findings]
    return CheckResult([*findings, create_note("dropout", cause, unchecked=session.options.train)])


def _compare_traced_layers(plan: Plan, reason: str, is_required: bool) -> CheckResult:
    """The eval mode run shows only paired layers reliably, and those are compared by their settings."""
    actual, expected = _list_traced_sites(plan.target), _list_traced_sites(plan.reference)
    cause = f"only the dropout layers that eval mode calls were compared, because {reason}"
    findings = [
        item if item.kind == "dropout" else item.to_note() for item in _compare_sites(plan, actual, expected)
    ]
    return CheckResult([*findings, create_note("dropout", cause, unchecked=is_required)])


def _list_traced_sites(trace: Trace) -> list[RandomSite]:
    return [
        RandomSite(call.path, rate, "element", 1 / (1 - rate), trace.get_source(call), is_layer=True)
        for call in trace.calls
        if get_family(call.kind) == "dropout"
        and not call.is_function
        and 0 < (rate := call.settings["p"]) < 1
    ]


def _compare_sites(plan: Plan, actual: list[RandomSite], expected: list[RandomSite]) -> Iterator[Finding]:
    for pair in plan.pairs:  # a pair of built-in layers whose settings differ is reported for that
        target, reference = pair.target.call, pair.reference.call
        if (
            not reference.is_function
            and get_family(target.kind)
            == get_family(reference.kind)
            in (
                "dropout",
                "attention",
            )
            and compare_settings(target, reference)
        ):
            for sites, path in ((actual, target.path), (expected, reference.path)):
                sites[:] = [site for site in sites if site.path != path]
    # Within paired layers first, where equal sites take precedence; then anywhere.
    for is_local, must_be_equal in ((True, True), (True, False), (False, True), (False, False)):
        for site in list(actual):
            scope = _find_reference_scope(plan, site) if is_local else ""
            for other in expected:
                is_equal = not _describe_difference(site, other)
                if is_within(other.path, scope) and (is_equal or not must_be_equal):
                    actual.remove(site)
                    expected.remove(other)
                    yield from () if is_equal else [_report_difference(site, other)]
                    break
    for site in actual:
        cause = f"it {_describe_site(site)} in training, and PyTorch has no dropout here"
        fix = RemoveLayer() if site.is_layer else None
        yield create_fault(
            "extra-layer", site.path, None, cause, fix, ms_source=site.source, training_only=True
        )
    yield from (_report_missing(plan, site) for site in expected)


def _find_reference_scope(plan: Plan, site: RandomSite) -> str:
    """The counterpart of the innermost paired layer whose code uses the site."""
    owner = (plan.target.layers[site.path].parent_path or "") if site.is_layer else site.path
    while owner not in plan.reference_paths:
        owner = plan.target.layers[owner].parent_path or ""
    return plan.reference_paths[owner]


def _describe_site(site: RandomSite) -> str:
    if not site.rate:
        return f"applies noise with a standard deviation of {site.spread:.2g}"
    return f"drops {site.rate * 100:.3g}%" + ("" if site.mask == "element" else f" by {site.mask}")


def _describe_difference(site: RandomSite, other: RandomSite) -> str | None:
    limit = tolerances.DROPOUT_RATE_STANDARD_ERRORS * math.hypot(site.standard_error, other.standard_error)
    if abs(site.rate - other.rate) > limit + tolerances.DROPOUT_RATE:
        return f"it drops {site.rate * 100:.3g}% in training, and PyTorch {other.rate * 100:.3g}%"
    if site.mask != other.mask:
        return f"it drops by {site.mask} in training, and PyTorch by {other.mask}"
    scale_limit = (limit * 2 * max(site.spread, other.spread) + tolerances.DROPOUT_RATE) * max(
        other.scale, 1
    ) ** 2
    if abs(site.scale - other.scale) > scale_limit:
        return f"it scales the kept values by {site.scale:.4g} in training, and PyTorch by {other.scale:.4g}"
    if abs(site.spread - other.spread) > scale_limit:
        return f"it {_describe_site(site)} in training, and PyTorch {_describe_site(other)}"
    return None


def _report_difference(site: RandomSite, other: RandomSite) -> Finding:
    is_rate_only = not _describe_difference(replace(site, rate=other.rate, scale=other.scale), other)
    fix = (
        SetArguments({"p": other.rate})
        if is_rate_only and not (site.standard_error or other.standard_error)
        else None
    )
    cause = str(_describe_difference(site, other))
    sources = {"ms_source": site.source, "pt_source": other.source}
    return create_fault("dropout", site.path, other.path, cause, fix, **sources, training_only=True)


def _report_missing(plan: Plan, site: RandomSite) -> Finding:
    layer = plan.reference.layers[site.path]
    name = layer.type_name if site.is_layer and layer.is_custom else "dropout"
    cause = f"PyTorch's {name} of {site.rate * 100:.3g}% is missing"
    fix = (
        InsertLayer(LayerSpec("Dropout", {"p": site.rate})) if site.mask == "element" and site.rate else None
    )
    return create_fault(
        "missing-layer", None, site.path, cause, fix, pt_source=site.source, training_only=True
    )
