"""st-resnet-4p: a four-rank ResNet-50 step beside PyTorch DDP over gloo, and THOR's step beside Momentum's.

Sections: `step`, the targets; `large`, on 64x64 images; `gate`, the time to the accuracy gate;
`variants`, each speed-up switched off in turn (it
runs only when named).
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import Bench, find_script, measure_alternately, run
from st_resnet_4p_convergence import FRESH_SEEDS, GATE, GRIDS

import st_resnet_4p

RANKS, BATCH = 4, 32
VARIANTS = (
    "net.convolutions=native",
    "run.gather_thin_layers=false",
    "run.pin_cores=false",
    "run.fuse_below=1e9",
    "run.fuse_below=20000",
)
NO_GATES = [f"{job}.gates.{name}=off" for job in ("momentum", "thor") for name in ("accuracy", "loss")]


def measure_job(job: str, *settings: str) -> tuple[dict[str, float], float]:
    """The job's metrics, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--set={setting}" for setting in (*NO_GATES, f"data.batch={BATCH}", *settings)]
        done = run(
            [find_script("st-resnet-4p"), job, "--device-target=cpu", f"--ranks={RANKS}", "-o", out, *flags]
        )
        (path,) = Path(out).glob("*/report.json")
        metrics = json.loads(path.read_text())["jobs"][job]["metrics"]
    return {name: metric["value"] for name, metric in metrics.items()}, done.seconds


def measure_ddp(image_size: int, steps: int) -> tuple[str, float]:
    peer = Path(__file__).with_name("st_resnet_4p_ddp.py")
    output = run([sys.executable, peer, RANKS, BATCH, image_size, steps]).output
    return "PyTorch DDP", float(output.splitlines()[-1])


def time_thor_to_gate(seed: int) -> tuple[float, float, float]:
    """The steps, their seconds, and the seconds of the whole run. The first step is mostly compilation, so
    it counts as the slowest of the others, which refreshes the factors as it does."""
    changes = {"thor": {"damping": 0.001, "decay": "constant"}, "run.seed": seed, "run.warm_up_steps": 1}
    changes |= {"run.evaluate_every": 1, "run.stop_at_accuracy": GATE}
    with tempfile.TemporaryDirectory() as out:
        start_time = time.perf_counter()
        report = st_resnet_4p.train("digits", changes, jobs=["thor"], out_path=out, tier="cpu")
    curves = report.curves["thor"]
    if report.error or curves["accuracy"][1][-1] < GATE:
        raise RuntimeError(f"THOR did not reach the gate: {report.error}")
    seconds = [value / 1000 for step, value in zip(*curves["step_time"], strict=True) if step > 1]
    return len(seconds) + 1, sum(seconds) + max(seconds), time.perf_counter() - start_time


def time_ddp_to_gate(ranks: int, seed: int, *setting: float) -> tuple[float, ...]:
    finished = run(
        [sys.executable, Path(__file__).with_name("st_resnet_4p_ddp_gate.py"), ranks, seed, *setting]
    )
    return *map(float, finished.output.split()[-2:]), finished.seconds


def compare_time_to_gate(bench: Bench) -> None:
    """The peer is tuned as THOR was: eight settings on seed 0, with the whole batch in one rank."""
    settings = itertools.product(*GRIDS["momentum"].values())
    setting = min(settings, key=lambda item: time_ddp_to_gate(1, 0, *item)[0])
    rows = [(*time_thor_to_gate(seed), *time_ddp_to_gate(RANKS, seed, *setting)) for seed in FRESH_SEEDS]
    steps, seconds, total, peer_steps, peer_seconds, peer_total = map(
        statistics.mean, zip(*rows, strict=True)
    )
    peer = "DDP at rate {}, momentum {}".format(*setting)
    bench.add_figure("THOR, steps to the gate", steps, "", baseline=(peer, peer_steps))
    bench.add_figure(
        "THOR, time to the gate", seconds, "s", baseline=(peer, peer_seconds), target=("<=", 0.5)
    )
    bench.add_figure(
        "THOR, start-up and evaluation", total - seconds, "s", baseline=(peer, peer_total - peer_seconds)
    )


def main() -> int:
    bench = Bench("st-resnet-4p")
    steps = 3 if bench.quick else 12
    if bench.is_selected("step"):
        # At its default length, THOR's mean holds its real share of refreshes.
        short = [f"momentum.steps={steps}", f"thor.steps={steps}"] if bench.quick else []
        contenders = {
            "ours": lambda: measure_job("momentum", f"momentum.steps={steps}")[0]["step_time"],
            "peer": lambda: measure_ddp(32, steps)[1],
        }
        step = measure_alternately(contenders, bench.rounds)
        peer = ("PyTorch DDP", step["peer"])
        bench.add_figure("Momentum step, 32x32", step["ours"], "ms", baseline=peer, target=("<=", 1))
        momentum, momentum_seconds = measure_job("momentum", *short)
        thor, thor_seconds = measure_job("thor", *short)
        baseline = ("Momentum", momentum["step_time"])
        bench.add_figure(
            "THOR mean step, 32x32", thor["step_time"], "ms", baseline=baseline, target=("<=", 1.5)
        )
        bench.add_figure(
            "Largest rank", max(momentum["rank_memory"], thor["rank_memory"]), "MB", target=("<", 2000)
        )
        bench.add_figure("Both jobs, start to end", momentum_seconds + thor_seconds, "s", target=("<", 600))
    if bench.is_selected("large") and not bench.quick:
        large, _ = measure_job("momentum", "data.image_size=64", "momentum.steps=5")
        bench.add_figure(
            "Momentum step, 64x64", large["step_time"], "ms", baseline=measure_ddp(64, 5), target=("<=", 1)
        )
    if bench.is_selected("gate") and not bench.quick:
        compare_time_to_gate(bench)
    if "variants" in sys.argv:
        default = ("default", measure_job("momentum", f"momentum.steps={steps}")[0]["step_time"])
        for variant in VARIANTS:
            metrics, _ = measure_job("momentum", f"momentum.steps={steps}", variant)
            bench.add_figure(f"Momentum step, {variant}", metrics["step_time"], "ms", baseline=default)
    return bench.print_table()


if __name__ == "__main__":
    sys.exit(main())
