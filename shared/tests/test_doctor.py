import json
import subprocess
import sys

import pytest

from tierkit import mindspore_setup
from tierkit.command import main
from tierkit.doctor import collect_machine_info, find_known_issues
from tierkit.system.processes import Job


def test_reports_the_machine_and_no_secret(monkeypatch, capsys, ascend):
    ascend(2)
    monkeypatch.setenv("API_TOKEN", "secret-variable")
    monkeypatch.setenv("DEVICE_ID", "1")
    monkeypatch.setattr("tierkit.doctor._MAX_LISTED_PROCESS_COUNT", 1000)
    with Job([sys.executable, "-c", "while True: pass", "--password=secret-argument"]) as busy:
        assert main(["doctor", "--json"]) == 0
    text = capsys.readouterr().out
    machine = json.loads(text)
    assert "secret" not in text
    assert busy.process.pid in [process["pid"] for process in machine["busiest_python_processes"]]
    assert machine["environment"]["DEVICE_ID"] == "1"
    assert len(machine["devices"]["ascend"]["cards"]) == 2
    assert machine["versions"]["mindspore"].startswith("2.")
    assert main(["doctor"]) == 0
    assert "found 2 x 910B3" in capsys.readouterr().out


def test_names_only_the_known_issues_that_are_present():
    machine = collect_machine_info()
    machine["cpu"]["avx512"], machine["environment"] = True, {}
    machine["versions"]["numpy"] = "2.1.0"
    assert all(word in " ".join(find_known_issues(machine)) for word in ("numpy<2", "AVX-512"))
    machine["versions"]["numpy"], machine["environment"] = "1.26.4", {"ONEDNN_MAX_CPU_ISA": "avx2"}
    assert not any(word in " ".join(find_known_issues(machine)) for word in ("numpy<2", "AVX-512"))


@pytest.mark.parametrize("name", mindspore_setup.ISA_VARIABLES)
def test_a_users_own_instruction_set_wins(monkeypatch, name):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    for variable in mindspore_setup.ISA_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.delenv("TIERKIT_CAPPED_ISA", raising=False)
    assert mindspore_setup.get_environment()["ONEDNN_MAX_CPU_ISA"] == "AVX2"
    monkeypatch.setenv(name, "AVX2")
    assert mindspore_setup.get_environment() == mindspore_setup.get_unrestricted_isa_environment() == {}


def test_our_own_cap_can_be_kept_from_a_child(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("os.environ", {})
    assert mindspore_setup.get_unrestricted_isa_environment() == {"ONEDNN_MAX_CPU_ISA": "ALL"}
    mindspore_setup.prepare_process()
    assert mindspore_setup.get_unrestricted_isa_environment() == {"ONEDNN_MAX_CPU_ISA": "ALL"}


def test_numpy_2_is_refused_with_the_fix_before_mindspore_fails_on_it():
    code = (
        "import mindspore, numpy; numpy.__version__ = '2.1.0'; "
        "from tierkit.mindspore_setup import *; start_mindspore()"
    )
    completed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "fails on NumPy 2.1.0: run pip install 'numpy<2'" in completed.stderr


def test_importing_tierkit_imports_no_framework():
    code = """
import importlib, pkgutil, sys, tierkit
for module in pkgutil.walk_packages(tierkit.__path__, "tierkit."):
    if not module.name.startswith(("tierkit.mindspore_support.", "tierkit.device_precision")):
        importlib.import_module(module.name)
print(sorted({"mindspore", "torch", "tensorflow", "tierkit.doctor"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['tierkit.doctor']\n"


@pytest.mark.parametrize(("version", "is_suitable"), [("7.0.1", False), ("9.0.0", True)])
def test_it_says_whether_cann_suits_mindspore(version, is_suitable, ascend, tmp_path, monkeypatch, capsys):
    ascend(1)
    (tmp_path / "version.info").write_text(f"Version={version}\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert main(["doctor", "--json"]) == 0
    machine = json.loads(capsys.readouterr().out)
    assert machine["toolkits"]["CANN"] == version
    assert ("install CANN" not in " ".join(find_known_issues(machine))) == is_suitable


def test_ascends_missing_kernel_is_recognized():
    text = "The current operator needs to be supplemented with an adapter, node is Default/Cummin-op0"
    assert mindspore_setup.find_missing_kernel(text) == "Cummin"
