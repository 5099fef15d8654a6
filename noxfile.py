"""The sessions. ci/ builds their environments, since several sessions share each one."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import nox

# tierkit's device detection is needed before anything is installed.
sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parent / "shared" / "src")]

from ci.ascend_stub import builder
from ci.background import run_in_background
from ci.bootstrap import ROOT
from ci.builds import FrameworkBuild
from ci.distribution import INSTALL_METHODS, build_wheels, install_separately
from ci.dry_run import run_dry
from ci.environments import Environment, get_pinned_environment, write_pins
from ci.projects import PACKAGES, TIERKIT, VERSIONS, Project
from ci.suites import Suite, call, run_packages, run_suites
from ci.uv import InstallError, run_uv
from tierkit.errors import InputError, NotCheckedError

nox.needs_version = ">=2024.4.15"
nox.options.default_venv_backend = "none"
_Body = Callable[[list[str]], bool]


def session(body: _Body, name: str | None = None, *, default: bool = False) -> _Body:
    """Register a function that takes the arguments after `--` and returns whether it passed."""

    def run(nox_session: nox.Session) -> None:
        signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
        try:
            passed = body(nox_session.posargs)
        except (InputError, InstallError, NotCheckedError) as error:
            nox_session.error(error)
        if not passed:
            nox_session.error("see above")

    run.__doc__ = body.__doc__
    nox.session(name=name or body.__name__, default=default)(run)
    return body


def add_package_session(package: Project) -> None:
    def suite(arguments: list[str]) -> bool:
        return run_packages([package], arguments)

    suite.__doc__ = f"{package.settings['project']['description']}; arguments go to pytest."
    session(suite, package.module, default=True)


for _package in PACKAGES:
    add_package_session(_package)


def select_projects(projects: list[Project], arguments: list[str]) -> tuple[list[Project], list[str]]:
    """The projects that the arguments name (all, if none), and the other arguments."""
    named = [project for project in projects if {project.name, project.module} & set(arguments)]
    names = {name for project in named for name in (project.name, project.module)}
    return named or projects, [word for word in arguments if word not in names]


def install_beside(environment: Environment, requirements_name: str, directory_name: str) -> Path:
    """Install a file of benchmarks/ into a directory of .nox/, for PYTHONPATH."""
    directory = ROOT / ".nox" / directory_name
    options = ("--target", directory, "--no-deps", "-r", f"benchmarks/{requirements_name}")
    run_uv("pip", "install", "--python", environment.python, "--compile-bytecode", *options)
    return directory


@session
def tier(arguments: list[str]) -> bool:
    """Run every package on one tier and level: -- TIER LEVEL [pytest arguments]."""
    if len(arguments) < 2:
        raise InputError("give a tier and a level, as in: nox -s tier -- cpu 0")
    name, level, *rest = arguments
    return run_packages(PACKAGES, ["--tier", name, "--level", level, *rest])


@session
def ascend_dryrun(arguments: list[str]) -> bool:
    """Run the Ascend tests on a stub of CANN: -- [PACKAGE...] [CHIP...] [level0|level1] [pytest
    arguments]."""
    packages, rest = select_projects([item for item in PACKAGES if item.framework == "mindspore"], arguments)
    chips = [chip for chip in builder.CHIPS if chip in rest] or builder.CHIPS
    levels = [level for level in (0, 1) if f"level{level}" in rest] or [0, 1]
    return run_dry(
        packages, chips, levels, [word for word in rest if word not in (*chips, "level0", "level1")]
    )


@session
def lint(_arguments: list[str]) -> bool:
    """Run ruff on all code, and mypy and import-linter on the sources."""
    tools = get_pinned_environment("tools")
    sources = [project.directory / "src" for project in (TIERKIT, *PACKAGES)]
    commands = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy", "noxfile.py", "ci", *sources])
    codes = [call(tools, tools.python, "-m", *command) for command in commands]
    search_path = f"PYTHONPATH={os.pathsep.join(map(str, sources))}"
    codes.append(call(tools, "env", search_path, "lint-imports", "--no-cache"))
    return not any(codes)


@session
def unit(arguments: list[str]) -> bool:
    """Run the projects' own tests: -- [PROJECT...] [pytest arguments]."""
    projects, rest = select_projects([TIERKIT, *PACKAGES], arguments)
    failed = []
    for project in projects:
        print(f"\n=== {project.name}: its own tests ===", flush=True)
        environment = get_pinned_environment(project.stack)
        if call(
            environment, environment.python, "-m", "pytest", "-q", "-rfEs", project.directory / "tests", *rest
        ):
            failed.append(project.name)
    if failed:
        print(f"Tests failed in: {', '.join(failed)}", flush=True)
    return not failed


