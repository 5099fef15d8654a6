"""No command replaces one of its inputs, or any file that is not an earlier output of the same kind."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from mindspore import nn
from safetensors import safe_open
from safetensors.torch import save_file

from ms_pt_compare import compare, record
from ms_pt_compare.command import main
from tierkit.errors import InputError
from tierkit.system.processes import Job

PT_NET = "import torch\nfrom sizes import WIDTH\nTestNet = lambda: torch.nn.Linear(WIDTH, 3)\n"
RECORD = ["record", "-pt", "pt_net.py", "-i", "2,4", "--pt-weights", "pt.safetensors"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("sizes.py").write_text("WIDTH = 4\n")
    Path("pt_net.py").write_text(PT_NET)
    Path("ms_net.py").write_text("from mindspore import nn\nTestNet = lambda: nn.Dense(4, 3)\n")
    save_file(torch.nn.Linear(4, 3).state_dict(), "pt.safetensors")


def read_files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def convert_weights(path, activation=None, **options):
    nets = nn.Dense(4, 3, activation=activation), torch.nn.Linear(4, 3)
    return compare(*nets, [2, 4], init="keep", save_ms_weights=path, **options)


@pytest.mark.parametrize("make_link", [None, os.link, os.symlink])
def test_conversion_never_replaces_its_source(make_link, capsys):
    output_path = "link.safetensors" if make_link else "./pt.safetensors"
    if make_link:
        make_link("pt.safetensors", output_path)
    before = read_files()
    code = main(["-ms", "ms_net.py", *RECORD[1:], "--save-ms-weights", output_path, "--overwrite"])
    assert (code, read_files()) == (2, before)
    assert "it is the input" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["pt.safetensors", "pt_net.py", "sizes.py"])
def test_record_never_replaces_an_input(name, capsys):
    before = read_files()
    assert (main([*RECORD, "--to", name, "--overwrite"]), read_files()) == (2, before)
    assert "it is the input" in capsys.readouterr().err


def test_record_replaces_only_a_recording_and_only_on_success():
    Path("notes.zip").write_text("unrelated")
    with pytest.raises(InputError, match="--overwrite"):
        record(torch.nn.ReLU(), "notes.zip", [2, 4])
    assert Path("notes.zip").read_text() == "unrelated"
    first = record(torch.nn.ReLU(), "notes.zip", [2, 4], overwrite=True).read_bytes()
    assert record(torch.nn.Tanh(), "notes.zip", [2, 4]).read_bytes() != first
    before = read_files()
    with pytest.raises(InputError, match="does not run"):
        record(torch.nn.Linear(5, 3), "notes.zip", [2, 4])
    assert read_files() == before


@pytest.mark.parametrize("name", ["port.ckpt", "port.safetensors"])
def test_a_checkpoint_of_this_port_is_replaced_only_by_a_match(name):
    assert convert_weights(name).verdict == "match"
    before = read_files()
    result = convert_weights(name, "tanh", overwrite=True)
    assert (result.verdict, read_files()) == ("mismatch", before)
    assert "was not replaced" in result.findings[-1].cause
    assert convert_weights(name).verdict == "match"
    assert read_files().keys() == before.keys()
    assert read_files()[name] != before[name]


def test_safetensors_have_a_format_that_mindone_accepts():
    assert convert_weights("port.safetensors").verdict == "match"
    with safe_open("port.safetensors", "numpy") as file:
        assert file.metadata()["format"] == "np"


def test_another_checkpoint_with_the_same_names_needs_overwrite():
    before = read_files()
    with pytest.raises(InputError, match="--overwrite"):
        convert_weights("pt.safetensors")
    assert read_files() == before
    assert convert_weights("pt.safetensors", overwrite=True).verdict == "match"
    assert read_files() != before


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_record_leaves_no_file(signal_number):
    # The first call is the trace; the second runs while the recording is being written.
    Path("pt_net.py").write_text(
        "import pathlib, time, torch\ncalls = []\nclass TestNet(torch.nn.Module):\n"
        "    def forward(self, x):\n        calls.append(1)\n"
        "        if len(calls) > 1: pathlib.Path('started').touch(); time.sleep(999)\n        return x * 2\n"
    )
    before = read_files()
    with Job([Path(sys.executable).with_name("ms-pt-compare"), *RECORD[:5], "--to", "out.zip"]) as job:
        while not Path("started").exists():
            assert job.process.poll() is None
            time.sleep(0.05)
        job.process.send_signal(signal_number)
        job.process.wait()
    assert read_files().keys() == {*before, "started"}
