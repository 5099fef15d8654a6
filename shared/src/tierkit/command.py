"""The `tierkit` command."""

import argparse
from pathlib import Path

from tierkit.errors import ExitCode, InputError
from tierkit.system import command_line

_DIFF_EXIT_CODES = "exit codes: 0 no regression; 1 a regression; 2 bad input; 3 the candidate checked less"


def main(argv: list[str] | None = None) -> int:
    parser = command_line.create_parser("tierkit", "Look at this machine, and at stored test runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="describe this machine and the known issues on it")
    doctor.add_argument("--json", action="store_true", help="print JSON instead of a table")
    doctor.set_defaults(command=_run_doctor)

    report = commands.add_parser("report", help="write the results page", epilog=command_line.EXIT_CODE_HELP)
    report.add_argument(
        "directories", nargs="*", type=Path, default=[Path("results")], metavar="DIRECTORY",
        help="stored runs, from any number of machines (default: results)",
    )  # fmt: skip
    command_line.add_output_argument(
        report, "where report.html and summary.md go (default: the first DIRECTORY)"
    )
    report.add_argument("--history", type=Path, metavar="DIRECTORY", help="more runs, for the trends only")
    report.set_defaults(command=_run_report)

    diff = commands.add_parser("diff", help="show what changed between two runs", epilog=_DIFF_EXIT_CODES)
    diff.add_argument("base", type=Path, metavar="BASE", help="the directory of the earlier run")
    diff.add_argument("candidate", type=Path, metavar="CANDIDATE", help="the directory of the run to judge")
    command_line.add_output_argument(diff, "where diff.html, diff.md and diff.json go (default: CANDIDATE)")
    diff.set_defaults(command=_run_diff)

    accept = commands.add_parser("accept", help="accept a run's metrics as the baseline")
    accept.add_argument("directory", type=Path, metavar="DIRECTORY", help="the stored run")
    accept.add_argument(
        "--baseline", type=Path, default=Path("baseline.json"), metavar="FILE",
        help="the file to create or update (default: baseline.json)",
    )  # fmt: skip
    accept.set_defaults(command=_run_accept)
    return command_line.run_command(parser, lambda arguments: arguments.command(arguments), argv)


def _run_doctor(arguments: argparse.Namespace) -> int:
    from rich.table import Table

    from tierkit.doctor import collect_machine_info, describe_machine
    from tierkit.reporting.runs import MACHINE_SCHEMA
    from tierkit.system.files import to_json

    machine = collect_machine_info()
    if arguments.json:
        print(to_json({"schema": MACHINE_SCHEMA, **machine}, indent=1))
    else:
        table = Table(show_header=False, box=None)
        for label, text in describe_machine(machine):
            table.add_row(label, text)
        command_line.create_console().print(table)
    return ExitCode.PASSED


def _run_report(arguments: argparse.Namespace) -> int:
    from tierkit.reporting.results_page import check_report_paths, write_page
    from tierkit.reporting.runs import find_runs, select_current_runs
    from tierkit.reporting.summary import build_table, format_markdown, summarize_verdict
    from tierkit.system.files import make_directory, write_text

    stored = find_runs(arguments.directories)
    if not stored:
        raise InputError(f"no stored run in {', '.join(map(str, arguments.directories))}")
    history = find_runs([*arguments.directories, arguments.history]) if arguments.history else stored
    runs = select_current_runs(stored)
    directory = make_directory(arguments.out_path or arguments.directories[0])
    check_report_paths(directory)
    write_page(directory / "report.html", runs, history)
    write_text(directory / "summary.md", format_markdown(runs))
    exit_code, sentence = summarize_verdict(runs)
    command_line.create_console().print(build_table(runs))
    print(f"{sentence}\nPage: {directory / 'report.html'}")
    return exit_code


def _run_diff(arguments: argparse.Namespace) -> int:
    from tierkit.reporting.diff import compare_runs
    from tierkit.reporting.diff_output import print_diff, write_diff
    from tierkit.reporting.runs import find_runs, select_current_runs
    from tierkit.system.files import make_directory

    sides = []
    for path in (arguments.base, arguments.candidate):
        sides.append(select_current_runs(find_runs([path])))
        if not sides[-1]:
            raise InputError(f"no stored run in {path}")
    diff, directory = compare_runs(*sides), make_directory(arguments.out_path or arguments.candidate)
    print_diff(diff)
    write_diff(diff, directory, (str(arguments.base), str(arguments.candidate)))
    print(f"Page: {directory / 'diff.html'}")
    return diff.exit_code


def _run_accept(arguments: argparse.Namespace) -> int:
    from tierkit.reporting.results_page import accept_baseline
    from tierkit.reporting.runs import find_runs, select_current_runs

    count = accept_baseline(arguments.baseline, select_current_runs(find_runs([arguments.directory])))
    print(f"Metrics stored in {arguments.baseline}: {count}. Gate against them with --baseline.")
    return ExitCode.PASSED
