import os
import re
import shutil
import subprocess
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ci import bootstrap
from ci.distribution import build_wheels
from ci.projects import PACKAGES, STACKS, get_pins_path, list_requirements
from ci.uv import translate_pip_settings

SUITE = """
import os, pytest
@pytest.mark.{level}
@pytest.mark.cpu_linux
def test_it():
    assert os.environ["ASCEND_OPP_PATH"] == "passed through"
    assert {verdict}
"""


def make(checkout, target):
    variables = {**os.environ, "ASCEND_OPP_PATH": "passed through", "ASCEND_RT_VISIBLE_DEVICES": ""}
    command = ["make", target, f"PYTHON={bootstrap.PYTHON}"]
    done = subprocess.run(
        command, cwd=checkout, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, done.stdout


def add_package(checkout, name, level, verdict):
    """A package made as docs/architecture.md says, but with no framework to install."""
    source = checkout / "packages" / name / "src" / name
    source.mkdir(parents=True)
    (source / "__init__.py").touch()
    (source / f"test_{name}.py").write_text(SUITE.format(level=level, verdict=verdict))
    (checkout / "packages" / name / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        f'[project]\nname = "{name}"\nversion = "1"\ndescription = "A test"\ndependencies = []\n'
        '[tool.monorepo]\nstack = "tools"\n'
    )


def test_make_on_a_fresh_checkout(checkout):
    shutil.rmtree(checkout / "packages")
    for package in (("broken", "level0", False), ("fine", "level0", True), ("later", "level1", True)):
        add_package(checkout, *package)
    stacks = checkout / "ci/environments.toml"
    stacks.write_text(stacks.read_text().replace("[tools]", '[tools]\nframework = "mindspore"'))

    code, output = make(checkout, "ascend-level0")
    assert code != 0
    assert "this machine has no ascend tier" in output
    assert not (checkout / ".nox").exists()

    code, output = make(checkout, "cpu-level0")
    assert code != 0
    assert "Building the environment" in output
    rows = re.findall(
        r"^\W (\w+) +\W cpu level0 \W[^│|]*\W ([a-z ]+?) +\W (\d) +\W (\d)", output, re.MULTILINE
    )
    assert rows == [
        ("broken", "failed", "0", "1"),
        ("fine", "passed", "1", "0"),
        ("later", "not applicable", "0", "0"),
    ]
    assert len(list(checkout.glob("results/*/report.html"))) == 1

    code, output = make(checkout, "cpu-level1")
    assert code == 0, output
    assert "Building the environment" not in output

    with (checkout / "ci/pins/tools.txt").open("a") as pins:
        pins.write("no-such-thing==1; python_version < '3'\n")
    code, output = make(checkout, "cpu-level4")
    assert "Building the environment" in output
    assert code != 0
    assert "No test ran, so nothing was checked" in output


@pytest.mark.parametrize("minor", [9, 13])
def test_an_unsupported_python_is_told_which_is_needed(monkeypatch, minor):
    with monkeypatch.context() as patch:
        patch.setattr("sys.version_info", (3, minor, 0))
        with pytest.raises(SystemExit, match=rf"This is Python 3.{minor}.*need Python 3.10 to 3.12"):
            bootstrap.check_python()


def test_pip_settings_reach_uv_unless_uv_has_its_own():
    listing = (
        ":env:.find-links='/a /b'\nglobal.find-links='/c'\nglobal.index-url='https://mirror.example/simple'\n"
        "install.trusted-host='\\nmirror.example'\nglobal.cert='/pip.pem'\ndownload.no-index='true'\n"
    )
    assert translate_pip_settings(listing, {"SSL_CERT_FILE": "/mine.pem"}) == {
        "UV_FIND_LINKS": "/a,/b",
        "UV_INDEX_URL": "https://mirror.example/simple",
        "UV_INSECURE_HOST": "mirror.example",
    }


@pytest.mark.parametrize(
    ("stack", "tier"),
    [(stack, tier) for stack in STACKS for tier in ("cpu", *STACKS[stack].get("tiers", ()))],
)
def test_the_pins_satisfy_what_the_projects_declare(stack, tier):
    pins = [Requirement(line) for line in get_pins_path(stack, tier).read_text().splitlines()]
    for expected in map(Requirement, list_requirements(stack, tier)):
        same = [pin for pin in pins if canonicalize_name(pin.name) == canonicalize_name(expected.name)]
        assert same, f"{expected} is not pinned: run make pins"
        assert all(next(iter(pin.specifier)).version in expected.specifier for pin in same), "run make pins"
    assert tier == "gpu" or not [pin for pin in pins if pin.name.startswith("nvidia")]


def test_wheels_pin_a_tierkit_that_no_public_index_can_hold(tmp_path):
    build_wheels(tmp_path)
    assert list(tmp_path.glob("tierkit-0.1.0+mono-*.whl"))
    for package in PACKAGES:
        with zipfile.ZipFile(next(tmp_path.glob(f"{package.module}-*.whl"))) as wheel:
            metadata = wheel.read(
                next(name for name in wheel.namelist() if name.endswith("/METADATA"))
            ).decode()
            assert any(name.startswith(f"{package.module}/suite/test_") for name in wheel.namelist())
        assert re.findall(r"Requires-Dist: (tierkit.*)", metadata) == ["tierkit==0.1.0+mono"]
