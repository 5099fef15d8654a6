"""A seeded sample of the mutation test in benchmarks/."""

import random
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _add_benchmarks_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")


@pytest.fixture
def workers():
    from mutation.evaluation import open_workers

    with open_workers() as warm_workers:
        yield warm_workers


def test_correct_ports_match_and_a_sample_of_mutants_is_detected(workers, tmp_path):
    from mutation.evaluation import compare_mutant, is_located, select_distinct_mutants
    from mutation.mutants import Mutant, list_architectures, list_mutants

    for name in list_architectures():
        assert compare_mutant(Mutant(name, 0, ""), tmp_path, workers).verdict == "match", name
    mutants = select_distinct_mutants(random.Random(0).sample(list_mutants(), 60), tmp_path)
    results = {mutant: compare_mutant(mutant, tmp_path, workers) for mutant in mutants}
    assert len(results) >= 20
    assert [mutant for mutant, result in results.items() if result.verdict != "mismatch"] == []
    assert sum(map(is_located, results, results.values())) >= 0.9 * len(results)
    patches = [result.patch for result in results.values() if result.patch]
    assert sum(patch.verdict == "match" for patch in patches) >= 0.75 * len(results)
