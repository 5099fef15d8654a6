"""The two marker dialects of MindSpore's tests, and what they mean on a given machine. No pytest here."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tierkit.hardware.devices import Tier
from tierkit.system.suggestions import find_nearest

LEVELS = {f"level{index}": index for index in range(5)}
WHOLE_MACHINE = ("env_single", "allcards")
DEFAULT_DEVICE_COUNT = 8


@dataclass(frozen=True)
class Host:
    architecture: str  # x86 or arm
    system: str  # as sys.platform has it


@dataclass(frozen=True)
class Platform:
    """What a platform marker asks for; None admits anything."""

    tier: str
    architecture: str | None = None
    generations: tuple[str, ...] | None = None
    system: str | None = None

    def matches_machine(self, tier: Tier, host: Host) -> bool:
        return (
            self.tier == tier.name
            and self.architecture in (None, host.architecture)
            and self.system in (None, host.system)
            and (self.generations is None or tier.generation in self.generations)
        )

    def __str__(self) -> str:
        chips = " or ".join(self.generations or (self.tier,))
        return " on ".join(part for part in (chips, self.architecture, self.system) if part)


_910 = ("ascend910",)
_910B = ("ascend910b", "ascend910_93", "ascend950")  # the later chips have no markers of their own
PLATFORMS = {
    "platform_x86_cpu": Platform("cpu", "x86"),
    "platform_arm_cpu": Platform("cpu", "arm"),
    "platform_x86_gpu_training": Platform("gpu", "x86"),
    "platform_x86_gpu_inference": Platform("gpu", "x86"),
    "platform_x86_ascend_training": Platform("ascend", "x86", _910),
    "platform_arm_ascend_training": Platform("ascend", "arm", _910),
    "platform_x86_ascend910b_training": Platform("ascend", "x86", _910B),
    "platform_arm_ascend910b_training": Platform("ascend", "arm", _910B),
    "platform_x86_ascend310_inference": Platform("ascend", "x86", ("ascend310",)),
    "platform_arm_ascend310_inference": Platform("ascend", "arm", ("ascend310",)),
    "cpu_linux": Platform("cpu", system="linux"),
    "cpu_macos": Platform("cpu", system="darwin"),
    "cpu_windows": Platform("cpu", system="win32"),
    "platform_gpu": Platform("gpu"),
    "platform_ascend": Platform("ascend", generations=_910),
    "platform_ascend910b": Platform("ascend", generations=_910B),
    "platform_ascend310p": Platform("ascend", generations=("ascend310p",)),
}
HELP = {
    **{name: f"runs on {platform}" for name, platform in PLATFORMS.items()},
    **{name: f"selected by --level {index}" for name, index in LEVELS.items()},
    **dict.fromkeys(("env_onecard", "env_card", "onecard"), "needs one card"),
    **dict.fromkeys(WHOLE_MACHINE, f"runs alone, and needs `cards` cards (default {DEFAULT_DEVICE_COUNT})"),
    "env_cluster": "needs several machines",
    "dryrun": "can also run in MindSpore's simulation mode",
    "dryrun_only": "runs only in MindSpore's simulation mode",
    **dict.fromkeys(
        ("essential", "unessential", "mem_peak", "attr"), "a label that does not affect selection"
    ),
    "deadline": "deadline(seconds) is this test's time limit under --isolate",
}


@dataclass(frozen=True)
class Selection:
    """`problem` is set for a test that no tier or level can select."""

    selected: bool
    problem: str | None = None


def select_test(
    marks: Collection[str], tier: Tier | None, levels: Collection[int] | None, host: Host
) -> Selection:
    """Platforms are alternatives; levels match exactly. None for `tier` or `levels` admits any."""
    platforms = [PLATFORMS[name] for name in marks if name in PLATFORMS]
    test_levels = [LEVELS[name] for name in marks if name in LEVELS]
    fits_tier = tier is None or any(platform.matches_machine(tier, host) for platform in platforms)
    fits_level = levels is None or any(level in levels for level in test_levels)
    if fits_tier and fits_level:
        return Selection(True)
    problems = []
    if not fits_tier:
        problems += _describe_misspellings(marks, PLATFORMS) or (
            [] if platforms else ["has no platform marker"]
        )
    if not fits_level:
        problems += _describe_misspellings(marks, LEVELS) or ([] if test_levels else ["has no level marker"])
    return Selection(False, "; ".join(problems) or None)


def get_skip_reason(
    marks: Collection[str], tier: Tier, required_count: int, *, simulating: bool
) -> str | None:
    """Why a selected test cannot run on this machine, if it cannot."""
    if "env_cluster" in marks:
        return "needs several machines"
    if "dryrun_only" in marks and not simulating:
        return "runs only in simulation; set MS_SIMULATION_LEVEL"
    if tier.name != "cpu" and required_count > len(tier.cards):
        return f"needs {required_count} cards, and this machine shows {len(tier.cards)}"
    return None


def _describe_misspellings(marks: Iterable[str], family: Collection[str]) -> list[str]:
    suggestions = ((name, _find_intended_marker(name)) for name in sorted(marks) if name not in HELP)
    return [
        f"{name} is not a marker; did you mean {suggestion}?"
        for name, suggestion in suggestions
        if suggestion in family
    ]


def _find_intended_marker(name: str) -> str | None:
    """One that has all of the name's words, before one that is spelled alike: platform_cpu is no GPU."""
    words = set(name.lower().split("_"))
    longer_names = (known for known in PLATFORMS if len(words) > 1 and words <= set(known.split("_")))
    return next(longer_names, None) or find_nearest(name, HELP, cutoff=0.7)
