"""tierkit and the monorepo: --isolate, --help, the results page, and make."""

import re
import statistics
import sys
import tempfile
from pathlib import Path

from harness import ROOT, Bench, find_script, run

from tierkit.reporting.runs import Outcome, RunHeader, append_outcome, find_runs

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SMALL_TESTS = """
import mindspore as ms, numpy as np, pytest

@pytest.mark.parametrize("width", range(1, 11))
def test_dense(width):
    layer = ms.nn.Dense(width, 3, weight_init="ones", bias_init="zeros")
    assert (layer(ms.Tensor(np.ones((2, width), np.float32))).asnumpy() == width).all()
"""


def measure_isolation(bench: Bench, directory: Path) -> None:
    files = 1 if bench.quick else 10
    for number in range(files):
        (directory / f"test_{number}.py").write_text(SMALL_TESTS)
    count = 10 * files
    plain = run(PYTEST, cwd=directory).seconds
    isolated = statistics.median(
        run([*PYTEST, "--isolate"], cwd=directory).seconds for _ in range(bench.rounds)
    )
    # Those processes are alike and independent, so a sample of ten stands for all.
    one_each = statistics.mean(
        run([*PYTEST, f"test_0.py::test_dense[{n}]"], cwd=directory).seconds for n in range(1, 11)
    )
    baseline = ("a process for each", one_each * count)
    bench.add_figure(f"--isolate, {count} tests", isolated, "s", baseline=baseline, target=("<=", 0.2))
    bench.add_figure("--isolate, cost for each test", (isolated - plain) / count, "s", target=("<=", 0.3))


def measure_help_texts(bench: Bench, _directory: Path) -> None:
    for name in ("tierkit", "ms-pt-compare", "st-resnet-4p", "ut-compile"):
        command = min(ROOT.glob(f".nox/*-cpu/bin/{name}"))
        seconds = statistics.median(run([command, "--help"]).seconds for _ in range(5))
        bench.add_figure(f"{name} --help", seconds, "s", target=("<", 0.3))
    bench.add_figure("tierkit doctor", run([find_script("tierkit"), "doctor"]).seconds, "s")


def measure_report(bench: Bench, directory: Path) -> None:
    for runs, tests in ((1, 10), (200, 500))[: 1 if bench.quick else None]:
        for number in range(runs):
            index = directory / str(runs) / str(number)
            RunHeader(f"package {number % 5}", "cpu", [0], state="finished", exit_code=0).write(index)
            for test in range(tests):
                metric = {"kind": "metric", "name": f"metric {number % 5}.{test}", "value": number}
                append_outcome(index, Outcome(f"test_{test}", records=[metric] if test < 2 else []))
        seconds = run([find_script("tierkit"), "report", directory / str(runs)]).seconds
        bench.add_figure(f"tierkit report, {runs} runs of {tests} tests", seconds, "s")


def measure_make(bench: Bench, _directory: Path) -> None:
    if bench.quick:
        return
    whole = run(["make", "cpu-level0"], cwd=ROOT)
    runs = find_runs([Path(re.findall(r"^Page: (.*)", whole.output, re.MULTILINE)[0]).parent])
    seconds = {stored.header.package: stored.header.seconds or 0 for stored in runs}
    bench.add_figure("make cpu-level0", whole.seconds, "s", target=("<", 120))
    for package, spent in seconds.items():
        bench.add_figure(f"  in {package}'s pytest session", spent, "s")
    rest = whole.seconds - sum(seconds.values())
    bench.add_figure("  in make, nox, the report and starting and ending Python", rest, "s", target=("<", 10))


if __name__ == "__main__":
    figures = Bench("tierkit")
    for section in (measure_isolation, measure_help_texts, measure_report, measure_make):
        if figures.is_selected(section.__name__.removeprefix("measure_")):
            with tempfile.TemporaryDirectory() as work_directory:
                section(figures, Path(work_directory))
    sys.exit(figures.print_table())
