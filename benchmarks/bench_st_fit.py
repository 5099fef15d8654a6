"""check_fit beside the bare fits that it needs, and the time of the shipped suite."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import Bench, find_script, measure_alternately, run

from st_fit import check_fit
from tierkit.mindspore_setup import MODES, start_mindspore, use_execution_mode

ms = start_mindspore("cpu")
nn = ms.nn
BATCH, CLASSES = 32, 10


def build_small_network() -> Any:
    return nn.SequentialCell(nn.Flatten(), nn.Dense(3 * 32 * 32, 32), nn.ReLU(), nn.Dense(32, CLASSES))


def build_larger_network() -> Any:
    """Four convolution blocks, 1.6 million weights."""
    layers = []
    for before, after in ((3, 64), (64, 128), (128, 256), (256, 512)):
        layers += [nn.Conv2d(before, after, 3, stride=2), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.SequentialCell(*layers, nn.Flatten(), nn.Dense(512 * 2 * 2, CLASSES))


def create_dataset(batches: int) -> Any:
    random = np.random.default_rng(batches)
    images = random.normal(size=(batches * BATCH, 3, 32, 32)).astype(np.float32)
    labels = random.integers(CLASSES, size=len(images), dtype=np.int32)
    return ms.dataset.NumpySlicesDataset((images, labels), ["image", "label"]).batch(BATCH)


def time_plain_fits(model: Any, train: Any, valid: Any) -> None:
    """The steps that check_fit cannot do without: a run, the run to compare it with, and a resumed epoch."""
    model.fit(2, train, valid)
    model.fit(2, train, valid)
    model.fit(2, train, initial_epoch=1)


def time_full_check(model: Any, train: Any, valid: Any) -> None:
    if unchecked := check_fit(model, train, valid).unchecked:
        raise RuntimeError(f"a partial check is not comparable: {unchecked}")


def measure_seconds(work: Callable[..., None], make_network: Callable[[], Any], batches: int) -> float:
    """A new model each time, so compiling is included."""
    network = make_network()
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    model = ms.train.Model(network, loss, nn.Momentum(network.trainable_params(), 0.001, 0.9), {"accuracy"})
    train, valid = create_dataset(batches), create_dataset(max(batches // 4, 1))
    began = time.perf_counter()
    work(model, train, valid)
    return time.perf_counter() - began


def time_check(bench: Bench, name: str, make_network: Callable[[], Any], batches: int) -> None:
    for mode in MODES:
        with use_execution_mode(mode):
            # MindSpore's own start-up belongs to neither side.
            measure_seconds(time_plain_fits, make_network, 1)
            contenders = {"check": time_full_check, "bare": time_plain_fits}
            times = measure_alternately(
                {
                    key: partial(measure_seconds, work, make_network, batches)
                    for key, work in contenders.items()
                },
                bench.rounds,
            )
        what = f"check_fit, {name} model, {batches} batches, {mode}"
        bench.add_figure(what, times["check"], "s", baseline=("bare fits", times["bare"]), target=("<=", 1.5))


def main() -> int:
    bench = Bench("st-fit")
    if bench.is_selected("small"):
        time_check(bench, "small", build_small_network, 2 if bench.quick else 32)
    if bench.is_selected("larger") and not bench.quick:
        time_check(bench, "larger", build_larger_network, 8)
    if bench.is_selected("suite") and not bench.quick:
        suite = [find_script("pytest"), "--pyargs", "st_fit", "--tier", "cpu", "--no-results", "-q"]
        bench.add_figure(
            "st-fit suite, level 0", run([*suite, "--level", "0"]).seconds, "s", target=("<", 15)
        )
        bench.add_figure("st-fit suite, every level", run(suite).seconds, "s", target=("<", 40))
    return bench.print_table()


if __name__ == "__main__":
    sys.exit(main())
