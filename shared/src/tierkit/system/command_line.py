"""The flags, messages and exit codes that all commands share. It imports little, for a quick --help."""

from __future__ import annotations

import argparse
import math
import signal
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from tierkit.errors import ExitCode, InputError, NotCheckedError

if TYPE_CHECKING:
    from rich.console import Console

EXIT_CODE_HELP = (
    "exit codes: 0 checked and right; 1 checked and wrong; 2 bad arguments or input; 3 could not be checked"
)
_UNWRAPPED_WIDTH = 250


def create_parser(command: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        command, description=description, epilog=EXIT_CODE_HELP, allow_abbrev=False
    )


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that define a net's inputs; `tierkit.models.inputs` reads their values."""
    group = parser.add_argument_group("inputs")
    group.add_argument(
        "-i", "--input-shape", "--input_shape", metavar="SHAPES",
        help='one shape for each input, such as "[[2,3,64,64]]" or 2,3,64,64',
    )  # fmt: skip
    group.add_argument(
        "-dtype", "--input-dtype", "--input_dtype", metavar="TYPES",
        help="one type for each input, such as int32,float32 (default: float32)",
    )  # fmt: skip
    group.add_argument("--inputs", nargs="+", metavar="FILE", help="real inputs, from .npy or .npz files")
    group.add_argument(
        "--seed", type=make_int_parser(0, 2**31 - 1), default=0, help="random seed (default: 0)"
    )


def add_device_arguments(parser: argparse.ArgumentParser, *, one_card: bool = True) -> None:
    group = parser.add_argument_group("device")
    group.add_argument(
        "--device-target", type=str.lower, choices=("auto", "ascend", "gpu", "cpu"), default="auto",
        help="where MindSpore runs (default: Ascend or GPU where it can open one, else CPU)",
    )  # fmt: skip
    if one_card:
        group.add_argument(
            "-d", "--device", type=make_int_parser(0, 255), metavar="ID",
            help="the card, 0 to 255 (default: DEVICE_ID, or the first healthy one)",
        )  # fmt: skip


def add_output_argument(parser: argparse._ActionsContainer, text: str, default: str | None = None) -> None:
    parser.add_argument("-o", "--out-path", "--out_path", metavar="DIRECTORY", default=default, help=text)


def make_int_parser(low: int, high: float = math.inf) -> Callable[[str], int]:
    """An argparse type for an integer from `low` to `high`."""

    def parse_integer(text: str) -> int:
        if not (text.strip().isdecimal() and low <= int(text) <= high):
            allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer {allowed}")
        return int(text)

    return parse_integer


def parse_positive_float(text: str) -> float:
    """An argparse type for a finite number above zero."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")
    return float(text)


def parse_levels(text: str) -> list[int]:
    """An argparse type for `0`, `0,1` or `level0`."""
    words = [word.removeprefix("level") for word in text.lower().replace(",", " ").split()]
    if not words or not set(words) <= set("01234"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of levels from 0 to 4, such as 0 or 0,1")
    return sorted(set(map(int, words)))


def create_console(*, stderr: bool = False) -> Console:
    """A rich console that prints strings as they are, so that users' text is never read as markup."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNWRAPPED_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def run_command(
    parser: argparse.ArgumentParser, check: Callable[[argparse.Namespace], int], argv: list[str] | None = None
) -> int:
    """Parse the arguments, call `check`, and turn errors and signals into a message and an exit code.

    SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so `with` blocks stop their children.
    """
    arguments = parser.parse_args(argv)
    previous = {
        signal_number: signal.signal(signal_number, _raise_system_exit)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
    }
    if previous[signal.SIGHUP] == signal.SIG_IGN:  # started under nohup
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        return int(check(arguments))
    except InputError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return ExitCode.BAD_INPUT
    except NotCheckedError as error:
        print(f"{parser.prog}: not checked: {error}", file=sys.stderr)
        return ExitCode.NOT_CHECKED
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception:
        # Python would exit 1 here, which says "checked and wrong".
        traceback.print_exc()
        print(f"{parser.prog}: not checked: the command itself failed (see above)", file=sys.stderr)
        return ExitCode.NOT_CHECKED
    finally:
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)


def _raise_system_exit(signal_number: int, _frame: FrameType | None) -> NoReturn:
    raise SystemExit(128 + signal_number)
