"""The MindSpore suites on the stub of CANN."""

import itertools
import struct
from collections.abc import Sequence
from pathlib import Path

from ci.ascend_stub import builder
from ci.environments import Environment, get_pinned_environment
from ci.projects import Project
from ci.suites import RESULTS, Suite, call, run_suite
from tierkit.errors import NotCheckedError
from tierkit.reporting.runs import RunHeader, find_runs
from tierkit.system.files import create_run_directory, make_directory

_DEVICE_ID = "3"  # not the default, so that a setting which is ignored shows
# Without real collectives the ranks drift apart, and on a busy host MindSpore's cluster thread can then
# crash.
_RERUN_OPTIONS = ("--reruns=1", r"--only-rerun=rank \d+ (died|was killed)")
# aclnn's cubeMathType for a float32 product: KEEP_DTYPE, or USE_FP16 where the chip has nothing else.
_MATH_TYPES = {"Ascend910B3": "0", "Ascend910A": "2"}
_LIMITS = (
    "Not reached: any value; any time; GE, the graph backend that is the default on a first-generation 910."
)


def get_stub_environment(stack: str, chip: str) -> Environment:
    if reason := builder.find_missing_requirement():
        raise NotCheckedError(f"the Ascend dry run was skipped: {reason}")
    environment = get_pinned_environment(stack)
    directory = environment.directory / "cann"
    builder.build_stub(next(environment.directory.glob("lib/*/site-packages/mindspore")), directory)
    variables = builder.get_variables(directory, chip, environment.variables["PATH"])
    return Environment(environment.directory, variables | {"DEVICE_ID": _DEVICE_ID, "GLOG_v": "3"})


def run_dry(
    packages: Sequence[Project], chips: Sequence[str], levels: list[int], arguments: Sequence[str]
) -> bool:
    """Whether MindSpore accepted everything, and told CANN what it should."""
    # Not among the runs in results/, where it could be taken for one on Ascend.
    directory, problems = create_run_directory(RESULTS.with_name("results-dry-run")), []
    imagenet = _create_images(directory / "images") if 1 in levels else {}  # that profile takes minutes
    for chip in chips:
        for package in packages:
            name = f"{package.name} ({chip})"
            print(f"\n=== {name}: dry run ===", flush=True)
            stub, log = get_stub_environment(package.stack, chip), directory / f"{package.name}-{chip}.log"
            environment = Environment(
                stub.directory, {**stub.overrides, "ASCEND_STUB_LOG": str(log), **imagenet}
            )
            suite = Suite(package, name, lambda _tier, environment=environment: environment)  # type: ignore[misc]
            header = RunHeader(name, "ascend", levels, dry_run=chip)
            run_suite(suite, header, directory / name, [*_RERUN_OPTIONS, *arguments])
            problems += [
                f"{name}: {problem}"
                for problem in check_stub_log(log, chip, package.name == "st-resnet-4p", levels)
            ]
    call(get_pinned_environment("tools"), "tierkit", "report", directory)
    print(*problems, _LIMITS, sep="\n", flush=True)
    statuses = [run.status for run in find_runs([directory])]
    return not problems and statuses == ["dry run"] * max(len(chips) * len(packages), 1)


def _create_images(directory: Path) -> dict[str, str]:
    """One global batch of blank images, and the variable that makes them the ImageNet test's data."""
    header = struct.pack("<2sI4xI3I2H24x", b"BM", 54 + 8 * 8 * 3, 54, 40, 8, 8, 1, 24)
    for split, label, index in itertools.product(("train", "val"), "ab", range(64)):
        (make_directory(directory / split / label) / f"{index}.bmp").write_bytes(header + bytes(8 * 8 * 3))
    return {"ST_RESNET_4P_IMAGENET": str(directory)}


def check_stub_log(path: Path, chip: str, is_distributed: bool, levels: Sequence[int] = (0,)) -> list[str]:
    """What CANN should have been told, and was not."""
    calls = [line.split(" ", 1) for line in path.read_text().splitlines()] if path.exists() else []
    expected_values = {
        "device": set("0123") if is_distributed else {_DEVICE_ID},
        # Above level 0 the ranks measure speed, and keep MindSpore's default.
        "allow_hf32": {"default" if is_distributed and 0 not in levels else "00"},
        "matmul_math_type": {_MATH_TYPES[chip]},
        "rank": {f"{rank} of 4" for rank in range(4)} if is_distributed else set(),
    }
    problems = []
    for name, expected in expected_values.items():
        actual = {call[1] for call in calls if call[0] == name}
        # A distributed suite's jobs have several profiles.
        if not (expected <= actual if is_distributed else expected == actual):
            problems.append(f"CANN got {name} {sorted(actual)}, expected {sorted(expected)}")
    return problems
