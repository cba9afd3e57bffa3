"""Queueing a run and withdrawing it. What can fail does so now, not after a night in the queue."""

import re
import shutil
from collections.abc import Callable, Sequence

from ...run.control.opening import is_finished, refuse_if_foreign, refuse_to_lose_work, stop_waiting
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ...run.journal.writing import refuse_if_live
from ...run.plan.cards import CARDS, check_card
from ...run.plan.fit import fit
from ...run.plan.saving import checkpoint_bytes, checkpoints_kept
from ...run.pretrained.fetching import fetch_weights
from ...run.schedule import check_schedule
from ...run.schedule.data import check_run_data
from ...run.settings import Settings
from ...run.settings.kernels import check_kernels
from ...run.text import size
from ..scheduler import Exclusions
from .commands import SlurmRefused, call
from .images import check_image, fetch_image
from .job_chain import forget_job_chain
from .queue import jobs_from
from .resizing import cancel_resizers
from .site import with_architecture
from .submission import Submission, note_queued


def check(settings: Settings, script: Sequence[str]) -> tuple[list[str], list[str]]:
    """Gives what is worth knowing, and all that would make the job fail."""
    run = RunDirectory.of(settings)
    checks: list[Callable[[], list[str] | None]] = [
        lambda: _check_run(settings, script, run),
        lambda: check_image(settings),
        lambda: _check_node_count(settings),
    ]
    if not script:
        checks += [
            lambda: check_kernels(settings),
            lambda: _check_gpu(settings),
            lambda: _check_disk(settings, run),
        ]
    notes, problems = [], []
    for each in checks:
        try:
            notes += each() or []
        except UserError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"run.dir={run.root}: {error.strerror} ({error.filename})")
    return notes, problems


def submit(settings: Settings, script: Sequence[str], exclude: Exclusions) -> str:
    run = RunDirectory.of(settings)
    if jobs := jobs_from(run.jobs):
        raise UserError(
            f"{run.root} already has job {jobs[0]['JobID']} ({jobs[0]['State'].lower()}). "
            "Stop it with `outlast stop`, or choose another run.dir."
        )
    settings = with_architecture(settings)
    if not script:  # compute nodes often have no network
        fetch_weights(settings)
    submission = Submission.next_of(run)
    submission.freeze(fetch_image(settings, run.jobs), script)
    forget_job_chain(run)
    try:
        job = submission.submit(exclude)
    except SlurmRefused:
        shutil.rmtree(submission.folder)
        raise
    note_queued(run, job)
    return job


def withdraw(run: RunDirectory, state: str) -> bool:
    """Cancels the jobs of a run that has no supervisor. Gives whether it was waiting for one."""
    queued = state == "queued"
    if not run.jobs.is_dir() or not (queued or shutil.which("squeue")):
        return False
    jobs = jobs_from(run.jobs)
    if state not in ("queued", "lost"):  # then one that still runs is just ending
        jobs = [job for job in jobs if job["State"] == "PENDING"]
    if jobs:
        call("scancel", *(job["JobID"] for job in jobs))
        cancel_resizers([job["JobID"] for job in jobs])
    if queued:
        stop_waiting(run, Submission.all_of(run)[-1].read_settings())
        run.submitted_job.unlink(missing_ok=True)
    return queued or bool(jobs)


def _check_run(settings: Settings, script: Sequence[str], run: RunDirectory) -> list[str]:
    if not settings.slurm.enabled:
        raise UserError("slurm.enabled=false: a job would use only one of its nodes")
    refuse_if_live(run.journal)
    refuse_if_foreign(run)
    past = read_state(run.journal)
    refuse_to_lose_work(run, past, settings, script)
    data = None if script else check_run_data(settings, past)
    changes = check_schedule(past, settings, data.fingerprint if data else "", script)
    if is_finished(past, settings, script):
        raise UserError(f"{run.root} is finished. Raise train.steps, or choose another run.dir.")
    return changes + [f"warning: {warning}" for warning in (data.warnings if data else ())]


def _check_node_count(settings: Settings) -> None:
    least = settings.cluster.fewest_nodes
    for option in settings.slurm.options:
        if (asked := re.match(r"--nodes=(\d+)\b", option)) and int(asked[1]) < least:
            raise UserError(f"slurm.options has {option}, and the run needs {least} nodes")


def _check_gpu(settings: Settings) -> None:
    name = settings.slurm.gpu
    if name == "unknown" or settings.train.device == "cpu":
        return
    if name not in CARDS:
        raise UserError(f"slurm.gpu={name}: should be one of {', '.join(CARDS)}, or unknown")
    check_card(settings, CARDS[name])
    room = fit(settings, CARDS[name])
    if not room.fits:
        raise UserError(
            f"on {room.worst_nodes} nodes, a GPU needs an estimated "
            f"{size(room.worst_bytes + room.reserve_bytes)}, and slurm.gpu={name} has "
            f"{size(room.capacity_bytes)}. `outlast plan` lists layouts that fit, and "
            "slurm.gpu=unknown skips this check."
        )


def _check_disk(settings: Settings, run: RunDirectory) -> list[str]:
    existing = next(folder for folder in (run.root, *run.root.parents) if folder.exists())
    free, each = shutil.disk_usage(existing).free, checkpoint_bytes(settings)
    # The oldest goes only once a new one is complete.
    held = len(run.checkpoints.steps())
    soon = max(settings.checkpoint.keep + 1 - held, 1) * each
    in_the_end = (checkpoints_kept(settings) + 1 - held) * each
    if soon > free:
        raise UserError(
            f"checkpoints of {size(each)} need {size(soon)} more, and {existing} has {size(free)} "
            "free. Lower checkpoint.keep, or choose another run.dir."
        )
    if in_the_end > free:
        return [f"with its milestones the run needs {size(in_the_end)}, and {size(free)} is free"]
    return []
