"""Choosing the tier to run on: one that is present, and that the framework can really open."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace

from tierkit.errors import InputError, NotCheckedError
from tierkit.hardware.devices import TIERS, Tier, detect_tier
from tierkit.system.importing import build_module_command
from tierkit.system.suggestions import format_suggestion

FRAMEWORK_TIERS = {"mindspore": TIERS, "tensorflow": ("gpu", "cpu")}
TIER_VARIABLE = "TIERKIT_TIER"
"""What "auto" means. pytest's --tier sets it for the checks that a test starts."""
_PROBE_TIMEOUT_SECONDS = 300  # opening an Ascend card compiles kernels


def choose_tier(
    requested: str = "auto",
    framework: str = "mindspore",
    get_interpreter: Callable[[str], str] | None = None,
    device_id: int | None = None,
) -> Tier:
    """The requested tier, which never falls back, or for "auto" the best that `framework` can open.

    The result's `reason` says why. The framework is tried in a child process, and only where there are
    cards; `get_interpreter(tier)` gives that child's interpreter if it is not this one.
    """
    requested = requested.strip().lower()
    if requested == "auto":
        requested = os.environ.get(TIER_VARIABLE, requested)
    if requested != "auto" and requested not in TIERS:
        raise InputError(f"unknown tier {requested!r}{format_suggestion(requested, TIERS)}")
    if requested not in ("auto", *FRAMEWORK_TIERS[framework]):
        raise NotCheckedError(f"{framework} does not run on {requested}")
    failures: list[str] = []
    for name in FRAMEWORK_TIERS[framework] if requested == "auto" else (requested,):
        tier = replace(detect_tier(name), requested_id=device_id)
        if name == "cpu":
            return replace(tier, reason="; ".join(failures) or "requested by name")
        if not tier.is_present:
            failures.append(f"no {name}: {tier.reason}")
        elif failure := _try_open_device(
            tier, framework, get_interpreter(name) if get_interpreter else sys.executable
        ):
            failures.append(
                f"no {name}: {tier.reason}, but {framework} cannot open device {tier.device_id}: {failure}"
            )
        else:
            return replace(tier, reason="; ".join([*failures, f"{tier.reason}, and {framework} opened it"]))
    raise NotCheckedError(failures[0])


def _try_open_device(tier: Tier, framework: str, python: str) -> str | None:
    command = build_module_command(
        "tierkit.hardware.probe", framework, tier.name, tier.device_id, python=python
    )
    try:
        completed = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"timed out after {_PROBE_TIMEOUT_SECONDS} s"
    if completed.returncode == 0:
        return None
    last_error_line = completed.stderr.strip().rpartition("\n")[2]
    return last_error_line if last_error_line and completed.returncode > 0 else "it crashed"