@session
def repository(arguments: list[str]) -> bool:
    """Test make, nox and the commands that the READMEs show."""
    tools = get_pinned_environment("tools")
    return call(tools, tools.python, "-m", "pytest", "-q", "-rfEs", "tests", *arguments) == 0


@session
def sweep(arguments: list[str]) -> bool:
    """Compare mindone's transformers and diffusers models with the originals: -- [MODEL...]."""
    environment = get_pinned_environment("mindspore-torch")
    directory = install_beside(environment, "huggingface.txt", "huggingface/site-packages")
    script = ("benchmarks/ms_pt_compare_sweep.py", *arguments)
    search_path = f"PYTHONPATH={directory}{os.pathsep}{ROOT / 'benchmarks'}"
    return call(environment, "env", search_path, environment.python, *script) == 0


@session
def test(_arguments: list[str]) -> bool:
    """Run lint, unit, repository, a sample of sweep, and level0 on CPU and on the stub, going on after
    a failure."""
    steps = {"lint": lint([])}
    for package in PACKAGES:
        get_pinned_environment(package.stack)
    with ExitStack() as stack:
        if reason := builder.find_missing_requirement():
            print(f"The Ascend dry run was skipped: {reason}.", flush=True)
        else:  # it measures nothing, so it can share the cores with the other steps
            wait_for_dry_run = stack.enter_context(run_in_background("ascend_dryrun", "level0"))
        steps["unit"] = unit([])
        steps["repository"] = repository([])
        steps["sweep"] = sweep(["BertModel", "CLIPModel", "GPT2Model", "LlamaModel", "UNet2DModel"])
        if not reason:
            steps["ascend-dryrun"] = wait_for_dry_run()
    steps["cpu-level0"] = tier(["cpu", "0"])
    print(
        ", ".join(f"{name} {'passed' if passed else 'FAILED'}" for name, passed in steps.items()), flush=True
    )
    return all(steps.values())


@session
def dist(_arguments: list[str]) -> bool:
    """Build the wheels into dist/."""
    build_wheels()
    print(*sorted(path.relative_to(ROOT) for path in ROOT.glob("dist/*.whl")), sep="\n")
    return True


@session
def install_check(arguments: list[str]) -> bool:
    """Run level0 where only the package is installed: -- [PACKAGE...] [path|git|wheel] [pytest arguments]."""
    packages, rest = select_projects(PACKAGES, arguments)
    with install_separately(
        packages, [method for method in INSTALL_METHODS if method in rest] or list(INSTALL_METHODS)
    ) as suites:
        return run_suites(
            suites, ["--tier", "cpu", "--level", "0", *(w for w in rest if w not in INSTALL_METHODS)]
        )


@session
def versions(arguments: list[str]) -> bool:
    """Run level0 on each supported framework release and Python: -- [PACKAGE...] [pytest arguments]."""
    packages, rest = select_projects(PACKAGES, arguments)

    def create_suite(package: Project, python: str, release: str, scope: str = "") -> Suite:
        build, name = FrameworkBuild(release, python), release.replace("==", " ")
        return Suite(
            package,
            f"{package.name} ({name}{python and f', Python {python}'})",
            lambda tier: (
                build.get_reference_environment(package.stack)
                if scope == "reference"
                else build.get_environment(package.stack, tier)
            ),
        )

    suites = [create_suite(package, *line) for package in packages for line in VERSIONS[package.stack]]
    return run_suites(suites, ["--tier", "cpu", "--level", "0", *rest])


@session
def bench(arguments: list[str]) -> bool:
    """Time each feature beside its peer or baseline: -- [PROJECT...] [SECTION...] [--quick]."""
    projects, rest = select_projects([TIERKIT, *PACKAGES], arguments)
    for package in PACKAGES:  # tierkit's benchmark times every package's commands
        get_pinned_environment(package.stack)
    codes = []
    for project in projects:
        environment = get_pinned_environment(project.bench_stack)
        if project.name == "ms-pt-compare":
            install_beside(environment, "peers.txt", "peers")
            install_beside(environment, "huggingface.txt", "huggingface/site-packages")
        codes.append(call(environment, environment.python, f"benchmarks/bench_{project.module}.py", *rest))
    return not any(codes)


@session
def pins(arguments: list[str]) -> bool:
    """Resolve ci/pins/ again, keeping the present versions unless given -- --upgrade."""
    write_pins(*arguments)
    return True
