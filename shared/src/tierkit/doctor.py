"""A snapshot of the machine, and the known traps in it.

It holds no secrets: no process's arguments, and only the environment variables listed here.
"""

import contextlib
import importlib.metadata
import os
import platform
import re
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from tierkit.hardware import toolkits
from tierkit.hardware.devices import detect_tier
from tierkit.mindspore_setup import ISA_VARIABLES, find_numpy_conflict
from tierkit.releases import describe_untested_release

VARIABLES = (
    *("ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "ASCEND_AICPU_PATH", "ASCEND_RT_VISIBLE_DEVICES"),
    *("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "DEVICE_ID", "DEVICE_TARGET", "RANK_ID", "RANK_SIZE"),
    *("OMP_NUM_THREADS", "GLOG_v", *ISA_VARIABLES),
)
_LIBRARIES = ("mindspore", "torch", "tensorflow", "tensorflow-cpu", "keras", "numpy", "pytest", "tierkit")
_SAMPLE_SECONDS = 0.1
_MAX_LISTED_PROCESS_COUNT = 5
GIB = 2**30


def collect_machine_info() -> dict[str, Any]:
    """The machine as plain data. It imports no framework, and takes about 0.2 s."""
    python_processes = [
        process
        for process in psutil.process_iter(["name", "cpu_percent"])  # the first reading starts the count
        if re.search(r"python|pytest", process.info["name"] or "") and process.pid != os.getpid()
    ]
    psutil.cpu_times_percent()
    io_before, start = psutil.disk_io_counters(), time.monotonic()
    busy = psutil.cpu_percent(_SAMPLE_SECONDS)
    times, io_after, elapsed = psutil.cpu_times_percent(), psutil.disk_io_counters(), time.monotonic() - start
    memory, disk = psutil.virtual_memory(), psutil.disk_usage(".")
    cpuinfo = Path("/proc/cpuinfo").read_text() if psutil.LINUX else ""
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    machine: dict[str, Any] = {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "cpu": {
            "model": model[1] if model else platform.machine(),
            "architecture": platform.machine(),
            "cores": len(os.sched_getaffinity(0)) if psutil.LINUX else psutil.cpu_count(),
            "avx512": "avx512f" in cpuinfo,
            "busy_percent": busy,
            "io_wait_percent": getattr(times, "iowait", None),
        },
        "load": [round(load, 2) for load in psutil.getloadavg()],
        "memory": {"total": memory.total, "available": memory.available},
        "disk": {"total": disk.total, "free": disk.free},
        "io": {
            f"{name}_per_second": round((getattr(io_after, name, 0) - getattr(io_before, name, 0)) / elapsed)
            for name in ("read_bytes", "write_bytes")
        },
        "busiest_python_processes": _list_busiest_processes(python_processes),
        "devices": {name: asdict(detect_tier(name)) for name in ("ascend", "gpu")},
        "versions": _collect_versions(),
        "toolkits": toolkits.collect_versions(),
        "environment": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
    untested = [line for item in machine["versions"].items() if (line := describe_untested_release(*item))]
    return {**machine, "traps": [*find_known_issues(machine), *untested], "untested": untested}


def find_known_issues(machine: dict[str, Any]) -> list[str]:
    """What in a snapshot is known to give failures or misleading measurements, and what to do about it."""
    versions, variables, cpu = machine["versions"], machine["environment"], machine["cpu"]
    has_mindspore = "mindspore" in versions
    isa = next((variables[name] for name in ISA_VARIABLES if name in variables), None)
    checks = {
        "With AVX-512, MindSpore's convolutions are up to 40 times slower. These packages set "
        "ONEDNN_MAX_CPU_ISA=AVX2 unless you have set it; set it for your own MindSpore programs too.": (
            has_mindspore and cpu["avx512"] and (isa or "").upper() != "AVX2"
        ),
        "There are Ascend cards, but ASCEND_OPP_PATH is not set: source the CANN toolkit's set_env.sh.": (
            machine["devices"]["ascend"]["cards"] and "ASCEND_OPP_PATH" not in variables
        ),
        "The load is above the number of cores, so timings will be slow and noisy.": (
            machine["load"][0] > cpu["cores"]
        ),
        "Under 8 GiB of memory is free, and four ResNet-50 ranks need about that.": (
            machine["memory"]["available"] < 8 * GIB
        ),
        "Under 5 GiB of disk is free here, and a framework's environment needs about 3.": (
            machine["disk"]["free"] < 5 * GIB
        ),
    }
    numpy = find_numpy_conflict(versions["mindspore"], versions["numpy"]) if has_mindspore else None
    problems = [
        toolkits.find_problem(tier, machine.get("toolkits", {}), toolkits.find_mindspore_directory())
        for tier in ("ascend", "gpu")
        if has_mindspore and machine["devices"][tier]["cards"]
    ]
    return [*filter(None, [numpy, *problems]), *(issue for issue, is_present in checks.items() if is_present)]


def describe_machine(machine: dict[str, Any]) -> list[tuple[str, str]]:
    """A snapshot as labelled lines, for the terminal and the report."""
    cpu, memory, disk, io = (machine[key] for key in ("cpu", "memory", "disk", "io"))
    processes = (
        f"{process['name']} ({process['pid']}) {process['cpu_percent']:.0f}% CPU, "
        f"{process['rss'] / GIB:.1f} GiB"
        for process in machine["busiest_python_processes"]
    )
    return [
        ("Host", f"{machine['host']}, {machine['system']}, Python {machine['python']}"),
        (
            "CPU",
            f"{cpu['cores']} cores of {cpu['model']} ({cpu['architecture']}), {cpu['busy_percent']}% busy",
        ),
        ("Load", ", ".join(map(str, machine["load"]))),
        ("Memory", f"{memory['available'] / GIB:.1f} of {memory['total'] / GIB:.1f} GiB free"),
        ("Disk", f"{disk['free'] / GIB:.1f} of {disk['total'] / GIB:.1f} GiB free"),
        ("I/O", ", ".join(f"{name.split('_')[0]} {rate / 2**20:.1f} MiB/s" for name, rate in io.items())),
        ("Busiest Pythons", "\n".join(processes) or "none"),
        ("Ascend", machine["devices"]["ascend"]["reason"]),
        ("GPU", machine["devices"]["gpu"]["reason"]),
        ("Toolkits", ", ".join(map(" ".join, machine.get("toolkits", {}).items())) or "none"),
        ("Versions", ", ".join(f"{name} {version}" for name, version in machine["versions"].items())),
        (
            "Variables",
            "\n".join(f"{name}={value}" for name, value in machine["environment"].items()) or "none",
        ),
        ("Known issues", "\n".join(machine["traps"]) or "none"),
    ]


def _list_busiest_processes(processes: list[psutil.Process]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            rows.append({**process.as_dict(["pid", "name", "cpu_percent"]), "rss": process.memory_info().rss})
    return sorted(rows, key=lambda row: (row["cpu_percent"], row["rss"]), reverse=True)[
        :_MAX_LISTED_PROCESS_COUNT
    ]


def _collect_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
