"""Time and memory of ms-pt-compare, beside the floor (ms_pt_compare_nets/floor.py).

Sections: resnet, vit, smollm2, mlp, peer, faults, depth, train, record, api, watch, recurrent, library,
footprint,
activations, billion.
"""

import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT, Bench, Run, find_script, measure_alternately, run

from tierkit.system.processes import Job

NETS = Path(__file__).resolve().with_name("ms_pt_compare_nets")
PEERS = ROOT / ".nox" / "peers"  # make bench installs peers.txt there
HUGGING_FACE = ROOT / ".nox/huggingface/site-packages"
COMMAND = find_script("ms-pt-compare")
MB, GB = 10**6, 10**9
PLANTED = {"stem.2", "blocks.7.spatial.0", "blocks.10.expand.1"}


@dataclass(frozen=True)
class Pair:
    """A net of pt_nets.py, an input, and its port in ms_nets.py: by default, of the same name."""

    name: str
    shape: str
    arguments: str = ""
    ms_name: str = ""
    is_right: bool = True

    @property
    def pt_flags(self) -> list[str]:
        return ["-pt", f"{NETS}/pt_nets.py:{self.name}", "--pt-args", self.arguments]

    @property
    def ms_flags(self) -> list[str]:
        net = f"{NETS}/ms_nets.py:{self.ms_name or self.name}"
        return ["-ms", net, "--ms-args", self.arguments]

    @property
    def floor_arguments(self) -> list[str]:
        port = f"{self.ms_name or self.name}({self.arguments})"
        return [f"{self.name}({self.arguments})", port, self.shape]


def run_check(pair: Pair, out: Path, *flags: str, watch_memory: bool = False) -> Run:
    """Run the command. A wrong verdict stops the benchmark."""
    command = [COMMAND, *pair.ms_flags, *pair.pt_flags, "-i", pair.shape, "-o", out, *flags]
    finished = run(command, exit_code=0 if pair.is_right else 1, watch_memory=watch_memory)
    if not pair.is_right and "MISMATCH" not in finished.output:  # Python exits with 1 on an error too
        raise RuntimeError(f"{command} gave no verdict:\n{finished.output}")
    return finished


def parse_printed_number(finished: Run) -> float:
    return float(re.findall(r"^(?:difference|seconds) (\S+)$", finished.output, re.MULTILINE)[0])


def time_floor(pair: Pair, *flags: str) -> float:
    finished = run([sys.executable, NETS / "floor.py", *pair.floor_arguments, *flags])
    if pair.is_right and not parse_printed_number(finished) < 1e-2:
        raise RuntimeError(f"the floor's outputs differ, so it did other work:\n{finished.output}")
    return finished.seconds


def time_built_nets(pair: Pair, contender: str) -> float:
    return parse_printed_number(run([sys.executable, NETS / "built.py", contender, *pair.floor_arguments]))


def compare_with_floor(bench: Bench, what: str, pair: Pair, out: Path, limit: float, *flags: str) -> None:
    contenders = {
        "floor": lambda: time_floor(pair, *flags),
        "check": lambda: run_check(pair, out, *flags).seconds,
    }
    seconds = measure_alternately(contenders, bench.rounds)
    bench.add_figure(
        f"{what}, {pair.shape}",
        seconds["check"],
        "s",
        baseline=("floor", seconds["floor"]),
        target=("<=", limit),
    )


def get_image_shape(bench: Bench, batch: int = 8) -> str:
    return "2,3,64,64" if bench.quick else f"{batch},3,224,224"


def measure_resnet(bench: Bench, out: Path) -> None:
    compare_with_floor(bench, "ResNet-50", Pair("ResNet50", get_image_shape(bench)), out, 0.8)


def measure_vit(bench: Bench, out: Path) -> None:
    pair = Pair("ViT", "1,3,224,224", "128, 2, 32" if bench.quick else "")
    compare_with_floor(bench, "ViT" if bench.quick else "ViT-B/16", pair, out, 0.8)


def measure_smollm2(bench: Bench, out: Path) -> None:
    """It downloads the model's configuration."""
    if bench.quick:
        return
    model, example = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "examples/ms-pt-compare/smollm2"
    download = (
        f"import transformers; transformers.AutoConfig.from_pretrained({model!r}).save_pretrained('smol')"
    )
    (out / "sitecustomize.py").write_text(
        "import sys; sys.modules['torchvision'] = sys.modules['timm'] = None"
    )
    options = {"env": {"PYTHONPATH": f"{HUGGING_FACE}{os.pathsep}{out}"}, "cwd": out}
    run([sys.executable, "-c", download], **options)
    flags = ["-ms", example / "ms_net.py", "-pt", example / "pt_net.py", "--ms-args=smol", "--pt-args=smol"]

    def time_llama_floor() -> float:
        finished = run([sys.executable, NETS / "floor_llama.py", "smol"], **options)
        if not parse_printed_number(finished) < 1e-2:
            raise RuntimeError(f"the floor's outputs differ, so it did other work:\n{finished.output}")
        return finished.seconds

    contenders = {
        "floor": time_llama_floor,
        "check": lambda: run([COMMAND, *flags, "-i", "input_ids=[2,16]"], **options).seconds,
    }
    seconds = measure_alternately(contenders, bench.rounds)
    bench.add_figure(
        "SmolLM2-135M, 2,16", seconds["check"], "s", baseline=("floor", seconds["floor"]), target=("<=", 0.8)
    )


