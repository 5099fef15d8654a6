"""The mutation test: `python benchmarks/ms_pt_compare_mutation.py`. It exits 1 if a target is missed."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tierkit import mindspore_setup

MIN_MUTANT_COUNT, SEED_COUNT = 500, 5
MIN_FRACTIONS = {"detected": 0.98, "located": 0.9, "patched": 0.75}


def main() -> int:
    mindspore_setup.start_mindspore("cpu")
    from mutation.evaluation import compare_mutant, is_located, open_workers, select_distinct_mutants
    from mutation.mutants import Mutant, differ_in_plain_runs, list_architectures, list_mutants, run_plainly

    from tierkit.mindspore_support.private_api import disable_operator_threads

    disable_operator_threads()
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name, open_workers() as workers:
        directory = Path(name)
        for architecture in list_architectures():
            for seed in range(SEED_COUNT):
                if not (result := compare_mutant(Mutant(architecture, 0, ""), directory, workers, seed)):
                    counts["false alarms"] += 1
                    print(f"False alarm in {architecture}, seed {seed}: {result}", flush=True)
        for mutant in select_distinct_mutants(list_mutants(), directory):
            result = compare_mutant(mutant, directory, workers)
            outcomes = {
                "detected": result.verdict == "mismatch",
                "located": is_located(mutant, result),
                "patched": bool(result.patch and result.patch.verdict == "match"),
            }
            counts.update(["mutants", *filter(outcomes.get, outcomes)])
            if misses := [key for key in outcomes if not outcomes[key]]:
                print(f"Not {', not '.join(misses)}: {mutant}", flush=True)
            if result.patch and outcomes["patched"]:  # a plain run must not tell it from the correct port
                patched, correct = (
                    mutant.apply_patch(result.patch.diff, directory),
                    Mutant(mutant.architecture, 0, ""),
                )
                outputs = patched and run_plainly(patched, directory)
                if not outputs or differ_in_plain_runs(outputs, run_plainly(correct, directory)):
                    counts["wrong patches"] += 1
                    print(f"Wrong patch for {mutant}:\n{result.patch.diff}", flush=True)
    print(
        *(f"{key}: {counts[key]}" for key in ("mutants", *MIN_FRACTIONS, "wrong patches", "false alarms")),
        sep=", ",
    )
    has_missed_target = any(counts[key] < limit * counts["mutants"] for key, limit in MIN_FRACTIONS.items())
    return int(
        has_missed_target
        or counts["mutants"] < MIN_MUTANT_COUNT
        or bool(counts["wrong patches"] + counts["false alarms"])
    )


if __name__ == "__main__":
    sys.exit(main())
