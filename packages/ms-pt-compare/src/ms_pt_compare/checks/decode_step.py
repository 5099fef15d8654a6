"""For a model with a cache: each side decodes one token from the cache that it has filled itself."""

from ms_pt_compare.diagnosis.candidates import build_root_finding
from ms_pt_compare.execution.session import Session
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.comparison import describe_mismatch
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.observer import TargetError
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import CheckResult


def check_decode_step(session: Session, plan: Plan) -> CheckResult:
    reference = session.reference
    items = (
        dict(reference.request_items(RequestType.DECODE_STEP))
        if reference.has_response(RequestType.DECODE_STEP)
        else {}
    )
    if not items:
        return CheckResult()
    session.start_stage("decoding one token", plan)
    try:
        actual, reason = (
            session.backend.runner.run_decode_step(items["ids"]),
            "it returns no cache with use_cache=True",
        )
    except TargetError as failure:  # a port may manage its cache in another way
        actual, reason = None, f"it raises {failure}"
    if actual is None:
        return CheckResult(
            [build_root_finding(plan, "inputs", f"no decode step was checked: {reason}").to_note()]
        )
    expected = items["output"]
    comparison = session.model_comparator.compare_tensors(
        actual, expected, expected.dtype.name, multiplier=tolerances.END_TO_END_MULTIPLIER
    )
    if comparison.is_match:
        return CheckResult(summaries=["One decode step from the port's own cache gives PyTorch's result."])
    description = describe_mismatch(actual, expected, comparison.tolerance, comparison.error)
    cause = "a decode step from its own cache differs from PyTorch's, although the prefill matches"
    finding = build_root_finding(
        plan, "code", cause, error=comparison.error, evidence=f"at the first output: {description}"
    )
    return CheckResult([finding if comparison.is_large_error else finding.to_unchecked()])
