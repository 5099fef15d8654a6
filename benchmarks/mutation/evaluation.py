"""ms-pt-compare on each mutant that a plain run can tell from the correct port."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from ms_pt_compare import Result, WarmWorkers, compare
from mutation import architectures
from mutation.mutants import Mutant, differ_in_plain_runs, run_plainly


@contextmanager
def open_workers() -> Iterator[WarmWorkers]:
    """Their processes can import this package."""
    search_path = os.pathsep.join(
        filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
    )
    with mock.patch.dict(os.environ, PYTHONPATH=search_path), WarmWorkers() as workers:
        yield workers


def compare_mutant(mutant: Mutant, directory: Path, workers: WarmWorkers, seed: int = 0) -> Result:
    name, shapes = mutant.architecture, getattr(architectures, mutant.architecture).shapes
    nets = f"{mutant.write_source(directory)}:{name}", f"{architectures.__name__}:{name}"
    return compare(*nets, shapes, seed=seed, workers=workers)


def select_distinct_mutants(mutants: Iterable[Mutant], directory: Path) -> Iterator[Mutant]:
    run_correct_port = functools.cache(lambda name: run_plainly(Mutant(name, 0, ""), directory))
    for mutant in mutants:
        outputs = run_plainly(mutant, directory)
        if outputs and differ_in_plain_runs(outputs, run_correct_port(mutant.architecture)):
            yield mutant


def is_located(mutant: Mutant, result: Result) -> bool:
    """A deleted statement is reported at one of its neighbours."""
    lines = {fault.ms_source.line for fault in result.faults if fault.ms_source}
    return mutant.line in lines or (
        mutant.code == "pass" and bool(lines & {mutant.line - 1, mutant.line + 1})
    )
