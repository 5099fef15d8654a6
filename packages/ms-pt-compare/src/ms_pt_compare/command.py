"""The `ms-pt-compare` command."""

import argparse
import sys
from typing import Any

from ms_pt_compare.schema.options import DEFAULT_STEP_COUNT, DEFAULT_TIMEOUT, INIT_MODES, PRECISIONS
from tierkit.system import command_line

_NET_HELP = "file.py (which defines TestNet), file.py:Name or package.module:factory"
_PRECISION_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def _parse_precision(text: str) -> str:
    return _PRECISION_ALIASES.get(text.strip().lower(), text.strip().lower())


def _add_reference_arguments(parser: argparse.ArgumentParser, is_recording: bool) -> None:
    """The flags that decide what PyTorch computes."""
    group = parser.add_argument_group("the PyTorch net")
    group.add_argument(
        "-pt",
        "--pytorch_net",
        "--pytorch-net",
        dest="pt_net",
        metavar="NET",
        required=is_recording,
        help=_NET_HELP,
    )
    group.add_argument(
        "--pt-args", metavar="ARGS", help="its constructor's arguments, such as \"10, act='relu'\""
    )
    group.add_argument(
        "--pt-weights", metavar="FILE", help="a checkpoint: .safetensors, .pth, .bin, or a sharded directory"
    )
    group.add_argument(
        "--pt-weights-key", metavar="KEY", help="which weights, if the checkpoint has several sets"
    )
    group.add_argument("--pt-python", metavar="PYTHON", help="the interpreter that has PyTorch")
    group.add_argument("--pt-device", metavar="DEVICE", help="such as cuda:0, with TF32 off (default: cpu)")
    group.add_argument(
        "-init",
        "--init_mode",
        "--init-mode",
        dest="init",
        type=str.lower,
        choices=INIT_MODES,
        default="random",
        help=("the weights: random test weights, all ones, or the PyTorch net's own (default: random)"),
    )
    group.add_argument(
        "--call-args",
        metavar="ARGS",
        help='further arguments of both nets\' calls, such as "use_cache=False"',
    )
    group.add_argument(
        "--outputs", nargs="+", metavar="KEY", help="compare only these keys or positions of the result"
    )
    command_line.add_input_arguments(parser)
    group = parser.add_argument_group("further checks")
    group.add_argument(
        "--train",
        action="store_true",
        help="training mode: gradients, running statistics, dropout, loss and optimizer",
    )
    group.add_argument(
        "--steps",
        type=command_line.make_int_parser(1, 100),
        default=DEFAULT_STEP_COUNT,
        metavar="N",
        help="optimizer steps under --train (default: %(default)s)",
    )
    group.add_argument(
        "--precision", type=_parse_precision, choices=PRECISIONS, help="also run both nets in this type"
    )
    if not is_recording:
        group.add_argument(
            "--no-emulation", action="store_true", help="do not emulate the operators that have no CPU kernel"
        )
        group.add_argument("--graph", action="store_true", help="also run the port in graph mode")
        group.add_argument(
            "--eval-only", action="store_true", help="faults that show only in training become notes"
        )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="let the output replace a file that is not an earlier output of the same kind",
    )
    parser.add_argument(
        "--timeout",
        type=command_line.parse_positive_float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"stop after this long without progress (default: {DEFAULT_TIMEOUT:g})",
    )


def _create_compare_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser(
        "ms-pt-compare",
        "Compare a MindSpore port with its PyTorch original, and name every wrong layer, its "
        "cause and its fix. "
        "`ms-pt-compare record --help` shows how to store PyTorch's side for another machine.",
    )
    group = parser.add_argument_group("the MindSpore net")
    group.add_argument(
        "-ms",
        "--mindspore_net",
        "--mindspore-net",
        dest="ms_net",
        metavar="NET",
        required=True,
        help=_NET_HELP,
    )
    group.add_argument("--ms-args", metavar="ARGS", help="its constructor's arguments")
    group.add_argument(
        "--ms-weights", metavar="FILE", help="check a converted checkpoint against --pt-weights"
    )
    group.add_argument(
        "--save-ms-weights", metavar="FILE", help="convert --pt-weights to .ckpt or .safetensors"
    )
    group.add_argument("--fix", action="store_true", help="apply the confirmed patch to the port's source")
    group.add_argument("--ms-python", metavar="PYTHON", help="the interpreter that has MindSpore")
    _add_reference_arguments(parser, is_recording=False)
    command_line.add_device_arguments(parser)
    group = parser.add_argument_group("comparing")
    group.add_argument(
        "--watch", action="store_true", help="compare again whenever a file of either net is saved"
    )
    group.add_argument("--reference", metavar="FILE", help="a recording, in place of -pt and the inputs")
    group.add_argument(
        "--pairing", metavar="FILE", help="a TOML file of layers and weights that belong together"
    )
    group.add_argument(
        "--rtol",
        type=command_line.parse_positive_float,
        metavar="LIMIT",
        help="one layer's tolerance for relative L2 error (default: by type and operator; 2e-5 in float32)",
    )
    group.add_argument(
        "--atol",
        type=_parse_absolute_tolerance,
        default=0.0,
        metavar="LIMIT",
        help="ignore differences up to this size (default: 0)",
    )
    group = parser.add_argument_group("output")
    command_line.add_output_argument(
        group, "write a time-stamped directory inside it (default: results)", "results"
    )
    group.add_argument(
        "-print_result",
        "--print_result",
        "--print-result",
        action="store_true",
        help="print the table of all layers",
    )
    group.add_argument("--json", action="store_true", help="print report.json instead of text")
    group.add_argument("--scripts", action="store_true", help="write a script that reproduces each fault")
    group.add_argument("--dump", action="store_true", help="write both sides' output of every paired layer")
    return parser


def _parse_absolute_tolerance(text: str) -> float:
    return 0.0 if float(text) == 0 else command_line.parse_positive_float(text)


def _create_record_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser(
        "ms-pt-compare record", "Store PyTorch's side, for `ms-pt-compare --reference` on another machine."
    )
    parser.add_argument("--to", "-o", "--out-path", required=True, metavar="FILE", help="the file to write")
    _add_reference_arguments(parser, is_recording=True)
    return parser


def _run_record(arguments: argparse.Namespace) -> int:
    from ms_pt_compare.api import record

    path = record(**vars(arguments))
    print(f"Recorded {path} ({path.stat().st_size / 1e6:,.1f} MB).")
    return 0


def _run_compare(arguments: argparse.Namespace) -> int:
    from ms_pt_compare.api import compare
    from ms_pt_compare.reporting import terminal
    from ms_pt_compare.schema.result import REPORT_SCHEMA
    from tierkit.system.files import to_json

    options = vars(arguments)
    should_print_json, should_print_table = options.pop("json"), options.pop("print_result")
    should_watch = options.pop("watch")

    def run_comparison(workers: Any = None) -> Any:
        with terminal.show_progress() as progress:
            result = compare(**options, progress=progress, workers=workers)
        if should_print_json:
            print(to_json({"schema": REPORT_SCHEMA, **result.to_dict()}, indent=None if should_watch else 1))
            return result
        if should_print_table:
            terminal.print_layer_table(result)
        terminal.print_result(result)
        return result

    if should_watch:
        from ms_pt_compare.watch import watch_files

        watch_files(run_comparison, is_quiet=should_print_json)
    return run_comparison().exit_code


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["record"]:
        return command_line.run_command(_create_record_parser(), _run_record, argv[1:])
    return command_line.run_command(_create_compare_parser(), _run_compare, argv)
