"""Environments for a build that the user names: a requirement, a wheel, or an existing interpreter."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ci.environments import Environment, build_environment, get_pinned_environment, install_requirements
from ci.projects import STACKS, Project, list_members, list_requirements
from ci.uv import run_uv
from tierkit.errors import InputError

# The distributions of each framework, and what the project needs only beside that framework.
_DISTRIBUTIONS = {
    "mindspore": r"mindspore(-\w+)?",
    "tensorflow": r"(intel-)?tensorflow(-(cpu|gpu|aarch64|rocm))?|tf-nightly(-cpu)?",
    "torch": r"torch(vision)?",
    "keras": r"keras(-nightly)?",
}
_FRAMEWORK_STACKS = {"torch": ("mindspore-torch",), "keras": ("tensorflow",)}
_INSPECTION = """
import importlib.metadata, json, site, sys
print(json.dumps([[path for path in sys.path if path], {item.metadata["Name"] or "": item.version for item in reversed(list(importlib.metadata.distributions()))}]))
"""  # noqa: E501


def get_distribution_name(requirement: str) -> str:
    """Normalized, of a requirement or of a wheel's path."""
    name = Path(requirement).name.partition("-")[0] if requirement.endswith(".whl") else requirement
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", name.strip())[0]).lower()


def _find_framework(requirement: str) -> str | None:
    name = get_distribution_name(requirement)
    return next((key for key, pattern in _DISTRIBUTIONS.items() if re.fullmatch(pattern, name)), None)


def _list_frameworks(package: Project) -> list[str]:
    return [
        package.framework,
        *(name for name, stacks in _FRAMEWORK_STACKS.items() if package.stack in stacks),
    ]


def _list_dependencies(stack: str) -> list[str]:
    """What the stack's projects need from an index, apart from the frameworks."""
    return [
        line
        for project in list_members(stack)
        for line in project.settings["project"]["dependencies"]
        if not (_find_framework(line) or line.startswith("tierkit"))
    ]


@dataclass(frozen=True)
class FrameworkBuild:
    """One release or wheel, with whatever resolves beside it."""

    requirement: str
    python: str = ""
    """A version, such as "3.12". The default is the one that runs nox."""

    def __post_init__(self) -> None:
        if self.requirement.endswith(".whl") and not Path(self.requirement).expanduser().is_file():
            raise InputError(f"FRAMEWORK: no such wheel: {self.requirement}")
        if not _find_framework(self.requirement):
            raise InputError(
                f"FRAMEWORK must be a requirement or a wheel of {', '.join(_DISTRIBUTIONS)}, "
                f"such as mindspore==2.9.0, not {self.requirement!r}"
            )

    def find_exclusion(self, package: Project) -> str | None:
        """Why the package does not run on this build."""
        framework = _find_framework(self.requirement)
        return None if framework in _list_frameworks(package) else f"it does not use {framework}"

    def get_environment(self, stack: str, tier: str) -> Environment:
        framework, line = _find_framework(self.requirement), self.requirement
        if line.endswith(".whl"):  # a wheel may be rebuilt under its name
            wheel = Path(line).expanduser().resolve()
            line = f"{get_distribution_name(line)} @ {wheel.as_uri()} # {wheel.stat().st_mtime_ns}"
        others = [*list_requirements(stack, tier, include_tests=False), *STACKS[stack].get("verbatim", [])]
        lines = "\n".join([*(item for item in others if _find_framework(item) != framework), line])
        return self._build_environment(f"{stack}-{tier}-{framework}", stack, lines)

    def get_reference_environment(self, stack: str) -> Environment:
        """The pinned environment, with this build of PyTorch in a second one that has no MindSpore."""
        lines = "\n".join([*_list_dependencies(stack), self.requirement])
        reference = self._build_environment(f"{stack}-reference", stack, lines)
        directory = get_pinned_environment(stack).directory
        return Environment(directory, {"MS_PT_COMPARE_PT_PYTHON": reference.python})

    def _build_environment(self, prefix: str, stack: str, lines: str) -> Environment:
        name = f"{prefix}-{zlib.crc32((self.requirement + self.python).encode()):08x}"
        return build_environment(
            name, stack, lines, self.python, lambda environment: install_requirements(environment, lines)
        )


