"""Comparison of a cell's two modes, which separates real differences from randomness and rounding.

The modes mostly agree at once. Only a difference pays for the further runs that explain it.
"""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ut_compile.comparison import determinism
from ut_compile.execution.arguments import perturb_array
from ut_compile.execution.runner import CallError, CellRunner, RunRecord
from ut_compile.numerics.distributions import compare_distributions
from ut_compile.numerics.values import (
    Difference,
    ValueKey,
    Values,
    filter_above_noise,
    find_differences,
    measure_noise,
)

_MAX_REPEAT_COUNT = 16
_MIN_REPEAT_COUNT = 5
_LARGE_MODEL_ELEMENTS = 1 << 20  # with more parameters than this, two repeats are enough and more are slow
_SAMPLE_COUNT = 40
# Opposite pairs, so that one of each pair flips a ReLU whose input is near zero.
_PERTURBATION_SEEDS_AND_SIGNS = ((1, 1), (1, -1), (2, 1), (2, -1))
_COARSE_NOISE_FACTOR = 100  # noise of this many tolerances could hide a small fault
_MAX_EXCUSED_ERROR = 0.3  # beside an tolerated difference of this size, agreement would mean nothing

FIXED_NOTE = "the net is random; its values were compared with dropout off and random draws fixed"
SAMPLED_NOTE = f"the net is random; it was compared by the means of {_SAMPLE_COUNT} draws, and cell by cell"
NORMS_NOTE = "batch norm amplifies rounding here, so the net was also compared on its running statistics"


class Arbitration(NamedTuple):
    wrong_mode: Literal["graph", "pynative"]
    evidence: str


@dataclass(frozen=True)
class Outcome:
    differences: list[Difference] = field(default_factory=list)
    """The differences that neither randomness nor rounding explains."""
    is_frozen: bool = False
    """Whether calls vary in PyNative mode and not in graph mode."""
    is_coarse: bool = False
    """Whether a small difference could have been missed, so that the child cells need a check."""
    is_dominated_by_noise: bool = False
    notes: tuple[str, ...] = ()
    is_stubbed: bool = False
    """Whether the cell is random, and was compared with its random operators stubbed."""
    is_sampled: bool = False
    """Whether the cell is random, and was compared by distribution."""
    arbitration: Arbitration | None = None

    @property
    def is_wrong(self) -> bool:
        return bool(self.differences) or self.is_frozen

    @property
    def is_random(self) -> bool:
        return self.is_frozen or self.is_stubbed or self.is_sampled

    def add_note(self, note: str) -> "Outcome":
        return replace(self, notes=(note, *self.notes))


def compare(
    runner: CellRunner,
    reference: RunRecord,
    actual: RunRecord,
    *,
    may_be_random: bool = True,
    is_fixed: bool = False,
) -> Outcome:
    """Compare a graph mode run with its PyNative run. With `is_fixed`, random operators are stubbed."""
    differences = _find_differences(runner, actual, reference)
    if not differences and not reference.used_host_generator:
        return Outcome()
    if not (may_be_random and _is_nondeterministic(runner, "graph", actual)):
        if not (may_be_random and _is_nondeterministic(runner, "pynative", reference)):
            return _allow_for_rounding(runner, reference, actual, differences) if differences else Outcome()
        if (reference.used_host_generator and not actual.used_host_generator) or _is_random_only_in_pynative(
            runner, reference, actual
        ):
            return Outcome(is_frozen=True)
    if not is_fixed:
        # A stub may not accept this net's arguments.
        with contextlib.suppress(CallError), runner.patch_cells(determinism.stub_random_operators) as fixed:
            deterministic = fixed.run("pynative")
            outcome = compare(fixed, deterministic, fixed.run("graph"), is_fixed=True)
            was_random = not outcome.is_wrong or _find_differences(runner, deterministic, reference)
            if was_random and not outcome.is_sampled:
                return replace(outcome.add_note(FIXED_NOTE), is_stubbed=True)
            return outcome
    if not any(_iterate_changes(runner, "pynative", reference, _SAMPLE_COUNT)):  # only graph mode varies
        return _allow_for_rounding(runner, reference, actual, differences) if differences else Outcome()
    differences = compare_distributions(
        _sample_runs(runner, "graph"), _sample_runs(runner, "pynative"), runner.precision
    )
    return Outcome(differences, is_coarse=True, notes=(SAMPLED_NOTE,), is_sampled=True)


