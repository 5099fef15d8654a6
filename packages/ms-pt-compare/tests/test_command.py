"""The command, with each framework in a process of its own."""

import csv
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ms_pt_compare.command import main
from tierkit.system.processes import Job

EXAMPLE = Path(__file__).parents[3] / "examples" / "ms-pt-compare"
WRONG_PORT = ["-ms", EXAMPLE / "ms_net.py", "-pt", EXAMPLE / "pt_net.py"]
COMMAND = Path(sys.executable).with_name("ms-pt-compare")
HEADERS = {
    "ms": "from mindspore import nn, ops\nBase, Dense = nn.Cell, nn.Dense\n",
    "pt": "import torch\nBase, Dense = torch.nn.Module, torch.nn.Linear\n",
}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Returns the exit code and everything printed, and sees that no worker is left."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        before = psutil.Process().children(recursive=True)
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        assert set(psutil.Process().children(recursive=True)) <= set(before)
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def pair(tmp_path):
    """Two files of the same name, each with a neighbour of the same name, and this line in a forward pass."""

    def write(ms="pass", pt="pass", rest=("", "")):
        for (side, header), line, method, more in zip(
            HEADERS.items(), (ms, pt), ("construct", "forward"), rest, strict=True
        ):
            directory = tmp_path / f"{side} side"
            directory.mkdir()
            (directory / "parts.py").write_text(header)
            (directory / "net.py").write_text(
                textwrap.dedent(f"""\
                import ctypes, pathlib, time
                from parts import *
                class TestNet(Base):
                    def __init__(self, width=4):
                        super().__init__()
                        self.fc = Dense(width, 3)
                    def {method}(self, x):
                        {line}
                        return self.fc(x)
                """)
                + more
            )
        return ["-ms", tmp_path / "ms side/net.py", "-pt", tmp_path / "pt side/net.py"]

    return write


def report_in(directory):
    (path,) = Path(directory).glob("*/report.json")
    return path.parent, json.loads(path.read_text())


def test_the_example_with_every_file_and_its_scripts(run):
    code, text = run(
        *WRONG_PORT,
        "-i",
        "[[2,3,16,16]]",
        "-dtype",
        "Float32",
        "-o",
        "out",
        "-init",
        "random",
        "-d",
        "0",
        "-print_result",
        "--scripts",
        "--dump",
    )
    directory, report = report_in("out")
    assert (code, report["schema"], report["verdict"]) == (1, 2, "mismatch")
    branch = "self.fc2(self.act(self.fc1(self.norm(x))))"
    assert [(f["ms_layer"], f["pt_layer"], f["fix"], f["confirmed"]) for f in report["findings"]] == [
        ("conv", "conv", 'pad_mode="pad", padding=1', True),
        ("block", "block", f"replace {branch} with x + {branch}", True),
        ("block.norm", "block.norm", "epsilon=1e-5", True),
        ("bn", "bn", "momentum=0.9", True),
    ]
    assert "ms_net.py:21\n" in text
    assert "block.fc1 " in text
    rows = {
        row["ms_layer"]: row for row in csv.DictReader((directory / "layers.csv").read_text().splitlines())
    }
    assert float(rows["head"]["relative"]) < 1e-5 < float(rows["head"]["free_relative"])
    assert (directory / "report.html").is_file()
    dumped = np.load(next(directory.glob("tensors/*_conv.npz")))
    assert float(rows["conv"]["max_abs"]) == pytest.approx(abs(dumped["mindspore"] - dumped["pytorch"]).max())

    # One process runs all the scripts, first on the wrong port and then on a copy that is fixed.
    fixed = (EXAMPLE / "ms_net.py").read_text()
    for wrong, right in {
        "stride=2": "stride=2, pad_mode='pad', padding=1",
        "0.1": "0.9",
        "(width,)": "(width,), epsilon=1e-5",
        "return self.fc2": "return x + self.fc2",
    }.items():
        fixed = fixed.replace(wrong, right)
    Path("fixed.py").write_text(fixed)
    wrong = str(EXAMPLE / "ms_net.py")
    runner = f"""
import pathlib, sys
sys.modules.update(ms_pt_compare=None, tierkit=None, torch=None)
for net in {[str(EXAMPLE / "ms_net.py"), "fixed.py"]}:
    for script in {[str(directory / finding["script"]) for finding in report["findings"]]}:
        try:
            exec(pathlib.Path(script).read_text().replace({wrong!r}, net), {{"__file__": script}})
        except SystemExit as stop:
            print("exit", stop.code)
"""
    printed = subprocess.run(
        [sys.executable, "-c", runner], capture_output=True, text=True, check=True
    ).stdout
    assert [line for line in printed.splitlines() if line.startswith("exit")] == ["exit 1"] * 4 + [
        "exit 0"
    ] * 4


