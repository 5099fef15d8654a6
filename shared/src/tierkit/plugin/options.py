"""The plugin's command-line options, and the tier that they lead to."""

import importlib.util
from pathlib import Path

import pytest

from tierkit.hardware.devices import TIERS, Tier, detect_tier
from tierkit.hardware.tiers import choose_tier
from tierkit.system.command_line import parse_levels, parse_positive_float

TIER_KEY = pytest.StashKey[Tier]()


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("tierkit", "hardware tiers and levels").addoption
    add("--tier", type=str.lower, choices=(*TIERS, "auto"), help="run the tests marked for this hardware")
    add("--level", type=parse_levels, help="run the tests of exactly these levels: 0, or 0,1")
    add("--isolate", action="store_true", help="run each test in a process of its own")
    add(
        "--deadline", type=parse_positive_float, default=600, metavar="SECONDS",
        help="under --isolate, fail a test that takes longer (default: 600)",
    )  # fmt: skip
    add(
        "--baseline", type=_parse_absolute_path, dest="tierkit_baseline", metavar="FILE",
        help="gate each recorded metric against this metrics file",
    )  # fmt: skip
    add(
        "--results", type=_parse_absolute_path, dest="tierkit_results", metavar="DIRECTORY",
        help="store the run here (default with --tier or --level: a new directory in results/)",
    )  # fmt: skip
    add("--no-results", action="store_true", dest="tierkit_no_results", help="do not store the run")


def get_run_tier(config: pytest.Config) -> Tier:
    """The tier of this run, found once. Without --tier it is the best that the installed framework opens."""
    if TIER_KEY not in config.stash:
        chosen_by_controller = getattr(config, "workerinput", {}).get("tierkit_tier")
        name = chosen_by_controller or config.getoption("tier") or "auto"
        if name == "auto":
            tier = choose_tier("auto", "mindspore" if importlib.util.find_spec("mindspore") else "tensorflow")
        elif not (tier := detect_tier(name)).is_present:
            raise pytest.UsageError(f"--tier {name}: {tier.reason}")
        config.stash[TIER_KEY] = tier
    return config.stash[TIER_KEY]


def _parse_absolute_path(text: str) -> Path:
    return Path(text).expanduser().absolute()
