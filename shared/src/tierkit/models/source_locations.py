"""Locations in the user's source code, as opposed to a framework's, Python's or this project's."""

import functools
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

_PROJECT_PACKAGES = "tierkit|ms_pt_compare|ut_compile|st_fit"
# Decided by path alone: a supervisor imports no framework, and its worker may run under another Python.
_INTERNAL_FILE = re.compile(
    r"^<|^numpy/|/(site|dist)-packages/(mindspore|torch|numpy|_pytest|pluggy)/"
    rf"|/(src|site-packages|dist-packages)/({_PROJECT_PACKAGES})/(?!suite/)"
    r"|/lib(64)?/python[\d.]+/(?!site-packages|dist-packages)"
)
_P = ParamSpec("_P")
_T = TypeVar("_T")
_source_caches: list[Any] = []


@dataclass(frozen=True)
class SourceLocation:
    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def cache_source_data(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """`functools.cache` for what is read from source files, which `clear_source_caches` discards."""
    _source_caches.append(functools.cache(function))
    return _source_caches[-1]


def clear_source_caches() -> None:
    for function in _source_caches:
        function.cache_clear()


@cache_source_data
def get_location(file: str, line: int) -> SourceLocation:
    return SourceLocation(file, line, linecache.getline(file, line).strip())


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether the file is the user's or a model library's."""
    return not _INTERNAL_FILE.search(filename)


def is_installed_file(filename: str) -> bool:
    return "/site-packages/" in filename or "/dist-packages/" in filename


def get_user_code(function: Any) -> CodeType | None:
    """The code object under any decorators, or None if it is not in a user's file."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return code if code and is_user_file(code.co_filename) else None


def find_user_location(frames: Iterable[traceback.FrameSummary]) -> SourceLocation | None:
    """The innermost of `frames` that is in the user's code."""
    frame = next((frame for frame in reversed(list(frames)) if is_user_file(frame.filename)), None)
    return get_location(frame.filename, frame.lineno or 0) if frame else None


def find_error_location(error: BaseException) -> SourceLocation | None:
    return find_user_location(traceback.extract_tb(error.__traceback__))


def find_running_location() -> SourceLocation | None:
    """The innermost line of the user's code on the current stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return get_location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def format_location(location: SourceLocation | None) -> str:
    """A continuation line for an error message, or nothing."""
    return f"\n  at {location}: {location.code}" if location else ""


def describe_error(error: BaseException) -> str:
    """The error's type and first paragraph, then the user's file, line and code."""
    if isinstance(error, SyntaxError) and error.filename:
        location = SourceLocation(error.filename, error.lineno or 0, (error.text or "").strip())
        return f"SyntaxError: {error.msg}{format_location(location)}"
    paragraph = str(error).strip().split("\n\n")[0]
    return f"{type(error).__name__}: {paragraph}{format_location(find_error_location(error))}"
