"""The repository's projects and stacks, as their pyproject.toml files and environments.toml declare them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ci.bootstrap import ROOT
from tierkit.system.files import read_toml

STACKS = read_toml(ROOT / "ci" / "environments.toml")
VERSIONS: dict[str, list[list[str]]] = STACKS.pop("versions")


@dataclass(frozen=True)
class Project:
    directory: Path
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return self.settings["project"]["name"]

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def stack(self) -> str:
        return self.settings["tool"]["monorepo"]["stack"]

    @property
    def bench_stack(self) -> str:
        """Where its benchmark runs, if that needs a peer from another framework."""
        return self.settings["tool"]["monorepo"].get("bench-stack", self.stack)

    @property
    def framework(self) -> str:
        return STACKS[self.stack]["framework"]

    @property
    def extras(self) -> dict[str, list[str]]:
        return self.settings["project"].get("optional-dependencies", {})

    def list_requirements(self, *, include_tests: bool = True) -> list[str]:
        """What it needs from an index to run, and to be tested."""
        groups = [
            self.settings["project"]["dependencies"],
            *(self.settings.get("dependency-groups", {}).values() if include_tests else ()),
        ]
        lines = [line for group in (*groups, *self.extras.values()) for line in group]
        return [line for line in lines if not line.startswith(("tierkit", self.name))]


def _read_project(directory: Path) -> Project:
    return Project(directory, read_toml(directory / "pyproject.toml"))


TIERKIT = _read_project(ROOT / "shared")
PACKAGES = [_read_project(path.parent) for path in sorted(ROOT.glob("packages/*/pyproject.toml"))]


def list_members(stack: str) -> list[Project]:
    """The projects that are installed in a stack's environments."""
    return (
        [] if stack == "bootstrap" else [TIERKIT, *(p for p in PACKAGES if stack in (p.stack, p.bench_stack))]
    )


def list_requirements(stack: str, tier: str = "cpu", *, include_tests: bool = True) -> list[str]:
    own = [
        line
        for project in list_members(stack)
        for line in project.list_requirements(include_tests=include_tests)
    ]
    return sorted({*own, *STACKS[stack].get("add", []), *STACKS[stack].get("tiers", {}).get(tier, [])})


def get_pins_path(stack: str, tier: str = "cpu") -> Path:
    name = f"{stack}-{tier}" if tier in STACKS[stack].get("tiers", {}) else stack
    return ROOT / "ci" / "pins" / f"{name}.txt"
