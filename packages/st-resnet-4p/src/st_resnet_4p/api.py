"""A whole run: validation, the start and supervision of the jobs, and their verdicts."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from st_resnet_4p.config.data_sources import find_source
from st_resnet_4p.config.plan import Plan
from st_resnet_4p.config.profile import JOBS
from st_resnet_4p.config.profile_loading import gather_values, to_profile
from st_resnet_4p.launcher import placement, rank_group
from st_resnet_4p.launcher.placement import Nodes
from st_resnet_4p.launcher.rank_group import RankGroup
from st_resnet_4p.reporting.report import Report, average_curves, read_results, write_upstream_files
from st_resnet_4p.reporting.stored_run import store_run
from st_resnet_4p.reporting.verdict import compute_verdict
from tierkit import mindspore_setup
from tierkit.doctor import collect_machine_info
from tierkit.errors import InputError, NotCheckedError
from tierkit.gates import read_metrics
from tierkit.hardware.devices import Tier
from tierkit.hardware.tiers import choose_tier
from tierkit.mindspore_setup import DRY_RUN_VARIABLE
from tierkit.models.loading import parse_net
from tierkit.models.precision import DevicePrecision
from tierkit.reporting.runs import RunHeader
from tierkit.system.files import StrPath, create_run_directory, read_json, write_json
from tierkit.system.processes import describe_exit

_POLL_SECONDS = 0.2


def train(
    profile: StrPath = "digits",
    changes: Mapping[str, Any] | None = None,
    *,
    jobs: Sequence[str] = JOBS,
    out_path: StrPath = "results",
    tier: str | Tier = "auto",
    nodes: Nodes | None = None,
    baseline: StrPath | None = None,
    watch: Callable[[Sequence[RankGroup]], None] = lambda groups: None,
) -> Report:
    """Run the jobs of a built-in profile or a TOML file, with `changes` such as {"thor.steps": 10}.

    Raises InputError before any rank starts, and NotCheckedError if the device is absent. Failed gates, a
    dead rank and a missed deadline are in the report. `watch` is called several times a second.
    """
    if not jobs or not set(jobs) <= set(JOBS):
        raise InputError(f"jobs must be a list of {' and/or '.join(JOBS)}, but is {jobs!r}")
    values, nodes = _resolve_net(gather_values(profile, changes)), nodes or Nodes()
    settings = to_profile(values)
    local_rank_ids = nodes.get_local_ranks(settings.run.ranks)
    one_machine = len(local_rank_ids) == settings.run.ranks
    stored = read_metrics(baseline) if baseline else None
    name = Path(profile).stem.strip().lower()
    prefix = f"resnet_4p.{name}."
    with tempfile.TemporaryDirectory(prefix="st-resnet-4p-") as work_directory:
        source = find_source(settings.data.path, Path(work_directory))
        tier = choose_tier(tier) if isinstance(tier, str) else tier
        selected = [job for job in JOBS if job in jobs]
        rounds = placement.plan_rounds(selected, len(local_rank_ids), tier, sorted(os.sched_getaffinity(0)))
        base_plans = {job: Plan(job, tier.name, values, source, Path(), []) for job in selected}
        for base_plan in base_plans.values():
            base_plan.validate_settings()
        report = Report(create_run_directory(out_path), error="interrupted")
        write_json(report.folder / "machine.json", collect_machine_info())
        python = rank_group.create_python_shim(Path(work_directory))

        def create_group(job_placement: placement.Placement) -> RankGroup:
            plan = replace(
                base_plans[job_placement.job],
                directory=report.folder / job_placement.job,
                cores=job_placement.cores,
            )
            plan.directory.mkdir()
            port = nodes.master_port and nodes.master_port + selected.index(job_placement.job)
            env = python | placement.build_environment(job_placement, tier.name, one_machine=one_machine)
            if plan.profile.net.path:  # a module's name is relative to the caller's directory
                env["PYTHONPATH"] = os.pathsep.join(
                    filter(None, (os.environ.get("PYTHONPATH"), str(Path.cwd())))
                )
            if plan.convolutions == "matmul":  # with AVX-512, matrix products are twice as fast
                env |= mindspore_setup.get_unrestricted_isa_environment()
            return RankGroup(plan, replace(nodes, master_port=port), env)

        def record_verdict(group: RankGroup) -> None:
            results = read_results(group.plan, list(group.ranks))
            write_upstream_files(group.plan, results)
            first_step = _check_first_step(group) if group.plan.checks_first_step and one_machine else {}
            report.jobs[group.plan.job] = compute_verdict(
                group.plan,
                results,
                prefix=prefix,
                first_step_errors=first_step.get("errors"),
                precision=DevicePrecision(first_step.get("device_errors", {})),
                baseline=stored,
            )

        header = RunHeader(f"st-resnet-4p ({name})", tier.name, reason=tier.reason, state="running")
        header.settings, header.dry_run = (
            {key: str(values[key]) for key in values},
            os.environ.get(DRY_RUN_VARIABLE, ""),
        )
        header.write(report.folder)
        errors: dict[str, str] = {}
        start_time = time.monotonic()
        try:
            for placements in rounds:
                _supervise_groups(list(map(create_group, placements)), report, watch, record_verdict, errors)
            report.error = "\n".join(errors.values()) or None
        finally:
            report.write()
            store_run(report, replace(header, seconds=time.monotonic() - start_time), selected, errors)
    return report


def _resolve_net(values: dict[str, Any]) -> dict[str, Any]:
    """The ranks run in another directory."""
    if not values["net.path"]:
        return values
    return values | {"net.path": str(parse_net(values["net.path"], values["net.args"]))}


def _supervise_groups(
    groups: Sequence[RankGroup],
    report: Report,
    watch: Callable[[Sequence[RankGroup]], None],
    record_verdict: Callable[[RankGroup], None],
    errors: dict[str, str],
) -> None:
    """A job that dies gets an entry in `errors`, and the others go on."""

    def finish_group(group: RankGroup) -> bool:
        try:
            if not group.is_done():
                return False
            watch(groups)
            group.stop_ranks()
            record_verdict(group)
        except NotCheckedError as error:
            errors[group.plan.job] = str(error)
            group.stop_ranks()
        return True

    try:
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(group) for group in groups]
            while running:
                time.sleep(_POLL_SECONDS)
                running = [group for group in running if not finish_group(group)]
                watch(groups)
    finally:
        for group in groups:
            report.curves[group.plan.job] = average_curves(list(group.ranks.values()))


def _check_first_step(group: RankGroup) -> dict[str, Any]:
    plan = group.plan
    log, program = (
        plan.directory / "first_step.log",
        ["-m", "st_resnet_4p.training.first_step", plan.directory / "plan.json"],
    )
    with rank_group.start_program(plan, program, log, group.env) as job:
        try:
            code = job.process.wait(plan.profile.run.stall_timeout)
        except subprocess.TimeoutExpired:
            raise NotCheckedError("the first step's check did not end within run.stall_timeout") from None
    if code:
        raise NotCheckedError(
            f"the first step's check {describe_exit(code)}\n{rank_group.read_log_tail(log)}"
        )
    return read_json(plan.directory / "first_step.json")
