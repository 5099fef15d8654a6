"""The `st-resnet-4p` command."""

import argparse
from typing import Any

from tierkit.errors import ExitCode, InputError, NotCheckedError, get_exit_code
from tierkit.system import command_line

_SHORTCUTS = {
    "data": ["data.path"],
    "net": ["net.path"],
    "net_args": ["net.args"],
    "ranks": ["run.ranks"],
    "seed": ["run.seed"],
    "steps": ["momentum.steps", "thor.steps"],
    "timeout": ["run.timeout"],
}


def main(argv: list[str] | None = None) -> int:
    parser = command_line.create_parser(
        "st-resnet-4p", "Train ResNet-50 on four ranks with Momentum and with THOR, and gate the results."
    )
    parser.add_argument(
        "job",
        nargs="?",
        type=str.lower,
        choices=("both", "momentum", "thor"),
        default="both",
        help="what to run (default: both)",
    )
    command_line.add_output_argument(
        parser, "write a time-stamped directory inside it (default: results)", "results"
    )
    parser.add_argument(
        "--baseline",
        metavar="FILE",
        help="gate quality, step time and memory against an earlier run's metrics.json",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")

    group = parser.add_argument_group("settings")
    group.add_argument(
        "-p", "--profile", default="digits", help="digits (default), smoke, imagenet, or a TOML file"
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change any value, as in thor.damping=0.03; repeatable",
    )
    group.add_argument(
        "--show-profile", action="store_true", help="print every value as TOML, and run nothing"
    )
    group.add_argument(
        "--data", metavar="DIRECTORY", help="images in train/ and val/, CIFAR-10, or (Fashion-)MNIST"
    )
    group.add_argument(
        "--net",
        metavar="NET",
        help="train your own classifier with Momentum: file.py:Name or package.module:factory",
    )
    group.add_argument(
        "--net-args", metavar="ARGS", help='its constructor\'s arguments, such as "num_classes=10"'
    )
    group.add_argument(
        "--ranks",
        "--worker_num",
        type=command_line.make_int_parser(1),
        metavar="N",
        help="ranks in each job (default: 4)",
    )
    group.add_argument("--steps", type=command_line.make_int_parser(1), metavar="N", help="steps in each job")
    group.add_argument(
        "--seed", type=command_line.make_int_parser(0, 2**31 - 1), help="random seed (default: 0)"
    )
    group.add_argument(
        "--timeout", type=command_line.parse_positive_float, metavar="SECONDS", help="time limit of each job"
    )
    command_line.add_device_arguments(parser, one_card=False)

    group = parser.add_argument_group(
        "several nodes", "Run the same command on each, with its own --node-rank."
    )
    group.add_argument(
        "--local-ranks",
        "--local_worker_num",
        type=command_line.make_int_parser(1),
        metavar="N",
        help="ranks on each node",
    )
    group.add_argument(
        "--node-rank",
        "--node_rank",
        type=command_line.make_int_parser(0),
        default=0,
        metavar="N",
        help="this node's number, from 0",
    )
    group.add_argument(
        "--master-addr", "--master_addr", default="127.0.0.1", metavar="HOST", help="node 0's address"
    )
    group.add_argument(
        "--master-port",
        "--master_port",
        type=command_line.make_int_parser(1024, 65534),
        metavar="PORT",
        help="the first job's port on node 0; the second takes the next",
    )
    return command_line.run_command(parser, _run_training, argv)


def _collect_changes(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.data is not None and not arguments.data.strip():
        raise InputError("--data is empty; leave it out to train on the digits")
    user_values = {flag: value for flag in _SHORTCUTS if (value := getattr(arguments, flag)) is not None}
    changes = {name: value for flag, value in user_values.items() for name in _SHORTCUTS[flag]}
    for setting in arguments.set:
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set needs NAME=VALUE, but got {setting!r}")
        changes[name] = value.strip().strip("\"'")
    return changes


def _run_training(arguments: argparse.Namespace) -> int:
    from st_resnet_4p.api import train
    from st_resnet_4p.config import profile_loading
    from st_resnet_4p.config.profile import JOBS
    from st_resnet_4p.launcher.placement import Nodes
    from st_resnet_4p.reporting import terminal
    from tierkit.system.files import to_json

    changes = _collect_changes(arguments)
    if arguments.show_profile:
        print(profile_loading.to_toml(profile_loading.gather_values(arguments.profile, changes)))
        return ExitCode.PASSED
    has_user_net = profile_loading.gather_values(arguments.profile, changes)["net.path"]
    jobs = [arguments.job] if arguments.job != "both" else ["momentum"] if has_user_net else JOBS
    with terminal.display_progress(command_line.create_console(stderr=True)) as watch:
        report = train(
            arguments.profile,
            changes,
            jobs=jobs,
            out_path=arguments.out_path,
            tier=arguments.device_target,
            nodes=Nodes(
                arguments.local_ranks, arguments.node_rank, arguments.master_addr, arguments.master_port
            ),
            baseline=arguments.baseline,
            watch=watch,
        )
    if arguments.json:
        print(to_json(report.as_json(), indent=1))
    else:
        terminal.print_report(report, command_line.create_console())
    if report.error:
        raise NotCheckedError(report.error)
    return get_exit_code(has_failure=not report.passed, is_complete=True)
