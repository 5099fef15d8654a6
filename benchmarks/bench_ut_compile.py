"""ut-compile: a check beside the bare compilations and runs that it needs, and the suite's duration.

The baseline is this file run with `--bare`. In each phase and mode it makes the calls that the check makes
(three forward, one at another batch size, two with gradients), and compares nothing.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import ROOT, Bench, find_script, measure_alternately, run

EXAMPLES = ROOT / "examples" / "ut-compile"
RESNET, SMALL = EXAMPLES / "resnet50.py", EXAMPLES / "net.py"


def run_baseline(net_file: str, shape_text: str) -> None:
    import numpy as np

    from tierkit import mindspore_setup
    from tierkit.models.loading import load_net, parse_net

    ms = mindspore_setup.start_mindspore("cpu")
    net = load_net(parse_net(net_file))
    batch, *sample = map(int, shape_text.split(","))
    x = np.random.default_rng(0).standard_normal((batch + 1, *sample), np.float32)
    for training in (True, False):
        net.set_train(training)
        for mode in ("pynative", "graph"):
            with mindspore_setup.use_execution_mode(mode):
                for size in (batch, batch, batch, batch + 1):
                    net(ms.Tensor(x[:size])).asnumpy()
                differentiate = ms.value_and_grad(net, 0, net.trainable_params())
                for _ in range(2):
                    _, (of_input, of_weights) = differentiate(ms.Tensor(x[:batch]))
                    for gradient in (of_input, *of_weights):
                        gradient.asnumpy()


def measure_seconds(*command: object, exit_code: int = 0) -> float:
    with tempfile.TemporaryDirectory() as directory:
        return run(command, exit_code=exit_code, cwd=directory).seconds


def check(net: Path | str, shape: str, exit_code: int = 0) -> float:
    return measure_seconds(
        find_script("ut-compile"), net, "-i", shape, "--device-target", "cpu", exit_code=exit_code
    )


def main() -> int:
    bench = Bench("ut-compile")
    nets = [("a small net", SMALL, "1,3,32,32", bench.rounds)]
    if not bench.quick:
        nets += [("ResNet-50", RESNET, "2,3,32,32", 1), ("ResNet-50", RESNET, "2,3,224,224", 1)]
    for name, net, shape, rounds in nets if bench.is_selected("check") else ():
        baseline = partial(measure_seconds, sys.executable, __file__, "--bare", net, shape)
        times = measure_alternately({"check": partial(check, net, shape), "bare": baseline}, rounds)
        target = ("<=", 1.3) if net == RESNET else None
        bench.add_figure(
            f"check {name}, {shape}", times["check"], "s", baseline=("bare", times["bare"]), target=target
        )
    if bench.is_selected("faults") and not bench.quick:
        for fault in ("does_not_compile", "silently_differs"):
            bench.add_figure(
                f"find the cell: {fault}", check(f"{SMALL}:{fault}", "1,3,32,32", exit_code=1), "s"
            )
    if bench.is_selected("suite") and not bench.quick:
        suite = (find_script("pytest"), "--pyargs", "ut_compile", "--tier", "cpu", "--no-results", "-q")
        bench.add_figure("suite, level0", measure_seconds(*suite, "--level", "0"), "s", target=("<=", 30))
        bench.add_figure("suite, all levels", measure_seconds(*suite), "s", target=("<=", 180))
    return bench.print_table()


if __name__ == "__main__":
    sys.exit(run_baseline(*sys.argv[2:]) if sys.argv[1:2] == ["--bare"] else main())