@dataclass(frozen=True)
class InterpreterBuild:
    """The frameworks of an existing environment. What it lacks goes into a new one that extends it."""

    python: str

    @cached_property
    def _inspection(self) -> tuple[str, list[str], dict[str, str]]:
        path = Path(self.python).expanduser()
        executable = shutil.which(path) or shutil.which(path / "bin/python")
        if not executable:
            raise InputError(f"INTERPRETER: cannot run {self.python}")
        done = subprocess.run(
            [executable, "-B", "-c", _INSPECTION], capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise InputError(f"INTERPRETER: {self.python} fails: {done.stderr.strip()}")
        paths, versions = json.loads(done.stdout.splitlines()[-1])
        return (
            str(Path(executable).absolute()),
            paths,
            {get_distribution_name(name): versions[name] for name in versions},
        )

    def find_exclusion(self, package: Project) -> str | None:
        installed = set(map(_find_framework, self._inspection[2]))
        missing = [name for name in _list_frameworks(package) if name not in installed]
        return f"{self.python} has no {missing[0]}" if missing else None

    def get_environment(self, stack: str, _tier: str) -> Environment:
        executable, paths, versions = self._inspection
        name = f"{stack}-extension-{zlib.crc32(executable.encode()):08x}"
        needed = [line for line in _list_dependencies(stack) if not line.startswith("numpy")]

        def install_missing(environment: Environment) -> None:
            lines = _resolve_missing(environment, needed, versions)
            if lines:
                install_requirements(environment, "\n".join(lines), "--no-deps")
            site_directories = [
                path for path in paths if Path(path).name in ("site-packages", "dist-packages")
            ]
            statements = "".join(f"import site; site.addsitedir({path!r})\n" for path in site_directories)
            (next(environment.directory.glob("lib/*/site-packages")) / "zz_interpreter.pth").write_text(
                statements
            )

        environment = build_environment(name, stack, repr(self._inspection), executable, install_missing)
        return Environment(environment.directory, {"PYTHONDONTWRITEBYTECODE": "1"})


Build = FrameworkBuild | InterpreterBuild


def _resolve_missing(environment: Environment, needed: list[str], versions: dict[str, str]) -> list[str]:
    """An installed version is kept wherever it suits, and NumPy's always, since the frameworks are
    built for it."""
    with tempfile.TemporaryDirectory() as directory:
        pins = Path(directory, "pins.txt")  # uv prefers the versions in an existing output
        pins.write_text("".join(f"{name}=={version}\n" for name, version in versions.items() if name))
        lines = [*needed, *([f"numpy=={versions['numpy']}"] if "numpy" in versions else [])]
        options = ("--python", environment.python, "--no-header", "--no-annotate", "-o", pins)
        run_uv("pip", "compile", "-", *options, stdin="\n".join(lines))
        resolved = [line.partition("==") for line in pins.read_text().split()]
    return [
        f"{name}=={version}"
        for name, _, version in resolved
        if versions.get(get_distribution_name(name)) != version
    ]


def parse_build(arguments: Sequence[str]) -> tuple[Build | None, list[str]]:
    """From FRAMEWORK=... or INTERPRETER=..., among the arguments or in the environment; and the other
    arguments."""
    values = {name: os.environ.pop(name, "").strip() for name in ("FRAMEWORK", "INTERPRETER")}
    others = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and name in values:
            values[name] = value.strip()
        else:
            others.append(argument)
    if all(values.values()):
        raise InputError("give FRAMEWORK or INTERPRETER, not both")
    if values["FRAMEWORK"]:
        return FrameworkBuild(values["FRAMEWORK"]), others
    return (InterpreterBuild(values["INTERPRETER"]) if values["INTERPRETER"] else None), others
