"""Running packages' suites into one results directory, and reporting on them."""

import argparse
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci.bootstrap import ROOT
from ci.builds import Build, parse_build
from ci.environments import Environment, get_pinned_environment
from ci.projects import Project
from ci.uv import InstallError
from tierkit.errors import InputError, NotCheckedError
from tierkit.hardware import toolkits
from tierkit.hardware.devices import TIERS, Tier, detect_tier
from tierkit.hardware.tiers import FRAMEWORK_TIERS, choose_tier
from tierkit.reporting.runs import RunHeader
from tierkit.system.command_line import parse_levels
from tierkit.system.files import create_run_directory

RESULTS = ROOT / "results"
_PYTEST_NO_TESTS = 5


@dataclass(frozen=True)
class Suite:
    """A package's suite, under the name that it has in the table, and its environment for a tier."""

    package: Project
    name: str
    environment: Callable[[str], Environment]
    exclusion: str | None = None
    """Why it does not apply to the build under test."""
    is_pinned: bool = False

    @classmethod
    def for_package(cls, package: Project, build: Build | None = None) -> "Suite":
        get_environment = build.get_environment if build else get_pinned_environment
        exclusion = build.find_exclusion(package) if build else None
        return cls(
            package, package.name, lambda tier: get_environment(package.stack, tier), exclusion, not build
        )


def run_packages(packages: Sequence[Project], arguments: Sequence[str]) -> bool:
    """On the pinned frameworks, or on the build that FRAMEWORK or INTERPRETER names."""
    build, pytest_arguments = parse_build(arguments)
    return run_suites([Suite.for_package(package, build) for package in packages], pytest_arguments)


def run_suites(suites: Sequence[Suite], pytest_arguments: Sequence[str]) -> bool:
    """Run each suite, going on after a failure, and print the table. Return whether the run passed."""
    parser = argparse.ArgumentParser("nox", add_help=False, allow_abbrev=False)
    parser.add_argument("--tier", type=str.lower, choices=("auto", *TIERS), default="auto")
    parser.add_argument("--level", type=parse_levels, default=[])
    asked, rest = parser.parse_known_args(pytest_arguments)
    if asked.tier != "auto" and not (found := detect_tier(asked.tier)).is_present:
        raise NotCheckedError(
            f"nothing was checked, as this machine has no {asked.tier} tier: {found.reason}"
        )
    directory = create_run_directory(RESULTS)
    for suite in suites:  # so that a run that is cut short shows what it never reached
        RunHeader(suite.name, asked.tier, asked.level).write(directory / suite.name)
    gpu_problem = toolkits.find_problem("gpu", toolkits.collect_versions()) if asked.tier == "gpu" else None
    blocked = [
        suite
        for suite in suites
        if gpu_problem and suite.is_pinned and suite.package.framework == "mindspore"
    ]
    if blocked:
        print(
            f"{gpu_problem}\nSo these are not run: {', '.join(suite.name for suite in blocked)}.", flush=True
        )
    for suite in suites:
        header = RunHeader(suite.name, asked.tier, asked.level)
        if suite in blocked:
            replace(header, reason="MindSpore has no CUDA 11 here; see tierkit doctor").write(
                directory / suite.name
            )
        else:
            print(f"\n=== {suite.name} ===", flush=True)
            run_suite(suite, header, directory / suite.name, rest)
    return call(get_pinned_environment("tools"), "tierkit", "report", directory, "--history", RESULTS) == 0


def call(environment: Environment, *command: object, cwd: Path = ROOT) -> int:
    """Run a command in an environment. After Ctrl-C, it waits while the command stops its own children."""
    process = subprocess.Popen(list(map(str, command)), env=environment.variables, cwd=cwd)
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.wait()
        raise
    except SystemExit:
        process.terminate()
        raise


def run_suite(suite: Suite, header: RunHeader, directory: Path, arguments: Sequence[str]) -> None:
    framework = suite.package.framework
    if suite.exclusion or header.tier not in ("auto", *FRAMEWORK_TIERS[framework]):
        header.state, header.exit_code = "finished", _PYTEST_NO_TESTS
        header.reason = suite.exclusion or f"{framework} does not run on {header.tier}"
        print(header.reason, flush=True)
        header.write(directory)
        return
    try:
        tier = (
            Tier(header.tier, reason="a stub")
            if header.dry_run
            else choose_tier(header.tier, framework, lambda name: suite.environment(name).python)
        )
        print(f"Tier {tier.name}: {tier.reason}", flush=True)
        environment = suite.environment(tier.name)
    except (InputError, InstallError, NotCheckedError) as error:
        print(error, flush=True)
        header.error = str(error)
        header.write(directory)
        return
    header.tier, header.reason = tier.name, tier.reason
    header.write(directory)
    selection = [
        "--tier",
        tier.name,
        *(["--level", ",".join(map(str, header.levels))] if header.levels else []),
    ]
    pytest = [environment.python, "-m", "pytest", "--pyargs", suite.package.module, f"--results={directory}"]
    # A package that was installed outside the checkout must work without the checkout's settings.
    cwd = ROOT if environment.directory.is_relative_to(ROOT) else environment.directory
    code = call(environment, *pytest, *selection, *arguments, cwd=cwd)
    stored = RunHeader.read(directory)
    if stored.state != "finished":
        stored.error = f"pytest ended early, with code {code}; --isolate contains a test that crashes"
        stored.write(directory)
