"""The versions of CANN, CUDA and the drivers, and whether MindSpore can use them. Standard library only."""

import importlib.util
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tierkit.hardware.devices import NoDeviceError, run_smi

# What MindSpore 2.10 declares. An installed release's own lists take precedence.
_DEFAULT_VERSIONS = {"ascend": ["8.5", "9.0", "9.1"], "gpu": ["11.1", "11.6"]}
_CHECKER_CLASSES = {"ascend": "AscendEnvChecker", "gpu": "GPUEnvChecker"}


def collect_versions() -> dict[str, str]:
    """Only what is found."""
    cann_files = ("compiler/version.info", "version.info", "*/ascend_toolkit_install.info")
    cuda_files = ("version.json", "version.txt")
    versions = {
        "CANN": _search_files("ASCEND_HOME_PATH", cann_files, r"(?im)^version=(\S+)"),
        "Ascend driver": _search_output(("npu-smi", "info"), r"Version:\s*(\S+)"),
        "CUDA": _search_files("CUDA_HOME", cuda_files, r'(?:"version"\s*:\s*"|CUDA Version )([\d.]+)'),
        "NVIDIA driver": _search_output(
            ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"), r"^(\d+\.[\d.]+)"
        ),
    }
    return {name: version for name, version in versions.items() if version}


def find_mindspore_directory() -> Path | None:
    spec = importlib.util.find_spec("mindspore")
    return Path(spec.origin).parent if spec and spec.origin else None


def find_problem(
    tier: str, versions: Mapping[str, str], mindspore_directory: Path | None = None
) -> str | None:
    """Why MindSpore cannot use this machine's devices of `tier`, and what to install."""
    supported = _list_supported_versions(tier, mindspore_directory)
    listing = " or ".join(supported)
    if tier == "ascend":
        if "CANN" not in versions:
            return (
                f"MindSpore needs CANN {listing}, and ASCEND_HOME_PATH shows none: "
                "install it, and source its set_env.sh."
            )
        if ".".join(versions["CANN"].split(".")[:2]) not in supported:
            return f"CANN {versions['CANN']} does not suit this MindSpore: install CANN {listing}."
        return None
    if versions.get("CUDA", "").partition(".")[0] in {version.partition(".")[0] for version in supported}:
        return None
    found = f"CUDA_HOME has CUDA {versions['CUDA']}" if "CUDA" in versions else "CUDA_HOME names no CUDA"
    return (
        f"MindSpore cannot use this GPU, because {found}: "
        f"install CUDA {listing} with cuDNN 8, and set CUDA_HOME."
    )


def _list_supported_versions(tier: str, mindspore_directory: Path | None) -> list[str]:
    """MindSpore's start-up check has the list. Its source is read, since importing it takes seconds."""
    with suppress(OSError):
        source = (
            (mindspore_directory / "run_check/_check_version.py").read_text() if mindspore_directory else ""
        )
        if match := re.search(rf"(?s)class {_CHECKER_CLASSES[tier]}.*?self\.version = \[(.*?)\]", source):
            return [
                version for version in re.findall(r"\d+\.\d+", match[1]) if version != "10.1"
            ]  # no wheel has it
    return _DEFAULT_VERSIONS[tier]


def _search_files(variable: str, patterns: tuple[str, ...], pattern: str) -> str | None:
    directory = os.environ.get(variable)
    for path in (path for name in patterns if directory for path in sorted(Path(directory).glob(name))):
        with suppress(OSError):
            if match := re.search(pattern, path.read_text(errors="replace")):
                return match[1]
    return None


def _search_output(command: tuple[str, ...], pattern: str) -> str | None:
    with suppress(NoDeviceError):
        if match := re.search(pattern, run_smi(*command)):
            return match[1]
    return None
