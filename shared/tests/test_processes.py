import signal
import subprocess
import sys

import psutil
import pytest

from tierkit.system.processes import Job

COMMAND = """
import subprocess, sys, time
from tierkit.system import command_line
from tierkit.errors import InputError, NotCheckedError
from tierkit.system.processes import Job

def check(arguments):
    if sys.argv[1] != "wait":
        raise eval(sys.argv[1])("the cause")
    worker = "from tierkit.system.processes import *; exit_with_parent(); print(os.getpid()); signal.pause()"
    with Job([sys.executable, "-uc", worker]):
        time.sleep(300)

sys.exit(command_line.run_command(command_line.create_parser("check", ""), check, []))
"""


def has_ended(pid):
    try:
        _, alive = psutil.wait_procs([psutil.Process(pid)], timeout=0.5)
        return all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    except psutil.NoSuchProcess:
        return True


def test_a_job_takes_its_orphans_with_it():
    with Job(["sh", "-c", "setsid sleep 300 & echo $!"], stdout=subprocess.PIPE) as job:
        orphan = int(job.process.stdout.readline())
        job.process.wait()
        assert not has_ended(orphan)
    assert has_ended(orphan)


@pytest.mark.parametrize(
    ("signal_number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_worker(signal_number, code):
    def restore_sigint_handler():  # a background shell starts its children deaf to it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with Job(
        [sys.executable, "-c", COMMAND, "wait"], stdout=subprocess.PIPE, preexec_fn=restore_sigint_handler
    ) as job:
        worker = int(job.process.stdout.readline())
        job.process.send_signal(signal_number)
        assert job.process.wait() == code
        assert has_ended(worker)


def test_a_worker_ends_if_its_parent_died_while_it_was_starting():
    worker = (
        "from tierkit.system.processes import *; print('up'); input(); "
        "exit_with_parent(); print('left behind')"
    )
    parent = "import subprocess, sys; subprocess.Popen([sys.executable, '-uc', sys.argv[1]])"
    with Job([sys.executable, "-c", parent, worker], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.process.wait()
        assert job.process.communicate(b"\n")[0] == b"up\n"


@pytest.mark.parametrize(("error", "code"), [("InputError", 2), ("NotCheckedError", 3), ("KeyError", 3)])
def test_errors_become_exit_codes(error, code):
    completed = subprocess.run([sys.executable, "-c", COMMAND, error], capture_output=True, text=True)
    assert completed.returncode == code
    assert "the cause" in completed.stderr
    assert ("Traceback" in completed.stderr) == (error == "KeyError")
