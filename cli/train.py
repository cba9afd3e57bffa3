"""The commands that start and stop a run."""

import os
import shlex
import sys
import traceback
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import configure_logging, log
from .arguments import Config, Overrides, Run
from .steer import request_client


def run(config: Config, overrides: Overrides = None) -> None:
    """Train under supervision. The same command resumes.

    After `--`, give SCRIPT [ARG...] or -m MODULE [ARG...] to supervise your own torchrun script.
    CONFIG then needs only the cluster's settings, and may be left out.
    """
    from ..launch.slurm.ending import report_error

    configure_logging(times=not sys.stdout.isatty())
    try:
        status = _run(config, overrides or [])
    except Exception as error:
        report_error(config, overrides or [], error)
        raise
    if status:
        raise typer.Exit(status)


def _run(config: str, overrides: list[str]) -> int:
    """Supervises the run to its end in this job, and gives the exit status."""
    from ..launch.slurm.ending import report_error
    from ..launch.slurm.scheduler import choose_scheduler
    from ..launch.supervisor.main import supervise
    from ..report.live import LiveReport
    from ..report.publish import publishing
    from ..run.directory import RunDirectory
    from ..run.journal.events import AnyEvent
    from ..run.pretrained.resolving import resolve_settings

    config, overrides, script = _split_off_script([config, *overrides])
    settings = resolve_settings(config, overrides)
    if (scheduler := choose_scheduler(settings, script)) is None:
        return 0
    directory = RunDirectory.of(settings)
    report = LiveReport(directory)

    def observe(event: AnyEvent) -> None:
        report.observe(event)
        publish(event)

    try:
        with closing(report), publishing(settings) as publish:
            ended = supervise(settings, script, scheduler, observe)
    except Exception as error:
        if scheduler.job is None or isinstance(error, UserError):
            raise
        traceback.print_exception(error)
        report_error(config, overrides, error)
        return os.EX_SOFTWARE  # the batch script then waits for a sentinel to take over
    goes_on = ended is not None and ended.state == "queued"
    if ended and goes_on:
        log.info(ended.reason)
    log.info(f"\n{ended.state if ended else 'already finished'}: {directory.root}")
    if failure := report.conclude():
        log.error(failure)
    if ended and ended.state == "failed":
        saved = directory.checkpoints.steps()
        last = f" The last checkpoint is of step {saved[-1]}." if saved else ""
        log.error(f"{ended.reason.rstrip('.')}.{last}")
        return 2 if ended.bad_input else 1
    return 1 if failure and not goes_on else 0


def _split_off_script(arguments: list[str]) -> tuple[str, list[str], list[str]]:
    """Gives the config, the overrides, and the script with its arguments.

    The parser drops the `--` between them, so it is looked for in the command line itself.
    """
    from ..run.directory import RunDirectory
    from ..run.schedule.resuming import refuse_another_script
    from ..run.settings.for_scripts import config_and_overrides, states_run_dir
    from ..run.settings.loading import read_tree, run_dir_of

    if "--" not in sys.argv:
        if named := [each for each in arguments if each.endswith(".py") and "=" not in each]:
            raise UserError(f"put `--` before a script and its arguments: -- {named[0]}")
        return arguments[0], arguments[1:], []
    script = sys.argv[sys.argv.index("--") + 1 :]
    if script in ([], ["-m"]):
        raise UserError("`--` must be followed by a script, or by -m and a module")
    if script[0] != "-m" and not Path(script[0]).is_file():
        raise UserError(
            f"{script[0]} is not a file. After `--`, name a Python script, as to torchrun."
        )
    config, overrides = config_and_overrides(given := arguments[: -len(script)], script)
    if not states_run_dir(given) and (folder := run_dir_of(read_tree(config, overrides))):
        refuse_another_script(RunDirectory(folder), script)
    return config, overrides, script


def submit(
    config: Config,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, and print the batch script. Needs no Slurm.")
    ] = False,
) -> None:
    """Check a run, freeze its code and settings, and queue it with sbatch. The same resumes.

    If the run is training in a job, that goes on, and these are staged for its next job.

    After `--`, give SCRIPT [ARG...] or -m MODULE [ARG...] to supervise your own torchrun script.
    """
    from ..launch.new_code import freeze_next_job, has_batch_job
    from ..launch.slurm.preflight import check_submission
    from ..launch.slurm.queue import first_pending_reason
    from ..launch.slurm.site import excluded_by_history
    from ..launch.slurm.submission import Submission
    from ..launch.slurm.submitting import submit_first_job
    from ..launch.topology.hostlist import compress
    from ..run.directory import RunDirectory
    from ..run.pretrained.resolving import resolve_settings
    from ..run.requests import Stage

    config, overrides, script = _split_off_script([config, *(overrides or [])])
    settings = resolve_settings(config, overrides)
    run = RunDirectory.of(settings)
    is_live = has_batch_job(run)
    preflight = check_submission(settings, script, is_live=is_live)
    for warning in preflight.warnings:
        log.warning(warning)
    excluded = excluded_by_history(settings)
    if excluded.nodes:
        log.warning(f"history excludes {compress(sorted(excluded.nodes))}; see `outlast nodes`")
    if dry_run:
        print(Submission.next_of(run).render(settings, script), end="")
    preflight.raise_problems()
    if is_live and not dry_run:
        staged = freeze_next_job(settings, script, excluded)
        reply = request_client(run).send(Stage(staged.number), wait=True)
        print(f"{run.root} trains on, and {reply.text}" if reply.done else reply.text)
    elif not dry_run:
        job = submit_first_job(settings, script, excluded)
        print(f"Submitted job {job}. Its output goes to {run.jobs / f'{job}.log'}")
        if reason := first_pending_reason(job):
            print(f"It waits: {reason}")
        print(f"Follow it with: outlast status {shlex.quote(str(run.root))} --watch")


def stop(run: Run) -> None:
    """Save a run at its next step and stop it, or cancel its queued job. Returns once it has."""
    from ..report.status import headline, read_status
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state

    directory = RunDirectory.existing(run)
    result = request_client(directory).stop()
    if result.waiting_request:
        print(f"asked: its next job will stop as soon as it starts ({result.waiting_request})")
        return
    found = read_status(directory)
    if not result.was_active:
        print(f"not running: {headline(found)}")
        return
    print(headline(found))
    state = read_state(directory.journal)
    if state.started and state.workload.has_snapshots:
        saved = max(directory.checkpoints.steps(), default=0)
        if saved < state.step:
            last = f"The last checkpoint is of step {saved}" if saved else "There is no checkpoint"
            print(f"Step {state.step} was not saved. {last}.")
    if found.state in ("failed", "lost"):
        raise typer.Exit(1)
