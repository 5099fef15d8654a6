"""`check_fit`: the general checks, on a user's own model and data sets."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from st_fit.checker import FitChecker
from st_fit.data import check_data, read_sample
from st_fit.report import PROMISES, BrokenPromiseError, FitReport, UncheckedWarning, Verdict
from st_fit.runner import FitError, FitRunner
from st_fit.state import find_foreign_optimizer, ms, preserve_model
from st_fit.trace import Plan
from tierkit.errors import InputError
from tierkit.mindspore_support.private_api import get_metrics, require_private_names


def check_fit(
    model: Any,
    train_dataset: Any,
    valid_dataset: Any = None,
    *,
    epochs: int = 2,
    valid_frequency: int | list[int] = 1,
    dataset_sink_mode: bool = False,
    valid_dataset_sink_mode: bool = False,
    sink_size: int = -1,
    max_batches: int | None = 32,
    tolerance: float = 1e-3,
    callbacks: Any = None,
) -> FitReport:
    """Check that `model.fit` keeps its promises on this data, and leave the model as it was.

    It runs on the current device and in the current mode. The options that `fit` also has go to `fit`.

    Args:
        model: A `mindspore.train.Model`, with metrics if there is a `valid_dataset`.
        epochs: At least 2, so that there is an epoch to resume.
        max_batches: How many batches of each data set to use and hold in memory. None uses them all.
        tolerance: The largest difference between two runs, as a fraction of a loss or metric, or of how far a
            parameter moved.
        callbacks: A callback or a list of them. They run in several fits, and their attributes are restored
            after each.

    Returns:
        The report. If it has unchecked promises it is false, and an `UncheckedWarning` names them.

    Raises:
        BrokenPromiseError: An AssertionError that names the broken promises and holds the report.
        InputError: A ValueError: an argument is wrong, or a data set cannot be read.
        NotCheckedError: This device lacks a kernel that the model needs.
    """
    __tracebackhide__ = True
    require_private_names("fit")
    plan = Plan(epochs, valid_frequency, dataset_sink_mode, valid_dataset_sink_mode, sink_size)
    datasets = {"train_dataset": train_dataset}
    if valid_dataset is not None:
        datasets["valid_dataset"] = valid_dataset
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks] if callbacks else []
    _validate_objects(model, datasets, callbacks)
    _validate_options(plan, max_batches, tolerance)

    samples = [read_sample(name, dataset, max_batches) for name, dataset in datasets.items()]
    verdicts = [check_data(samples)]
    if empty := [sample.name for sample in samples if not sample.batches]:
        if verdicts[0].status == "broken":
            raise BrokenPromiseError(_complete_as_unchecked(verdicts, "there was no data"))
        raise InputError(
            f"{empty[0]} has no batches; is it shorter than one batch, with drop_remainder=True?"
        )

    valid = samples[1].batches if valid_dataset is not None else []
    if optimizer := find_foreign_optimizer(model):
        detail = (
            f"the optimizer {optimizer} holds none of this network's weights; it was built on another network"
        )
        verdicts.append(Verdict("learning", "broken", detail))
        raise BrokenPromiseError(_complete_as_unchecked(verdicts, "the optimizer cannot train this network"))

    with preserve_model(model), tempfile.TemporaryDirectory(prefix="st-fit-") as directory:
        runner = FitRunner(model, samples[0].batches, valid, plan, Path(directory))
        checker = FitChecker(runner, callbacks, tolerance)
        try:
            checker.check_promises()
        except FitError as failure:
            verdicts += [*checker.verdicts.values(), Verdict("runs", "broken", str(failure))]
            raise BrokenPromiseError(_complete_as_unchecked(verdicts, "fit failed")) from failure.__cause__

    verdicts += [*checker.verdicts.values(), Verdict("runs", "kept")]
    report = FitReport(verdicts, checker.trace.losses.tolist(), checker.trace.epoch_metrics)
    report.raise_if_broken()
    if report.unchecked:
        reasons = "; ".join(f"{promise} ({reason})" for promise, reason in report.unchecked.items())
        warnings.warn(f"check_fit did not check: {reasons}", UncheckedWarning, stacklevel=2)
    return report


def _validate_objects(model: Any, datasets: dict[str, Any], callbacks: Sequence[Any]) -> None:
    if not isinstance(model, ms.train.Model):
        raise InputError(
            f"model must be a mindspore.train.Model, not a {type(model).__name__}: "
            "pass Model(network, loss_fn, optimizer, metrics)"
        )
    for name, dataset in datasets.items():
        if not isinstance(dataset, ms.dataset.Dataset):
            raise InputError(f"{name} must be a MindSpore data set, not a {type(dataset).__name__}")
    for callback in callbacks:
        if not isinstance(callback, ms.train.Callback):
            raise InputError(f"callbacks must be mindspore.train.Callback objects, not {callback!r}")
    if "valid_dataset" in datasets and not get_metrics(model):
        raise InputError(
            "the model has no metrics to validate with: give it some, or leave valid_dataset out"
        )


def _validate_options(plan: Plan, max_batches: int | None, tolerance: float) -> None:
    def are_counts(*values: Any) -> bool:
        return all(type(value) is int and value > 0 for value in values)

    frequency = plan.valid_frequency
    rules = {
        "epochs": (are_counts(plan.epochs) and plan.epochs > 1, "an integer of at least 2"),
        "valid_frequency": (
            are_counts(*frequency) if isinstance(frequency, list) else are_counts(frequency),
            "a positive integer or a list of them",
        ),
        "dataset_sink_mode": (isinstance(plan.dataset_sink_mode, bool), "True or False"),
        "valid_dataset_sink_mode": (isinstance(plan.valid_dataset_sink_mode, bool), "True or False"),
        "sink_size": (are_counts(plan.sink_size) or plan.sink_size == -1, "a positive integer or -1"),
        "max_batches": (are_counts(max_batches) or max_batches is None, "a positive integer or None"),
        "tolerance": (isinstance(tolerance, int | float) and 0 <= tolerance < 1, "at least 0 and below 1"),
    }
    values_by_name = {**vars(plan), "max_batches": max_batches, "tolerance": tolerance}
    for name, (is_valid, expected) in rules.items():
        if not is_valid:
            raise InputError(f"{name} must be {expected}, not {values_by_name[name]!r}")


def _complete_as_unchecked(verdicts: list[Verdict], reason: str) -> FitReport:
    decided_names = {"sinking", *(verdict.promise for verdict in verdicts)}
    return FitReport(
        [*verdicts, *(Verdict(name, "unchecked", reason) for name in PROMISES if name not in decided_names)]
    )