def test_long_flags_arguments_real_inputs_and_training_from_the_files(run, pair):
    np.save("x.npy", np.random.default_rng(0).normal(size=(5, 6)))
    rest = (
        "loss_fn = nn.CrossEntropyLoss()\ndef make_optimizer(params):\n    return nn.SGD(params, 0.1)\n",
        (
            "loss_fn = torch.nn.CrossEntropyLoss()\ndef make_optimizer(params):\n    return "
            "torch.optim.SGD(params, 0.1)\n"
        ),
    )
    _, target, _, reference = pair(rest=rest)
    Path("pairs.toml").write_bytes(
        b'\xef\xbb\xbfunused = ["aux"]\r\n[Layers]\r\nfc = " fc"\r\n[weights]\r\nfc.bias = ["fc.bias"]\r\n'
    )
    nets = [
        "--mindspore_net",
        f"{target}:TestNet",
        "--pytorch_net",
        reference,
        "--ms-args",
        "6",
        "--pt-args",
        "width=6",
    ]
    code, text = run(
        *nets, "--inputs", "x.npy", "--out_path", "out", "--pairing", "pairs.toml", "--train", "--json"
    )
    directory, report = report_in("out")
    assert (code, json.loads(text)) == (0, report)
    assert "optimizer steps" in " ".join(report["checks"])
    assert sorted(path.name for path in directory.iterdir()) == ["layers.csv", "report.html", "report.json"]


def test_record_without_mindspore_and_diagnose_without_pytorch(run, tmp_path):
    def create_python_without(framework):
        (tmp_path / f"no_{framework}").mkdir()
        (tmp_path / f"no_{framework}/{framework}.py").write_text(
            f"raise ModuleNotFoundError('No module named {framework}')"
        )
        script = tmp_path / f"no_{framework}/python"
        script.write_text(f'#!/bin/sh\nPYTHONPATH="{script.parent}" exec "{sys.executable}" "$@"\n')
        script.chmod(0o755)
        return script

    only_torch, only_mindspore = create_python_without("mindspore"), create_python_without("torch")
    code, text = run(
        "record", *WRONG_PORT[2:], "-i", "1,3,16,16", "--to", "ref.zip", "--pt-python", only_torch
    )
    assert (code, " MB" in text) == (0, True), text
    code, text = run(*WRONG_PORT[:2], "--reference", "ref.zip", "--ms-python", only_mindspore)
    assert (code, "4 faults" in text) == (1, True)
    for flag, python, name in (
        ("--pt-python", only_mindspore, "PyTorch"),
        ("--ms-python", only_torch, "MindSpore"),
    ):
        code, text = run(*WRONG_PORT, "-i", "1,3,16,16", flag, python)
        assert (code, f"{name} cannot be imported" in text) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-ms", "nowhere.py", *WRONG_PORT[2:], "-i", "1,4"], "no such file"),
        (WRONG_PORT, "input shapes"),
        ([*WRONG_PORT, "-i", "[1,-3]"], "cannot read the input shapes"),
        ([*WRONG_PORT, "-i", "100000,3,4096,4096"], "too large"),
        ([*WRONG_PORT, "-i", "1,4", "-d", "256"], "0 to 255"),
        ([*WRONG_PORT, "-i", "1,4", "-o", "/proc/none"], "cannot create"),
        ([*WRONG_PORT, "-i", "1,4", "--save-ms-weights", "a.ckpt"], "--pt-weights"),
        ([*WRONG_PORT, "-i", "1,4", "--pt-python", "nowhere"], "cannot run"),
        ([*WRONG_PORT, "-i", "1,4,8,8"], "pt_net.py:28: x = torch.relu"),
        ([*WRONG_PORT[:3], f"{WRONG_PORT[3]}:Missing", "-i", "1,4"], "defines no Missing"),
    ],
)
def test_bad_input_gets_one_message(run, arguments, words):
    code, text = run(*arguments)
    assert (code, words in text, "Traceback" in text) == (2, True, False), text
    assert not list(Path().glob("results/*"))


