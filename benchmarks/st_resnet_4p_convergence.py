"""How many steps Momentum and THOR need to reach the digits' accuracy gate, each tuned with the same budget.

Each gets eight settings on seed 0, with the whole batch of 128 in one rank. The quickest is then run on four
ranks with three other seeds. The figures are counts, so a busy machine does not change them.
"""

import argparse
import itertools
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import st_resnet_4p
from tierkit.reporting.charts import write_line_chart
from tierkit.system.files import read_json

GATE = 0.8
MAX_STEP_COUNT = 12
FRESH_SEEDS = (1, 2, 3)
GRIDS = {
    "momentum": {"rate": (0.01, 0.02, 0.04, 0.08), "momentum": (0.5, 0.9)},
    "thor": {"rate": (0.003, 0.006, 0.012, 0.024), "damping": (0.001, 0.01)},
}
TUNING = {"run.ranks": 1, "data.batch": 128, "run.stop_at_accuracy": GATE}
Curve = dict[int, float]


def get_accuracy_curve(job: str, setting: dict[str, float], seed: int, out: Path, **changes: Any) -> Curve:
    """Held-out accuracy after each step. A run that `out` already holds is not repeated."""
    directory = out / "-".join([job, *(f"{name}={value}" for name, value in setting.items()), f"seed={seed}"])
    reports = [report for path in directory.glob("*/report.json") if not (report := read_json(path))["error"]]
    if not reports:
        changes |= {job: {**setting, "steps": MAX_STEP_COUNT, "decay": "constant"}}
        changes |= {"run.seed": seed, "run.evaluate_every": 1}
        reports = [
            st_resnet_4p.train("digits", changes, jobs=[job], out_path=directory, tier="cpu").as_json()
        ]
        if reports[0]["error"]:
            sys.exit(reports[0]["error"])
    curve = dict(zip(*reports[0]["curves"][job]["accuracy"], strict=True))
    print(
        directory.name,
        "steps:",
        count_steps_to_gate(curve),
        *(f"{value:.2f}" for value in curve.values()),
        flush=True,
    )
    return curve


def count_steps_to_gate(curve: Curve) -> float:
    return min((step for step, accuracy in curve.items() if accuracy >= GATE), default=math.inf)


def measure_curves(job: str, out: Path) -> dict[int, Curve]:
    def score_setting(setting: dict[str, float]) -> tuple[float, float]:
        curve = get_accuracy_curve(job, setting, 0, out, **TUNING)
        return count_steps_to_gate(curve), -max(curve.values())

    grid = GRIDS[job]
    best = min(
        (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())),
        key=score_setting,
    )
    return {seed: get_accuracy_curve(job, best, seed, out) for seed in FRESH_SEEDS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--out-path", type=Path, default=Path("results/convergence"))
    parser.add_argument("--only", choices=GRIDS, help="run one optimizer's share, and compare nothing")
    arguments = parser.parse_args()
    if arguments.only:
        measure_curves(arguments.only, arguments.out_path)
        return 0
    curves = {job: measure_curves(job, arguments.out_path) for job in GRIDS}
    gate = {"gate": ([1, MAX_STEP_COUNT], [GATE, GATE])}
    panels = {
        f"Held-out accuracy, seed {seed}": {
            job: (list(curves[job][seed]), list(curves[job][seed].values())) for job in GRIDS
        }
        | gate
        for seed in FRESH_SEEDS
    }
    write_line_chart(arguments.out_path / "convergence.png", panels)
    means = {job: statistics.fmean(map(count_steps_to_gate, curves[job].values())) for job in GRIDS}
    print(f"Mean steps to {GATE}:", *(f"{job} {mean:.1f}" for job, mean in means.items()))
    return int(not means["thor"] <= means["momentum"] / 2 < math.inf)


if __name__ == "__main__":
    sys.exit(main())
