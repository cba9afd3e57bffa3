"""Begins a run's chain of jobs, and cancels the jobs of a run that has no supervisor."""

import shutil
from collections.abc import Sequence

from ...run.control.opening import stop_waiting
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.saving.initial import fetch_source
from ...run.settings import Settings
from ...run.workload import Workload
from ..scheduler import Exclusions
from .commands import SlurmRefused, call
from .images import fetch_image
from .job_chain import forget_job_chain
from .queue import jobs_from
from .resizing import cancel_resizers
from .site import with_architecture
from .spare_jobs import cancel_spare_jobs
from .submission import Submission, note_queued


def freeze_submission(settings: Settings, script: Sequence[str]) -> Submission:
    """Fetches the weights and the image that a job will need, and freezes a new submission."""
    run, settings = RunDirectory.of(settings), with_architecture(settings)
    if Workload.of(script).uses_recipe:  # compute nodes often have no network
        fetch_source(settings)
    submission = Submission.next_of(run)
    submission.freeze(fetch_image(settings, run.jobs), script)
    return submission


def submit_first_job(settings: Settings, script: Sequence[str], exclude: Exclusions) -> str:
    """Freezes a new submission, begins a chain with a job that runs it, and gives the job's id."""
    run = RunDirectory.of(settings)
    if jobs := jobs_from(run.jobs):
        raise UserError(
            f"{run.root} already has job {jobs[0]['JobID']} ({jobs[0]['State'].lower()}). "
            "Stop it with `outlast stop`, or choose another run.dir."
        )
    submission = freeze_submission(settings, script)
    forget_job_chain(run)
    cancel_spare_jobs(run.jobs)
    try:
        job = submission.submit(exclude)
    except SlurmRefused:
        shutil.rmtree(submission.folder)
        raise
    note_queued(run, job)
    return job


def cancel_jobs(run: RunDirectory, state: str) -> bool:
    """Cancels the jobs of a run that has no supervisor. Gives whether it was waiting for one."""
    queued = state == "queued"
    if not run.submissions() or not (queued or shutil.which("squeue")):
        return False
    jobs = jobs_from(run.jobs)
    cancel_spare_jobs(run.jobs)
    if state not in ("queued", "lost"):  # then one that still runs is just ending
        jobs = [job for job in jobs if job["State"] == "PENDING"]
    if jobs:
        call("scancel", *(job["JobID"] for job in jobs))
        cancel_resizers([job["JobID"] for job in jobs])
    if queued:
        stop_waiting(run, Submission.all_of(run)[-1].read_settings())
        run.submitted_job.unlink(missing_ok=True)
    return queued or bool(jobs)
