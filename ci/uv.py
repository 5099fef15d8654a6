"""Running uv with the user's pip settings, which uv does not read by itself."""

import ast
import functools
import os
import subprocess
from collections.abc import Mapping
from typing import Any

from ci.bootstrap import PYTHON, ROOT, TOOLS, bootstrap

_SECTIONS = ("global", "install", ":env:")  # the last that has a setting wins


class InstallError(Exception):
    pass


def translate_pip_settings(listing: str, environ: Mapping[str, str]) -> dict[str, str]:
    """uv's variables for the output of `pip config list`. One that the user has set for uv wins."""
    listed = {key: value for key, _, value in (line.partition("=") for line in listing.splitlines())}
    pip = {
        key.removeprefix(f"{section}."): ast.literal_eval(value).split()
        for section in _SECTIONS
        for key, value in listed.items()
        if key.startswith(f"{section}.")
    }
    variables = {
        "UV_INDEX_URL": " ".join(pip.get("index-url", [])),
        "UV_EXTRA_INDEX_URL": " ".join(pip.get("extra-index-url", [])),
        "UV_INDEX_STRATEGY": "unsafe-best-match" if pip.get("extra-index-url") else "",  # as pip does
        "UV_FIND_LINKS": ",".join(pip.get("find-links", [])),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", [])),
        "UV_HTTP_TIMEOUT": "".join(pip.get("timeout") or pip.get("default-timeout", [])).partition(".")[0],
        "UV_NO_INDEX": "1" if "".join(pip.get("no-index", [])).lower() in ("1", "true", "yes", "on") else "",
        "SSL_CERT_FILE": " ".join(pip.get("cert", [])),
        "ALL_PROXY": " ".join(pip.get("proxy", [])),
    }
    return {name: value for name, value in variables.items() if value and name not in environ}


@functools.cache
def _build_uv_environment() -> dict[str, str]:
    bootstrap(keep_python=True)
    listing = subprocess.check_output([PYTHON, "-m", "pip", "config", "list"], text=True)
    return {**os.environ, **translate_pip_settings(listing, os.environ)}


def run_uv(*arguments: Any, stdin: str = "") -> None:
    environment = _build_uv_environment()
    command: list[Any] = [TOOLS / "bin/uv", "--quiet", *arguments]
    if environment.get("UV_NO_INDEX") and arguments[0] in ("pip", "build"):
        command.append("--no-index")
    done = subprocess.run(command, input=stdin, stderr=subprocess.PIPE, text=True, env=environment, cwd=ROOT)
    if done.returncode:
        raise InstallError(done.stderr.strip() or f"uv {arguments[0]} {arguments[1]} failed")
