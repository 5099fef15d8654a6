"""mindone's models against transformers' and diffusers': `nox -s sweep -- [MODEL...]`.

It prints one line for each architecture, with a plain run's result for a mismatch, and exits 1 unless
95% get a match or a mismatch. Architectures that are named must all match.
"""

import gc
import multiprocessing
import resource
import signal
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from sweep import diffusers_models, nets, transformers_models

from ms_pt_compare import WarmWorkers, compare
from tierkit import mindspore_setup
from tierkit.errors import InputError, NotCheckedError

MIN_DECIDED_FRACTION, MAX_MEMORY_BYTES, TIMEOUT_SECONDS = 0.95, 8 << 30, 90


def limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.alarm(TIMEOUT_SECONDS)


def call_in_fork(function: Callable[..., Any], *args: Any) -> Any:
    """A crash ends only this call. The parent runs no operator, since later forks would then hang."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), limit_resources) as pool:
        return pool.submit(function, *args).result()


def compare_architecture(name: str, workers: WarmWorkers) -> tuple[str, str]:
    """The verdict and its first reason. "skipped" if the tiny configuration does not suit PyTorch's model."""
    from sweep import plain_runs

    try:
        arguments = call_in_fork(plain_runs.find_arguments, name)
    except Exception as error:
        return "skipped", repr(error)
    factories = f"{nets.__file__}:build_target", f"{nets.__file__}:build_reference"
    try:
        result = compare(
            *factories,
            ms_args=repr(name),
            pt_args=repr(name),
            workers=workers,
            timeout=TIMEOUT_SECONDS,
            **arguments,
        )
    except (InputError, NotCheckedError) as error:
        return "error", str(error)
    findings = [*result.faults, *(finding for finding in result.findings if finding.unchecked)]
    reason = next((f"{item.cause} ({item.ms_source}) {item.evidence}" for item in findings), "")
    if result.verdict != "mismatch":
        return result.verdict, reason
    try:
        evidence = call_in_fork(plain_runs.compare_outputs, name, arguments)
    except Exception as error:
        evidence = f"raises {error!r:.80}"
    return result.verdict, f"[plain run: {evidence}] {reason}"


def main() -> int:
    mindspore_setup.start_mindspore("cpu")
    counts: Counter[str] = Counter()
    names = sys.argv[1:] or [*transformers_models.list_names(), *diffusers_models.MODELS]
    import transformers.modeling_utils  # noqa: F401  (each fork would import it again)

    gc.freeze()  # a collection in a fork would copy the libraries' memory
    with WarmWorkers() as workers:
        for name in names:
            verdict, reason = compare_architecture(name, workers)
            counts[verdict] += 1
            print(f"{name}: {verdict} {' '.join(reason.split())[:500]}", flush=True)
    print(dict(counts))
    if sys.argv[1:]:
        return int(counts["match"] < counts.total())
    decided_count = counts["match"] + counts["mismatch"]
    return int(decided_count < MIN_DECIDED_FRACTION * max(counts.total() - counts["skipped"], 1))


if __name__ == "__main__":
    sys.exit(main())
