"""A short way to mark a suite's tests."""

from collections.abc import Callable
from typing import Any, TypeVar

import pytest

from tierkit.hardware.devices import TIERS

_Test = TypeVar("_Test", bound=Callable[..., Any])
_PLATFORMS = {
    "cpu": ("cpu_linux",),
    "gpu": ("platform_gpu",),
    "ascend": ("platform_ascend", "platform_ascend910b"),
}


def build_marks(*tiers: str, level: int, cards: int = 1) -> list[pytest.MarkDecorator]:
    """The markers for these tiers (default: all), for `pytestmark` or `pytest.param(marks=...)`.

    More than one card makes a whole-machine test, which runs alone on CPU too.
    """
    names = [name for tier in tiers or TIERS for name in _PLATFORMS[tier]]
    environment = pytest.mark.env_single(cards=cards) if cards > 1 else pytest.mark.env_onecard
    return [*(getattr(pytest.mark, name) for name in (*names, f"level{level}")), environment]


def runs_on(*tiers: str, level: int, cards: int = 1) -> Callable[[_Test], _Test]:
    """`build_marks` as a decorator."""

    def apply_marks(test: _Test) -> _Test:
        for mark in build_marks(*tiers, level=level, cards=cards):
            test = mark(test)
        return test

    return apply_marks
