"""A run on a stub of CANN, where no kernel computes a value.

A test fails there if MindSpore rejects something: in construction, compilation, kernel selection or dispatch.
Any other test is skipped, whatever its assertions on values say, so nothing passes.
"""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import pytest

from tierkit import mindspore_setup
from tierkit.errors import NotCheckedError
from tierkit.reporting.runs import DRY_RUN_REASON


class DryRunPlugin:
    def __init__(self) -> None:
        self._errors: list[str] = []

    @pytest.fixture(autouse=True)
    def _record_framework_errors(self) -> Iterator[None]:
        """The checks catch MindSpore's errors, and report them in an assertion as they do a wrong value."""
        from tierkit.mindspore_support import private_api

        entry_points = (
            (mindspore_setup.start_mindspore().nn.Cell, "__call__"),
            (type(private_api.pynative_executor), "sync"),
        )
        self._errors.clear()
        with ExitStack() as stack:
            for owner, name in entry_points:
                stack.enter_context(mock.patch.object(owner, name, self._wrap_function(getattr(owner, name))))
            yield

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call_function(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self._errors.append(f"{type(error).__name__}: {error}")
                raise

        return call_function

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when != "call" or report.skipped:
            return report
        if report.failed and self._errors:
            report.sections.append(("MindSpore's first error", self._errors[0]))
        elif report.passed or (
            call.excinfo and call.excinfo.errisinstance((AssertionError, NotCheckedError))
        ):
            report.outcome, report.longrepr = (
                "skipped",
                (str(item.path), item.location[1] or 0, DRY_RUN_REASON),
            )
        return report
