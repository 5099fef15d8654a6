"""The reference as the core sees it: a source of keyed items, live or recorded.

Nothing that the reference computes depends on the target. So a recording, which holds the response to every
request, gives the same findings as a live run.
"""

from collections.abc import Callable, Collection, Iterator
from enum import Enum
from typing import Any, Protocol

from ms_pt_compare.protocols.channel import Channel
from tierkit.errors import InputError, NotCheckedError

EmitItem = Callable[[str, Any], None]
KeyFilter = Callable[[str], bool]
Items = Iterator[tuple[str, Any]]
_END_KEY = "\0end"


class RequestType(str, Enum):
    """The values are keys of the recording format. Each comment lists the keys of the response."""

    TRACE = "survey"  # trace, samples, about, input/N, nan-input/N
    TRAINING_TRACE = "train-survey"  # the same
    WEIGHTS = "weights"  # the weights' names
    VALUES = "values"  # node indices
    TRAINING_VALUES = (
        "train-values"  # node indices, gN (its gradient), weight-gradients/NAME, statistics/NAME
    )
    PROBES = "probes"  # CALL/N
    FLOAT16 = "float16"  # calls, samples, output/N; or failed
    BFLOAT16 = "bfloat16"  # the same
    STEPS = "steps"  # defined, loss/..., optimizer, gradients/STEP/NAME, step/STEP, weights/NAME
    SCENARIOS = "scenarios"  # see scenario_items
    COVERAGE = "coverage"  # input/LAYER, output/LAYER, unreached, unexecuted-lines
    RANDOM_SITES = "random-sites"  # input/N, sites, inline; or failed
    DECODE_STEP = "decode-step"  # ids, output; empty for a model without a cache
    ROUNDING = "rounding"  # errors


class Reference(Protocol):
    def request_items(
        self, request_type: RequestType, keys: Collection[str] | None = None, scenario_index: int = 0
    ) -> Items:
        """All items, or those whose key, or its part before the first slash, is in `keys`."""

    def has_response(self, request_type: RequestType, scenario_index: int = 0) -> bool: ...


class ReferenceProvider(Protocol):
    def handle_request(
        self, request_type: RequestType, is_requested: KeyFilter, emit: EmitItem, scenario_index: int = 0
    ) -> None: ...

    def list_recordable_scenarios(self) -> list[int]:
        """The scenarios whose intermediate tensors are small enough to record."""


def create_key_filter(keys: Collection[str] | None) -> KeyFilter:
    return (lambda _: True) if keys is None else set(keys).__contains__


class LiveReference:
    def __init__(self, channel: Channel):
        self._channel = channel
        self._response: Items = iter(())

    def request_items(
        self, request_type: RequestType, keys: Collection[str] | None = None, scenario_index: int = 0
    ) -> Items:
        self._drain_response()
        self._channel.send_message(request_type.value, [None if keys is None else list(keys), scenario_index])
        self._response = self._receive_response()
        return self._response

    def has_response(self, request_type: RequestType, scenario_index: int = 0) -> bool:
        return True

    def release_model(self) -> None:
        """The other end stops serving its present model, and builds the next."""
        self._drain_response()
        self._channel.send_message(_END_KEY)

    def _drain_response(self) -> None:
        for _ in self._response:
            pass

    def _receive_response(self) -> Items:
        try:
            while (item := self._channel.receive_message())[0] != _END_KEY:
                yield item
        except (InputError, NotCheckedError):
            self._channel.receive_message()  # the response's end
            raise


def serve_requests(channel: Channel, provider: ReferenceProvider) -> None:
    """Respond to a `LiveReference` until it releases the model or closes the channel."""
    while (message := channel.receive_message())[0] != _END_KEY:
        request_type, (keys, scenario_index) = message
        with channel.send_errors():
            provider.handle_request(
                RequestType(request_type), create_key_filter(keys), channel.send_message, scenario_index
            )
        channel.send_message(_END_KEY)
