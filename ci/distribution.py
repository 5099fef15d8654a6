"""Building the wheels, and installing a package alone by each method that users have."""

import re
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ci.bootstrap import PYTHON, ROOT
from ci.environments import Environment
from ci.projects import PACKAGES, TIERKIT, Project
from ci.suites import Suite
from ci.uv import InstallError, run_uv

DIST = ROOT / "dist"
INSTALL_METHODS = ("path", "git", "wheel")
_TIERKIT_VERSION = TIERKIT.settings["project"]["version"]


def build_wheels(directory: Path = DIST) -> None:
    """In a checkout a package finds tierkit by its path. A wheel must not, so it gets an exact pin."""
    for old in directory.glob("*.whl"):
        old.unlink()
    for project in (TIERKIT, *PACKAGES):
        with tempfile.TemporaryDirectory() as work_directory:
            copy = Path(work_directory, project.name)
            shutil.copytree(
                project.directory, copy, ignore=shutil.ignore_patterns("__pycache__", ".*", "results")
            )
            settings = copy / "pyproject.toml"
            settings.write_text(
                re.sub(r'"tierkit @ .*?"', f'"tierkit=={_TIERKIT_VERSION}"', settings.read_text())
            )
            run_uv("build", "--wheel", "--out-dir", directory, copy)


@contextmanager
def install_separately(packages: list[Project], methods: list[str]) -> Iterator[list[Suite]]:
    """A suite for each package and method. Its venv is made when it runs, outside the checkout, by pip."""
    with tempfile.TemporaryDirectory(prefix="install check ") as name:
        work_directory = Path(name)
        build_wheels(work_directory / "dist")
        _write_decoy_packages(work_directory / "decoys")

        def create_suite(package: Project, method: str) -> Suite:
            return Suite(
                package,
                f"{package.name} ({method})",
                lambda _tier: _install_package(package, method, work_directory),
            )

        yield [create_suite(package, method) for package in packages for method in methods]


def _install_package(package: Project, method: str, work_directory: Path) -> Environment:
    environment = Environment(work_directory / "venv")
    subprocess.run([PYTHON, "-m", "venv", "--clear", environment.directory], check=True)
    extras = "[all]" if "all" in package.extras else ""
    wheel = next((work_directory / "dist").glob(f"{package.module}-*.whl"))
    index = package.directory.relative_to(ROOT).as_posix()
    target = {
        "path": [f"{package.directory}{extras}"],
        "git": [f"{package.name}{extras} @ git+file://localhost{ROOT.as_uri()[7:]}#subdirectory={index}"],
        "wheel": ["--find-links", (work_directory / "dist").as_uri(), f"{wheel}{extras}"],
    }[method]
    pip = [
        environment.python,
        "-m",
        "pip",
        "install",
        "-qq",
        "--find-links",
        (work_directory / "decoys").as_uri(),
    ]
    done = subprocess.run([*pip, *target], cwd=work_directory, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise InstallError(done.stderr.strip()[-2000:])
    if subprocess.call([environment.python, "-c", "import tierkit.plugin"], cwd=work_directory):
        raise InstallError("pip installed a decoy tierkit")
    return environment


def _write_decoy_packages(directory: Path) -> None:
    """Empty packages called tierkit, in every version that a public index could tempt pip with."""
    directory.mkdir()
    for version in (_TIERKIT_VERSION.partition("+")[0], "99.0"):
        with zipfile.ZipFile(directory / f"tierkit-{version}-py3-none-any.whl", "w") as wheel:
            info = f"tierkit-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tierkit\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
