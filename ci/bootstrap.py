"""Install nox and uv into .tools/. It must start on any Python 3, to say which one is needed."""

import fcntl
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
PYTHON = TOOLS / "bin" / "python"
_PINS = ROOT / "ci" / "pins" / "bootstrap.txt"
PYTHON_VERSIONS = (10, 12)
"""The minor versions for which the pinned frameworks have wheels."""


def check_python() -> None:
    oldest, newest = PYTHON_VERSIONS
    if not oldest <= sys.version_info[1] <= newest:
        sys.exit(
            f"This is Python 3.{sys.version_info[1]}. MindSpore and these packages need Python 3.{oldest} "
            f"to 3.{newest}: run, for example, `make tools PYTHON=python3.{newest}`."
        )


def bootstrap(*, keep_python: bool = False) -> None:
    """Build .tools/ unless it is up to date. With `keep_python`, one built by another Python will do."""
    stamp = TOOLS / "stamp"
    expected = f"{ROOT}\n{_PINS.read_text()}"
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        built = stamp.read_text() if stamp.exists() and PYTHON.exists() else ""
        if built == expected + sys.version or (keep_python and built.startswith(expected)):
            return
        check_python()
        print("Installing nox and uv into .tools/", flush=True)
        venv.create(TOOLS, clear=True, symlinks=True, with_pip=True)
        install = [str(PYTHON), "-m", "pip", "install", "-qq", "--no-deps", "-r", str(_PINS)]
        if subprocess.call(install):
            sys.exit("pip could not install nox and uv (see above); check the network and pip's settings.")
        stamp.write_text(expected + sys.version)


if __name__ == "__main__":
    bootstrap(keep_python="--keep-python" in sys.argv)
