"""The exit codes of the checking commands, and the errors that lead to them."""

from enum import IntEnum


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    NOT_CHECKED = 3


def get_exit_code(*, has_failure: bool, is_complete: bool) -> ExitCode:
    """The verdict of every command: a failure outweighs what was not checked, which outweighs a pass."""
    if has_failure:
        return ExitCode.FAILED
    return ExitCode.PASSED if is_complete else ExitCode.NOT_CHECKED


class InputError(ValueError):
    """An argument or a file of the user's is wrong. The message names the cause."""


class NotCheckedError(RuntimeError):
    """The check could not be made: no device, no kernel, a crash or a timeout."""


class MissingPrivateNameError(NotCheckedError):
    """This release of a framework lacks a private name. Under pytest's --tier the test is skipped."""