def measure_mlp(bench: Bench, out: Path) -> None:
    compare_with_floor(bench, "MLP", Pair("MLP", "8,64"), out, 1.0)


def measure_peer(bench: Bench, out: Path) -> None:
    env = os.environ | {"PYTHONPATH": str(PEERS)}
    pairs = [Pair("MLP", "8,64"), Pair("ResNet50", get_image_shape(bench)), Pair("ViT", "1,3,224,224")]
    for pair in pairs[: 1 if bench.quick else None]:
        with tempfile.TemporaryDirectory() as dumps:
            seconds = sum(
                run(
                    [sys.executable, NETS / "api_dump.py", step, dumps, *pair.floor_arguments], env=env
                ).seconds
                for step in ("pt", "ms", "compare")
            )
            written = sum(path.stat().st_size for path in Path(dumps).rglob("*"))
        baseline = (f"api_dump, which wrote {written / MB:,.0f} MB", seconds)
        what = f"{pair.name}, {pair.shape}"
        bench.add_figure(what, run_check(pair, out).seconds, "s", baseline=baseline, target=("<=", 1 / 6))


def measure_faults(bench: Bench, out: Path) -> None:
    pair = Pair("ResNet50", get_image_shape(bench), ms_name="WrongResNet50", is_right=False)
    compare_with_floor(bench, "ResNet-50 with three faults", pair, out, 2.5)
    findings = json.loads(next(out.glob("*/report.json")).read_text("utf-8"))["findings"]
    confirmed = {found["ms_layer"]: found["confirmed"] for found in findings if found["severity"] == "fault"}
    if confirmed != dict.fromkeys(PLANTED, True):
        raise RuntimeError(f"expected confirmed faults in {sorted(PLANTED)}, but got {findings}")


def measure_footprint(bench: Bench, out: Path) -> None:
    blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
    peak = run_check(Pair("ResNet50", get_image_shape(bench)), out, watch_memory=True).peak_bytes
    blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - blocks
    # The kernel's count has the temporary files too, but is zero on some file systems.
    written = max(512 * blocks, sum(path.stat().st_size for path in out.rglob("*")))
    bench.add_figure("ResNet-50, memory of all processes", peak / GB, "GB", target=("<", 3))
    bench.add_figure("ResNet-50, written", written / MB, "MB", target=("<", 5))


def measure_depth(bench: Bench, out: Path) -> None:
    blocks = 3 if bench.quick else 100
    shallow, deep = Pair("MLP", "8,64", f"{blocks}"), Pair("MLP", "8,64", f"{10 * blocks}")
    # Imports would hide a cost that grows too fast, so time it without them too.
    ways = {
        "command": lambda pair: run_check(pair, out).seconds,
        "built": lambda pair: time_built_nets(pair, "compare"),
    }
    for way, seconds in ways.items():
        baseline = (f"{3 * blocks} layers", seconds(shallow))
        bench.add_figure(
            f"{30 * blocks} layers, {way}", seconds(deep), "s", baseline=baseline, target=("<=", 11)
        )


def measure_activations(bench: Bench, out: Path) -> None:
    # Each of a block's two layers puts out 17 MB: 0.3 GB in all, against 3.4 GB.
    blocks, shape = (1, "4,16,32,32") if bench.quick else (10, "4,16,256,256")
    few, many = (
        run_check(Pair("WideMaps", shape, f"{count}"), out, watch_memory=True).peak_bytes / GB
        for count in (blocks, 10 * blocks)
    )
    bench.add_figure(
        "Memory with ten times the activations", many, "GB", baseline=("once", few), target=("<=", 1.25)
    )


def measure_train(bench: Bench, out: Path) -> None:
    compare_with_floor(
        bench, "ResNet-50 --train", Pair("ResNet50", get_image_shape(bench)), out, 2.0, "--train"
    )


def measure_record(bench: Bench, out: Path) -> None:
    pair, file = Pair("ResNet50", get_image_shape(bench, batch=1)), out / "resnet50.reference"
    recording = run([COMMAND, "record", *pair.pt_flags, "-i", pair.shape, "--to", file])
    replay = run([COMMAND, *pair.ms_flags, "--reference", file, "-o", out])
    direct = ("direct check", run_check(pair, out).seconds)
    bench.add_figure(
        f"record ResNet-50, {pair.shape}, size", file.stat().st_size / MB, "MB", target=("<", 300)
    )
    bench.add_figure("record ResNet-50", recording.seconds, "s", baseline=direct)
    bench.add_figure("ResNet-50 --reference", replay.seconds, "s", baseline=direct)


