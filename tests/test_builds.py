"""FRAMEWORK and INTERPRETER."""

import pytest

from ci.builds import InterpreterBuild, parse_build
from ci.environments import get_pinned_environment
from ci.projects import PACKAGES
from tierkit.errors import InputError


def list_selected_packages(build):
    return [package.name for package in PACKAGES if not build.find_exclusion(package)]


def test_a_framework_selects_its_packages(tmp_path):
    build, arguments = parse_build(["-x", "FRAMEWORK=tf-nightly==2.30"])
    assert (list_selected_packages(build), arguments) == (["tf-hooks"], ["-x"])
    (wheel := tmp_path / "torch-3.0-cp311-none-any.whl").touch()
    assert list_selected_packages(parse_build([f"FRAMEWORK={wheel}"])[0]) == ["ms-pt-compare"]


@pytest.mark.parametrize(
    "arguments", [["FRAMEWORK=numpy"], ["FRAMEWORK=missing.whl"], ["FRAMEWORK=torch", "INTERPRETER=python"]]
)
def test_a_wrong_build_is_refused(arguments):
    with pytest.raises(InputError, match="FRAMEWORK"):
        parse_build(arguments)


def test_an_interpreter_selects_the_packages_of_its_frameworks():
    build = InterpreterBuild(str(get_pinned_environment("mindspore").python))
    assert list_selected_packages(build) == ["st-fit", "st-resnet-4p", "ut-compile"]
