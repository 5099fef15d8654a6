"""fix.patch, --fix and --watch, through the command."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ms_pt_compare import WarmWorkers, compare
from ms_pt_compare.command import main
from tierkit.errors import InputError
from tierkit.system.processes import Job

EXAMPLE = Path(__file__).parents[3] / "examples" / "ms-pt-compare"
ARGUMENTS = ["-ms", "ms_net.py", "-pt", "pt_net.py", "-i", "2,3,16,16"]
TEMPLATE = """\
{imports}
class TestNet({base}):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.norm = {linear}(8, 8), {linear}(8, 8), {norm}
    def {method}(self, x):
        query = self.query(x)
        key = self.key(x)  # a comment that must survive
        scores = {functional}.softmax(query @ key.swapaxes(1, 2) * 0.25, -1)
        hidden = {functional}.silu(scores @ x)
        return x + self.norm(hidden)
"""
PORT = TEMPLATE.format(
    imports="from mindspore import mint, nn", base="nn.Cell", linear="mint.nn.Linear",
    norm="mint.nn.LayerNorm(8)", method="construct", functional="mint.nn.functional",
)  # fmt: skip
ORIGINAL = TEMPLATE.format(
    imports="from torch import nn", base="nn.Module", linear="nn.Linear",
    norm="nn.LayerNorm(8)", method="forward", functional="nn.functional",
)  # fmt: skip


@pytest.fixture
def port(tmp_path, monkeypatch):
    for name in ("ms_net.py", "pt_net.py"):
        shutil.copy(EXAMPLE / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "ms_net.py"


def test_fix_applies_the_patch_that_git_applies_and_keeps_the_file_as_saved(port):
    original = port.read_bytes().replace(b"\n", b"\r\n").rstrip()
    port.write_bytes(original)
    port.chmod(0o750)
    assert main([*ARGUMENTS, "--fix"]) == 0
    (directory,) = Path("results").iterdir()
    fixed = port.read_bytes()
    assert (fixed.count(b"\n"), port.stat().st_mode & 0o777) == (fixed.count(b"\r\n"), 0o750)
    subprocess.run(["git", "apply", directory / "reverse.patch"], check=True)
    assert port.read_bytes() == original
    subprocess.run(["git", "apply", directory / "fix.patch"], check=True)
    assert port.read_bytes() == fixed
    assert "return x + self.fc2" in (directory / "report.html").read_text()


@pytest.fixture(scope="module")
def check_port(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    (directory / "pt_net.py").write_text(ORIGINAL)

    def check(source, name="ms_net.py", **options):
        (path := directory / name).parent.mkdir(exist_ok=True)
        path.write_text(source)
        return compare(
            path, directory / "pt_net.py", (2, 5, 8), workers=workers, out_path=directory, **options
        ), path.read_text()

    with WarmWorkers() as workers:
        yield check


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("* 0.25", "* 0.5"),
        ("0.25, -1)", "0.25, 1)"),
        ("query @ key", "key @ key"),
        (".silu(", ".relu("),
        ("x + self.norm(hidden)", "self.norm(hidden)"),
        ("LayerNorm(8)", "LayerNorm(8, eps=1e-3)"),
    ],
)
def test_a_fault_gets_its_line_and_a_confirmed_patch(check_port, right, wrong):
    source = PORT.replace(right, wrong)
    result, source_afterwards = check_port(source)
    line = next(number for number, text in enumerate(source.splitlines(), 1) if wrong in text)
    assert line in [fault.ms_source.line for fault in result.faults], result
    assert (result.patch.verdict, source_afterwards) == ("match", source), result
    assert [text[:1] for text in result.patch.diff.splitlines()[2:]].count("-") == 1


def test_fix_leaves_an_installed_package_alone(check_port):
    source = PORT.replace("* 0.25", "* 0.5")
    result, source_afterwards = check_port(source, "site-packages/net.py", fix=True)
    assert (result.verdict, source_afterwards) == ("mismatch", source)
    assert "installed package" in result.patch.obstacle


def test_fix_leaves_a_file_that_changed_during_the_run_alone(check_port):
    source = PORT.replace("* 0.25", "* 0.5") + "with open(__file__, 'a') as file: file.write('# saved')\n"
    result, source_afterwards = check_port(source, "edited.py", fix=True)
    assert "changed during the run" in result.patch.obstacle
    assert source_afterwards.startswith(source)


def test_a_patch_in_a_large_package_is_verified_without_another_import(tmp_path):
    package, log = tmp_path / "library", tmp_path / "imports.log"
    package.mkdir()
    for index in range(60):
        (package / f"module_{index}.py").touch()
    imports = "".join(f"from . import module_{index}\n" for index in range(60))
    (package / "__init__.py").write_text(f"{imports}with open({str(log)!r}, 'a') as file: file.write('.')\n")
    (package / "net.py").write_text(PORT.replace("0.25", "0.75"))
    (tmp_path / "ms_net.py").write_text("from library.net import TestNet\n")
    (tmp_path / "pt_net.py").write_text(ORIGINAL)
    with WarmWorkers() as workers:
        nets = tmp_path / "ms_net.py", tmp_path / "pt_net.py"
        result = compare(*nets, "2,5,8", workers=workers)
        assert (result.verdict, result.patch.verdict, log.read_text()) == ("mismatch", "match", ".")
        assert compare(*nets, "2,5,8", workers=workers).verdict == "mismatch"


def test_warm_workers_report_no_error_of_an_earlier_request(tmp_path):
    port, original = tmp_path / "ms_net.py", tmp_path / "pt_net.py"
    port.write_text(PORT)
    original.write_text(ORIGINAL)
    with WarmWorkers() as workers:
        assert compare(port, original, "2,5,8", workers=workers).verdict == "match"
        (tmp_path / "broken.py").write_text("raise ValueError('in the port')")
        (tmp_path / "slow.py").write_text("import time; time.sleep(1); raise ValueError('in the original')")
        with pytest.raises(InputError, match="in the port"):
            compare(tmp_path / "broken.py", tmp_path / "slow.py", "2,5,8", workers=workers)
        assert compare(port, original, "2,5,8", workers=workers).verdict == "match"


def test_watch_follows_edits_and_survives_errors(tmp_path):
    port, parts, original = (tmp_path / name for name in ("ms_net.py", "parts.py", "pt_net.py"))
    port.write_text("from parts import TestNet\n")
    parts.write_text(PORT)
    original.write_text(ORIGINAL)
    command = [Path(sys.executable).with_name("ms-pt-compare"), *ARGUMENTS[:4], "-i", "2,5,8", "--watch"]
    command += ["--timeout", "10"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
    with Job(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as job:

        def read_check(path=None, source=""):
            if path:
                path.write_text(source)
            lines = [job.process.stdout.readline()]
            while lines[-1] and "Watching for changes" not in lines[-1]:
                lines.append(job.process.stdout.readline())
            return "".join(lines)

        assert "MATCH" in read_check()
        assert "New: fault" in read_check(parts, PORT.replace("0.25", "0.75"))
        assert "SyntaxError" in read_check(parts, PORT + "(")
        assert "SIGSEGV" in read_check(parts, PORT + "import ctypes; ctypes.string_at(0)")
        assert "no progress for 10 s" in read_check(parts, PORT + "while True: pass")
        assert "No finding is new" in read_check(parts, PORT.replace("0.25", "0.75"))
        assert "Gone: fault" in read_check(original, ORIGINAL.replace("0.25", "0.75"))
        last_report = max(tmp_path.glob("results/*/report.json"), key=lambda path: path.stat().st_mtime_ns)
        assert json.loads(last_report.read_text())["verdict"] == "match"
        job.process.send_signal(signal.SIGINT)
        job.process.wait(60)
        assert not job.list_processes()


def test_the_line_stays_where_the_fault_begins_if_the_patch_bypasses_it(check_port):
    wrong = (
        "rows = hidden.swapaxes(0, 1)[::-1]\n        y = self.norm(rows).swapaxes(0, 1)\n        return x + y"
    )
    result, _ = check_port(PORT.replace("return x + self.norm(hidden)", wrong))
    assert result.faults[0].ms_source.code.startswith("rows ="), result
