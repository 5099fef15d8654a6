"""The values of a profile, with the type and range of each."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

JOBS = ("momentum", "thor")


def _to_text(value: Any) -> str:
    """Values come from TOML or from a flag. As text, `true` is no number and `1` is no boolean."""
    return str(value).strip()


def _parse_path(value: Any) -> Any:
    return _to_text(value) if isinstance(value, str | os.PathLike) else value


def _split_list(value: Any) -> list[str]:
    return re.split(r"\s*,\s*", str(value).strip("[](), "))


def _parse_limit(value: Any, default_comparison: str) -> tuple[str, str] | None:
    text = _to_text(value).lower()
    if text in ("off", "false"):
        return None
    number = text.lstrip("<>=")
    return text.removesuffix(number) or default_comparison, number


def _parse_number(value: Any) -> float:
    return float(_to_text(value))  # pydantic alone would refuse "1e3" as an integer


def _describe(description: str, **constraints: Any) -> Any:
    """`description` completes "NAME must be ..." in an error message."""
    return Field(description=description, **constraints)


def _limit_integer(minimum: int, maximum: int) -> Any:
    return _describe(f"an integer from {minimum} to {maximum}", ge=minimum, le=maximum)


_NUMBER = BeforeValidator(_parse_number)
_LOWERCASE = BeforeValidator(lambda value: _to_text(value).lower())
Integer = Annotated[int, _NUMBER]
Real = Annotated[float, _NUMBER]
Count = Annotated[Integer, _limit_integer(1, 10**7)]
CountOrZero = Annotated[Integer, _limit_integer(0, 10**9)]
Positive = Annotated[Real, _describe("a number above 0", gt=0)]
NonNegative = Annotated[Real, _describe("a number of at least 0", ge=0)]
Fraction = Annotated[Real, _describe("a number from 0 to 1", ge=0, le=1)]
Boolean = Annotated[
    bool,
    BeforeValidator(lambda value: {"true": True, "false": False}.get(_to_text(value).lower())),
    _describe("true or false"),
]
LowerLimit = Annotated[
    tuple[Literal[">=", ">"], NonNegative] | None,
    BeforeValidator(lambda value: _parse_limit(value, ">=")),
    _describe('a number, a limit such as ">= 0.5", or "off"'),
]
UpperLimit = Annotated[
    tuple[Literal["<", "<="], NonNegative] | None,
    BeforeValidator(lambda value: _parse_limit(value, "<")),
    _describe('a number, a limit such as "< 0.5", or "off"'),
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class RunSettings(Section):
    ranks: Annotated[Integer, _limit_integer(1, 1024)]
    seed: Annotated[Integer, _limit_integer(0, 2**31 - 1)]
    loop: Annotated[Literal["steps", "model"], _LOWERCASE, _describe("steps or model")]
    amp: Annotated[
        Literal["O0", "O2", "O3"],
        BeforeValidator(lambda value: _to_text(value).upper()),
        _describe("O0 or O2 or O3"),
    ]
    warm_up_steps: Count
    warm_up_epochs: CountOrZero
    evaluate_every: CountOrZero
    stop_at_accuracy: Fraction
    check_first_step: Boolean
    timeout: Positive
    stall_timeout: Positive
    pin_cores: Boolean
    gather_thin_layers: Boolean
    fuse_below: CountOrZero
    backend: Annotated[Literal["kernel", "default"], _LOWERCASE, _describe("kernel or default")] = "kernel"


class DataSettings(Section):
    path: Annotated[str, BeforeValidator(_parse_path), _describe("a path in quotes")]
    batch: Annotated[Integer, _limit_integer(2, 4096)]  # BatchNorm needs two samples
    image_size: Annotated[Integer, _limit_integer(8, 1024)]
    augment: Boolean
    label_smoothing: Fraction
    workers: Count


class NetSettings(Section):
    blocks: Annotated[
        tuple[Annotated[int, Field(ge=1, le=64)], ...],
        BeforeValidator(_split_list),
        _describe("one to four numbers of blocks from 1 to 64, such as [3, 4, 6, 3]", max_length=4),
    ]
    width: Annotated[Integer, _limit_integer(1, 512)]
    classes: Annotated[Integer, _limit_integer(0, 100_000)]
    convolutions: Annotated[Literal["matmul", "native"], _LOWERCASE, _describe("matmul or native")]
    last_gamma: NonNegative
    norm_momentum: Fraction
    path: Annotated[
        str, BeforeValidator(_parse_path), _describe('a net such as "file.py:Name", in quotes')
    ] = ""
    args: Annotated[str, BeforeValidator(_parse_path), _describe("constructor arguments in quotes")] = ""


class Gates(Section):
    accuracy: LowerLimit
    loss: UpperLimit
    step_time: UpperLimit


class Training(Section):
    steps: Count
    epochs: Annotated[Integer, _limit_integer(0, 1000)]
    rate: NonNegative
    ramp_steps: CountOrZero
    decay: Annotated[
        Literal["constant", "cosine", "polynomial"], _LOWERCASE, _describe("constant or cosine or polynomial")
    ]
    decay_epochs: NonNegative
    decay_power: Positive
    momentum: Fraction
    nesterov: Boolean
    weight_decay: NonNegative
    loss_scale: Positive
    gates: Gates


class Momentum(Training):
    lars_coefficient: NonNegative
    lars_epsilon: Positive


class Thor(Training):
    damping: Positive
    damping_decay: Annotated[Real, _describe("a number above 0 and at most 1", gt=0, le=1)]
    block: Count
    interval: Count
    interval_growth: Annotated[Real, _describe("a number of at least 1", ge=1)]
    refresh_above: NonNegative
    freeze_below: NonNegative


class Profile(Section):
    run: RunSettings
    data: DataSettings
    net: NetSettings
    momentum: Momentum
    thor: Thor

    def get_training(self, job: str) -> Training:
        return self.thor if job == "thor" else self.momentum
