"""--train: the loss and the optimizer that the models' files define."""

from ms_pt_compare.checks.loss import check_loss
from ms_pt_compare.checks.optimizer import check_optimizer
from ms_pt_compare.execution.session import Session
from ms_pt_compare.pairing.plan import Plan
from ms_pt_compare.protocols.reference import RequestType
from ms_pt_compare.schema.findings import CheckResult, Finding, merge_check_results


def check_training_components(session: Session, plan: Plan) -> CheckResult:
    session.start_stage("comparing the loss and the optimizer", plan)
    items = session.reference.request_items(RequestType.STEPS)
    target_names, reference_names = set(session.backend.model.training_components), set(next(items)[1])
    if not target_names and not reference_names:
        return CheckResult(summaries=["Neither net defines a loss or an optimizer, so no steps were taken."])
    results = []
    for name in ("loss", "optimizer"):
        if name in target_names and name in reference_names:
            results.append(
                check_loss(session, plan, items) if name == "loss" else check_optimizer(session, plan)
            )
        elif name in target_names or name in reference_names:
            cause = (
                f"only the {'MindSpore' if name in target_names else 'PyTorch'} side "
                f"defines its {name}, so that was not compared"
            )
            results.append(CheckResult([Finding("note", name, None, None, cause, unchecked=True)]))
    return merge_check_results(results)
