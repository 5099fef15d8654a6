"""`--watch`: compare again whenever a file is saved, and say what changed."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from ms_pt_compare.schema.findings import Finding
from ms_pt_compare.schema.result import Result
from ms_pt_compare.schema.text import escape_text, group_findings
from ms_pt_compare.schema.trace import format_path
from ms_pt_compare.workers.warm import WarmWorkers
from tierkit.errors import InputError, NotCheckedError
from tierkit.system.files import read_file_versions

_POLL_SECONDS = 0.03


def watch_files(run_comparison: Callable[[WarmWorkers], Result], *, is_quiet: bool = False) -> NoReturn:
    """Runs until it is interrupted. An error that comes before any file was read is raised."""
    previous: Result | None = None
    stream = sys.stderr if is_quiet else sys.stdout
    with WarmWorkers() as workers:
        while True:
            start_time, recorded_versions = time.monotonic(), workers.file_versions
            versions = read_file_versions(recorded_versions)
            try:
                result = run_comparison(workers)
            except (InputError, NotCheckedError) as error:
                if not workers.file_versions:
                    raise
                print(f"ms-pt-compare: not checked: {error}", file=sys.stderr, flush=True)
                # A request that was refused before it reached the workers has recorded no versions.
                if workers.file_versions is recorded_versions:
                    workers.file_versions = versions
            else:
                for line in _describe_changes(previous, result) if previous is not None else ():
                    print(escape_text(line), file=stream)
                previous = result
            sys.stdout.flush()
            seconds = time.monotonic() - start_time
            print(
                f"Checked in {seconds:.1f} s. Watching for changes; Ctrl-C stops.\n", file=stream, flush=True
            )
            _wait_for_change(workers)


def _wait_for_change(workers: WarmWorkers) -> None:
    """An editor may save in several steps, so the files must also have settled."""
    previous = workers.file_versions
    while (current := read_file_versions(previous)) == workers.file_versions or current != previous:
        previous = current
        time.sleep(_POLL_SECONDS)


def _describe_changes(previous: Result, current: Result) -> Iterator[str]:
    def identify_finding(finding: Finding) -> object:
        return finding.severity, finding.ms_layer, finding.pt_layer, finding.cause

    changes = [
        (label, group)
        for label, result, other in (("Gone", previous, current), ("New", current, previous))
        for keys in [set(map(identify_finding, other.findings))]
        for group in group_findings([item for item in result.findings if identify_finding(item) not in keys])
    ]
    for label, (first, *others) in changes:
        layers = format_path(first.ms_layer or first.pt_layer or "") + (
            f" and {len(others)} more" if others else ""
        )
        yield f"{label}: {first.severity} in {layers}: {first.cause}"
    if not changes:
        yield "No finding is new, and none is gone."
