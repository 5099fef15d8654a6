"""The `ut-compile` command."""

import argparse
from pathlib import Path

from tierkit.errors import InputError
from tierkit.system import command_line
from ut_compile.schema.options import DEFAULT_TIMEOUT, PHASES, Options, parse_variable_axes


def main(argv: list[str] | None = None) -> int:
    return command_line.run_command(_build_parser(), _run_check, argv)


def _build_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser(
        "ut-compile",
        "Compile a MindSpore net for training and evaluation, and compare its outputs, gradients and updated "
        "state with PyNative mode's.",
    )
    parser.add_argument(
        "net", help="file.py (its TestNet), file.py:Name or package.module:factory; or a function"
    )
    parser.add_argument(
        "--args", "--ms-args", metavar="ARGS", help="constructor arguments: \"10, act='relu'\""
    )
    command_line.add_input_arguments(parser)
    parser.add_argument(
        "--call-args", metavar="ARGS", help='further arguments of the call, such as "use_cache=False"'
    )
    command_line.add_device_arguments(parser)
    group = parser.add_argument_group("what to check")
    group.add_argument("--phase", type=str.lower, choices=PHASES, help="only this phase (default: both)")
    group.add_argument("--no-gradients", action="store_true", help="do not compare gradients")
    group.add_argument("--no-other-batch", action="store_true", help="do not try another batch size")
    group.add_argument(
        "--variable-axes", nargs="+", default=(), metavar="[INPUT:]AXIS",
        help="axes that one graph must serve at any size, such as 1 or input_ids:1",
    )  # fmt: skip
    group.add_argument(
        "--graph-mode", action="store_true", help="compile the whole net even if it calls @jit functions"
    )
    group.add_argument(
        "--keep-weights", action="store_true",
        help="use the net's weights as they are, even those that would hide a difference",
    )  # fmt: skip
    group.add_argument(
        "--timeout", type=command_line.parse_positive_float, default=DEFAULT_TIMEOUT, metavar="SECONDS",
        help="for the whole check (default: %(default).0f)",
    )  # fmt: skip
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print JSON instead of a table")
    command_line.add_output_argument(
        group,
        "keep report.json and MindSpore's full error texts in a time-stamped directory inside this one "
        "(default: results, and only if there are such texts)",
    )
    return parser


def _run_check(arguments: argparse.Namespace) -> int:
    from tierkit.hardware.tiers import choose_tier
    from tierkit.models.inputs import ModelInputs, load_inputs, parse_inputs
    from tierkit.models.loading import parse_arguments, parse_net
    from tierkit.system.files import create_run_directory, make_directory, to_json
    from ut_compile.workers.supervisor import Request, check_in_worker

    net = parse_net(arguments.net, arguments.args)
    if bool(arguments.input_shape) == bool(arguments.inputs):
        raise InputError('give either the inputs\' shapes, as in -i "[[1,3,32,32]]", or files with --inputs')
    if arguments.inputs and arguments.input_dtype:
        raise InputError("-dtype goes with -i; the files of --inputs have their own types")
    files = [str(Path(name).expanduser().absolute()) for name in arguments.inputs or ()]
    specs = [] if files else parse_inputs(arguments.input_shape, arguments.input_dtype)
    if files:
        load_inputs(files)  # to refuse a bad one before MindSpore is started
    options = Options(
        phases=(arguments.phase,) if arguments.phase else PHASES,
        gradients=not arguments.no_gradients,
        other_batch=not arguments.no_other_batch,
        keep_weights=arguments.keep_weights,
        seed=arguments.seed,
        timeout=arguments.timeout,
        variable_axes=parse_variable_axes(arguments.variable_axes),
        graph_mode=arguments.graph_mode,
    )
    other_inputs = ModelInputs.from_arguments(*parse_arguments(arguments.call_args or ""))
    tier = choose_tier(arguments.device_target, device_id=arguments.device)
    if arguments.out_path:
        make_directory(arguments.out_path)
    report = check_in_worker(Request(net, specs, files, other_inputs, options, tier.name, tier.device_id))
    try:
        if arguments.out_path or report.has_full_texts:
            report.save(create_run_directory(arguments.out_path or "results"))
    finally:  # a directory that cannot be written must not cost the user the result
        print(to_json(report.to_dict(), indent=1) if arguments.json else report)
    return report.exit_code
