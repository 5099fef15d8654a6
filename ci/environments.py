"""One isolated environment for each stack and tier, under .nox/, rebuilt only when its specification
changes."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ci.bootstrap import PYTHON, ROOT, TOOLS, bootstrap
from ci.projects import STACKS, get_pins_path, list_members, list_requirements
from ci.uv import InstallError, run_uv
from tierkit.system.files import make_directory


@dataclass(frozen=True)
class Environment:
    directory: Path
    overrides: dict[str, str] = field(default_factory=dict)

    @property
    def python(self) -> str:
        return str(self.directory / "bin" / "python")

    @property
    def variables(self) -> dict[str, str]:
        """All the user's variables are passed on: Ascend's toolkit needs many."""
        return {
            **os.environ,
            "PATH": f"{self.directory / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "VIRTUAL_ENV": str(self.directory),
            **self.overrides,
        }


def get_pinned_environment(stack: str, tier: str = "cpu") -> Environment:
    pins = get_pins_path(stack, tier).read_text()
    return build_environment(
        f"{stack}-{tier}",
        stack,
        pins,
        "",
        lambda environment: install_requirements(environment, pins, "--no-deps"),
    )


def write_pins(*options: str) -> None:
    """Resolve each stack for every supported Python at once."""
    for stack, settings in STACKS.items():
        verbatim = settings.get("verbatim", [])
        for tier in ("cpu", *settings.get("tiers", ())):
            pins = get_pins_path(stack, tier)
            with tempfile.NamedTemporaryFile("w", suffix=".txt") as excluded:
                print(*(line.partition("==")[0] for line in verbatim), sep="\n", file=excluded, flush=True)
                run_uv(
                    *("pip", "compile", "-", "--universal", "--python-version", "3.10", "--python", PYTHON),
                    *("--no-header", "--no-annotate", "--excludes", excluded.name, "-o", pins, *options),
                    stdin="\n".join(list_requirements(stack, tier)),
                )
            with pins.open("a") as file:
                file.writelines(f"{line}\n" for line in verbatim)


def build_environment(
    name: str, stack: str, specification: str, python: str, install: Callable[[Environment], None]
) -> Environment:
    """`install` adds what the stack's projects need. It runs again only if `specification` has changed."""
    bootstrap(keep_python=True)
    environment = Environment(make_directory(ROOT / ".nox") / name)
    stamp = environment.directory / "stamp"
    specifications = [repr(project.settings["project"]) for project in list_members(stack)]
    specification = "\n".join([str(ROOT), (TOOLS / "pyvenv.cfg").read_text(), specification, *specifications])
    with (ROOT / ".nox" / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == specification:
            return environment
        print(f"Building the environment .nox/{name}", flush=True)
        run_uv("venv", "--clear", "--python", python or PYTHON, environment.directory)
        editables = [f"--editable={project.directory}" for project in list_members(stack)]
        run_uv("pip", "install", "--python", environment.python, "--no-deps", *editables)
        install(environment)
        stamp.write_text(specification)
    return environment


def install_requirements(environment: Environment, expected: str, *options: str) -> None:
    """PyPI has no CPU build of torch. If the user's mirror has none either, take it from PyTorch's index."""
    # Without bytecode, importing MindSpore takes twice as long.
    arguments = ["pip", "install", "--python", environment.python, "--compile-bytecode", *options, "-r", "-"]
    try:
        run_uv(*arguments, stdin=expected)
    except InstallError as error:
        if "+cpu" not in str(error):
            raise
        try:
            run_uv(*arguments, "--torch-backend", "cpu", stdin=expected)
        except InstallError as second:
            raise InstallError(f"{error}\nPyTorch's own index was tried too:\n{second}") from None
