"""Detection of accelerator devices from npu-smi, nvidia-smi and the visible-device variables.

It needs only the standard library: nox calls it before anything is installed.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

TIERS = ("ascend", "gpu", "cpu")  # best first
_SMI_TIMEOUT_SECONDS = 20
_UNUSABLE_HEALTH = {"alarm", "critical", "unknown"}
_GENERATIONS = {  # a plain "910B" is a first-generation chip, and a bare "Ascend910" is an A3
    r"910(A|B|ProA|ProB|PremiumA)": "ascend910",
    r"910B\d.*": "ascend910b",
    r"910(_93.*)?": "ascend910_93",
    r"950.*": "ascend950",
    r"310P.*": "ascend310p",
    r"310": "ascend310",
}


@dataclass(frozen=True)
class Device:
    device_id: int
    """The index among the visible devices, as a framework counts them."""
    name: str


@dataclass(frozen=True)
class Tier:
    """One kind of hardware as found on this machine. `reason` says what was found, or what is missing."""

    name: str
    cards: tuple[Device, ...] = ()
    reason: str = ""
    requested_id: int | None = None

    @property
    def is_present(self) -> bool:
        return self.name == "cpu" or bool(self.cards)

    @property
    def generation(self) -> str | None:
        return get_ascend_generation(self.cards[0].name) if self.name == "ascend" and self.cards else None

    @property
    def device_id(self) -> int:
        """The requested device; else DEVICE_ID, which tierkit sets for each xdist worker; else the first."""
        if self.requested_id is not None:
            return self.requested_id
        configured_id = os.environ.get("DEVICE_ID", "").strip()
        return (
            int(configured_id) if configured_id.isdecimal() else self.cards[0].device_id if self.cards else 0
        )


class NoDeviceError(Exception):
    pass


def detect_tier(name: str) -> Tier:
    if name == "cpu":
        return Tier("cpu", reason="the CPU is always present")
    try:
        cards = _list_ascend_devices() if name == "ascend" else _list_nvidia_devices()
    except NoDeviceError as missing:
        return Tier(name, reason=str(missing))
    return Tier(name, cards, f"found {len(cards)} x {cards[0].name}")


def get_ascend_generation(chip: str) -> str | None:
    short = chip.removeprefix("Ascend")
    return next((name for pattern, name in _GENERATIONS.items() if re.fullmatch(pattern, short)), None)


def parse_npu_smi(text: str) -> list[tuple[str, str]]:
    """The name and health of each chip in `npu-smi info`, in the order of their logical ids."""
    chips = text.partition("Process id")[0]
    # Of a chip's rows only the first has a word, not a bus id, after the name, which may have its own cell.
    return re.findall(r"^\|\s*\d+[\s|]+(\S+)\s*\|\s*([A-Za-z]+)\s*\|", chips, re.MULTILINE)


def _list_ascend_devices() -> tuple[Device, ...]:
    chips = parse_npu_smi(run_smi("npu-smi", "info"))
    if not chips:
        raise NoDeviceError("npu-smi lists no chip")
    setting = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if setting is not None:
        chips = [chips[index] for index in _parse_ascend_visible_devices(setting, len(chips))]
        if not chips:
            raise NoDeviceError(f"ASCEND_RT_VISIBLE_DEVICES={setting!r} leaves no chip visible")
    cards = tuple(
        Device(index, name)
        for index, (name, health) in enumerate(chips)
        if health.lower() not in _UNUSABLE_HEALTH
    )
    if not cards:
        raise NoDeviceError(f"npu-smi lists no healthy chip (the first is {chips[0][1]})")
    return cards


def _parse_ascend_visible_devices(setting: str, count: int) -> list[int]:
    """The runtime reads ascending ids, and stops at the first stray character or invalid id."""
    visible: list[int] = []
    for word in re.split(r"[^\d,]", setting)[0].split(","):
        if not word or int(word) >= count:
            break
        if visible and int(word) <= visible[-1]:
            raise NoDeviceError(f"ASCEND_RT_VISIBLE_DEVICES={setting!r} is not in ascending order")
        visible.append(int(word))
    return visible


def _list_nvidia_devices() -> tuple[Device, ...]:
    listing = run_smi("nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader")
    rows = re.findall(r"^(\d+),\s*(\S+),\s*(.+?)\s*$", listing, re.MULTILINE)
    if not rows:
        raise NoDeviceError("nvidia-smi lists no card")
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return tuple(Device(int(index), name) for index, _, name in rows)
    cards: list[Device] = []
    for word in (part.strip() for part in setting.split(",")):
        names = [name for index, uuid, name in rows if word == index or (word[4:] and uuid.startswith(word))]
        if word.startswith("MIG-"):
            names = ["MIG instance"]
        if len(names) != 1:  # CUDA ignores an invalid entry and all that follow it
            break
        cards.append(Device(len(cards), names[0]))
    if not cards:
        raise NoDeviceError(f"CUDA_VISIBLE_DEVICES={setting!r} leaves no card visible")
    return tuple(cards)


def run_smi(program: str, *arguments: str) -> str:
    if not shutil.which(program):
        raise NoDeviceError(f"{program} is not on PATH")
    try:
        completed = subprocess.run(
            [program, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SMI_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise NoDeviceError(f"{program} timed out after {_SMI_TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise NoDeviceError(f"{program} cannot be run: {error.strerror}") from None
    if completed.returncode:
        message = (completed.stderr.strip() or completed.stdout.strip()).partition("\n")[0]
        raise NoDeviceError(f"{program} failed: {message}")
    return completed.stdout