def measure_billion(bench: Bench, out: Path) -> None:
    width, blocks = (128, 2) if bench.quick else (2048, 20)
    finished = run_check(Pair("ViT", "1,3,224,224", f"{width}, {blocks}, 32"), out, watch_memory=True)
    what = f"ViT of {12 * width**2 * blocks / 1e6:,.0f} million parameters"
    bench.add_figure(f"{what}, memory", finished.peak_bytes / GB, "GB", target=("<=", 12))
    bench.add_figure(what, finished.seconds, "s")


def measure_api(bench: Bench, out: Path) -> None:
    for pair in (Pair("MLP", "8,64"), Pair("ResNet50", get_image_shape(bench))):
        baseline = ("copy and run", time_built_nets(pair, "floor"))
        seconds, target = time_built_nets(pair, "compare"), ("<=", 1.5) if pair.name == "ResNet50" else None
        bench.add_figure(
            f"assert_match on a built {pair.name}", seconds, "s", baseline=baseline, target=target
        )


def measure_watch(bench: Bench, out: Path) -> None:
    """A re-check after an edit of the port, beside a cold run."""
    shutil.copytree(NETS, nets := out / "nets")
    env = {"PYTHONPATH": str(HUGGING_FACE)}
    pairs = {
        "ResNet-50": ("nets.py:ResNet50", get_image_shape(bench, batch=1), 0.3),
        "tiny BERT": ("bert.py", "input_ids=[2,8], attention_mask=[2,8]", 0.1),
    }
    for what, (name, shape, goal) in pairs.items():
        command = [COMMAND, "-ms", nets / f"ms_{name}", "-pt", nets / f"pt_{name}", "-i", shape, "-o", out]
        cold_seconds = measure_alternately(
            {what: lambda command=command: run(command, env=env).seconds}, bench.rounds
        )
        seconds, megabytes = [], []
        with Job([*command, "--watch"], env=env, stdout=subprocess.PIPE, text=True) as job:
            for _ in range(101 if what == "tiny BERT" and not bench.quick else 1 + bench.rounds):
                start_time, lines = time.perf_counter(), []
                while "Watching" not in (line := job.process.stdout.readline()) and line:
                    lines.append(line)
                if not any(line.startswith("MATCH") for line in lines):
                    raise RuntimeError(f"{command} gave no match:\n{''.join(lines)}")
                seconds.append(time.perf_counter() - start_time)
                megabytes.append(sum(item.memory_info().rss for item in job.list_processes()) / MB)
                with (nets / f"ms_{name}".partition(":")[0]).open("a") as file:
                    file.write("# edited\n")
        baseline = "a cold run", cold_seconds[what]
        bench.add_figure(
            f"Re-check, {what}", statistics.median(seconds[1:]), "s", baseline=baseline, target=("<=", goal)
        )
        if len(megabytes) > 100:
            baseline = "after 10", megabytes[10]
            bench.add_figure(
                "Memory after 100 edits", megabytes[-1], "MB", baseline=baseline, target=("<=", 1.1)
            )


def measure_recurrent(bench: Bench, out: Path) -> None:
    """A loop over time with one fault in its body, beside the correct port."""
    for step_count in (20,) if bench.quick else (200, 2000):
        shape = f"2,{step_count},16"
        baseline = "correct", run_check(Pair("Recurrent", shape), out).seconds
        seconds = run_check(Pair("Recurrent", shape, ms_name="WrongRecurrent", is_right=False), out).seconds
        bench.add_figure(
            f"A wrong RNN of {step_count} steps", seconds, "s", baseline=baseline, target=("<=", 3)
        )


def measure_library(bench: Bench, out: Path) -> None:
    """timm's models against mindcv's. Its DenseNet is right, and its ConvNeXt has GELU's tanh form."""
    for name, is_right in (("densenet121", True), ("convnext_tiny", False)):
        pair = Pair("library", get_image_shape(bench, batch=2), repr(name), is_right=is_right)
        compare_with_floor(bench, f"timm's {name}", pair, out, 1.5 if is_right else 2.5)


def main() -> int:
    bench = Bench("ms-pt-compare")
    speed = (
        measure_resnet,
        measure_vit,
        measure_smollm2,
        measure_mlp,
        measure_peer,
        measure_faults,
        measure_depth,
        measure_train,
        measure_record,
        measure_api,
        measure_watch,
        measure_recurrent,
        measure_library,
    )
    for section in (*speed, measure_footprint, measure_activations, measure_billion):
        if bench.is_selected(section.__name__.removeprefix("measure_")):
            with tempfile.TemporaryDirectory() as out:
                section(bench, Path(out))
    return bench.print_table()


if __name__ == "__main__":
    sys.exit(main())
