"""The framework releases that the packages have been run on. Others are allowed, and get a line that
says so."""

import re

_TENSORFLOW_RANGE = ((2, 16), (2, 22))
TESTED_RANGES = {
    "mindspore": ((2, 7), (2, 10)),
    "torch": ((2, 1), (2, 16)),
    "tensorflow": _TENSORFLOW_RANGE,
    "tensorflow-cpu": _TENSORFLOW_RANGE,
}


def describe_untested_release(name: str, version: str) -> str | None:
    if name not in TESTED_RANGES:
        return None
    oldest, newest = TESTED_RANGES[name]
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        return None
    tested = "{}.{} to {}.{}".format(*oldest, *newest)
    return f"{name} {version} is untested: these checks have been run on {tested}."