def test_tf32_is_off_although_the_nets_file_turns_it_on(run, pair):
    nets = pair(
        pt="assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)",
        rest=("", "torch.set_float32_matmul_precision('high')\ntorch.backends.cudnn.allow_tf32 = True\n"),
    )
    code, text = run(*nets, "-i", "2,4", "--pt-device", "cpu")
    assert code == 0, text


def test_an_absent_pytorch_device_is_not_a_pass_even_without_weights(run, pair):
    nets = pair(rest=("TestNet = nn.ReLU\n", "TestNet = torch.nn.ReLU\n"))
    code, text = run(*nets, "-i", "2,4", "--pt-device", "cuda:99")
    assert (code, "PyTorch cannot use cuda:99" in text) == (3, True), text


@pytest.mark.parametrize("side", ["ms", "pt"])
def test_a_crash_names_the_users_line(run, pair, side):
    code, text = run(*pair(**{side: "ctypes.string_at(0)"}), "-i", "2,4")
    assert (code, "SIGSEGV" in text, "net.py:8: ctypes.string_at(0)" in text) == (3, True, True), text


def wait_for(path):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


HANG = "pathlib.Path('started').touch(); time.sleep(999)"


def test_a_hang_names_the_users_line(run, pair, monkeypatch):
    import select

    real_select = select.select

    def wait_until_hang(*arguments):
        """However slow the imports are on a busy machine, they are not what times out."""
        wait_for(Path("started"))
        return real_select(*arguments)

    monkeypatch.setattr(select, "select", wait_until_hang)
    code, text = run(*pair(ms=HANG), "-i", "2,4", "--timeout", "1")
    assert (code, "no progress for 1 s" in text, "ms side/net.py:8" in text) == (3, True, True), text


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_is_left_behind_after_a_signal(pair, tmp_path, number, code):
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with Job([COMMAND, *pair(pt=HANG), "-i", "2,4"], cwd=tmp_path, preexec_fn=restore) as job:
        wait_for(tmp_path / "started")
        workers = psutil.Process(job.process.pid).children()
        os.kill(job.process.pid, number)
        assert (job.process.wait(), len(workers)) == (code, 2)
        deadline = time.monotonic() + 60
        while job.list_processes():
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from ms_pt_compare.command import main\ntry: main(['--help'])\nfinally: "
        "print(*sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "rich", "torch", "mindspore"} & set(printed.splitlines()[-1].split())


def test_names_stay_text_in_the_table_and_the_terminal(tmp_path):
    from ms_pt_compare import Finding, Result
    from ms_pt_compare.reporting.writers import write_reports
    from ms_pt_compare.schema.result import LayerRow

    result = Result(
        [Finding("fault", "code", "\x1b[2J", "", "cause")],
        layers=[LayerRow("=1+1", "@x", 0, "Dense", (1,), "ok")],
    )
    write_reports(result, tmp_path)
    assert (tmp_path / "layers.csv").read_text().splitlines()[1].startswith("'=1+1,'@x,")
    assert "\x1b" not in str(result)


@pytest.mark.parametrize(
    "site_code",
    [
        "from ms_pt_compare.protocols import channel; channel.PROTOCOL_VERSION += 1",
        "import ms_pt_compare; ms_pt_compare.__path__.clear()",  # its worker is in another module
    ],
)
def test_a_worker_of_another_release_is_refused(site_code, run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(site_code)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    code, text = run(*WRONG_PORT, "-i", "1,3,16,16", "--pt-python", python)
    assert (code, "has another release" in text) == (2, True), text