def _find_differences(runner: CellRunner, actual: RunRecord, reference: RunRecord) -> list[Difference]:
    runner.align_state(actual, reference)
    return find_differences(actual.values, reference.values, runner.precision)


def _sample_runs(runner: CellRunner, mode: str) -> Iterator[Values]:
    return (runner.run(mode, advance_generators=True).values for _ in range(_SAMPLE_COUNT))


def _iterate_changes(
    runner: CellRunner, mode: str, previous: RunRecord, repeats: int = _MAX_REPEAT_COUNT
) -> Iterator[bool]:
    """For each repeat of a run, whether it differs from the one before."""
    for _ in range(repeats):
        run = runner.run(mode, advance_generators=True)
        yield bool(_find_differences(runner, run, previous))
        previous = run


def _is_nondeterministic(runner: CellRunner, mode: str, first: RunRecord) -> bool:
    is_large = sum(parameter.size for parameter in runner.cell.get_parameters()) > _LARGE_MODEL_ELEMENTS
    for count, changed in enumerate(_iterate_changes(runner, mode, first), 1):
        if changed:
            return True
        if count >= 2 and is_large and not first.used_host_generator:
            break
        # Had randomness caused a difference, one of the two runs was unusual, and a few repeats would show
        # it.
        if count >= _MIN_REPEAT_COUNT and not first.used_host_generator:
            break
    return False


def _is_random_only_in_pynative(runner: CellRunner, reference: RunRecord, actual: RunRecord) -> bool:
    """Strict, since a layer that is rarely dropped can vary in one mode alone by chance."""
    return all(_iterate_changes(runner, "pynative", reference)) and not any(
        _iterate_changes(runner, "graph", actual)
    )


def _allow_for_rounding(
    runner: CellRunner, reference: RunRecord, actual: RunRecord, differences: list[Difference]
) -> Outcome:
    """Tolerate differences of the size that a rounding-sized perturbation causes in PyNative mode."""
    # Where the outputs are equal to the bit, no ReLU has flipped, and only the backward pass can have
    # rounded.
    backward_only = all(difference.key.part == "gradients" for difference in differences) and all(
        np.array_equal(value.array, actual.values[key].array)
        for key, value in reference.values.items()
        if key.part == "outputs"
    )
    noise: dict[ValueKey, float] = {}
    for seed, sign in _PERTURBATION_SEEDS_AND_SIGNS:
        perturbation = partial(
            perturb_array, precision=runner.precision, generator=np.random.default_rng(seed), sign=sign
        )
        run = runner.run("pynative", perturbation=perturbation, backward_only=backward_only)
        for key, size in measure_noise(differences, run.values, reference.values).items():
            noise[key] = max(size, noise.get(key, 0))
        if not (real := filter_above_noise(differences, noise)):
            break
    if real:
        return Outcome(real)
    if backward_only:
        return Outcome()
    if determinism.list_training_norms(runner.start.cells):
        with runner.patch_cells(determinism.use_running_statistics) as deterministic:
            return compare(deterministic, deterministic.run("pynative"), deterministic.run("graph")).add_note(
                NORMS_NOTE
            )
    sizes = {difference.key: difference.size for difference in differences}
    worst = max((size for key, size in sizes.items() if key.part != "gradients"), default=0)
    # A few gradients are nothing but rounding, such as that of a bias before a norm.
    median_error = statistics.median(
        [sizes.get(key, 0) for key in reference.values if key.part == "gradients"] or [0]
    )
    is_coarse = any(
        noise[difference.key] > _COARSE_NOISE_FACTOR * difference.tolerance for difference in differences
    )
    note = (
        "the modes differ by no more than PyNative mode does when its "
        "values are perturbed by a rounding error"
    )
    return Outcome(
        is_coarse=is_coarse,
        is_dominated_by_noise=max(worst, median_error) > _MAX_EXCUSED_ERROR,
        notes=(note,),
    )
