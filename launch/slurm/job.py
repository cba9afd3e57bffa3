"""The Slurm job that this process runs in."""

import os
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ...run.settings import Settings
from ...run.system.files import is_there
from ...run.system.logs import log
from ...run.system.outages import once_storage_answers
from ..policy.moving import QueueForecast
from ..scheduler import Exclusions, FullSizeState, JobCancelled, JobStatus
from .batch_script import SUBMISSION
from .commands import retry_forever
from .full_size import forecast_full_size, may_gain_by_leaving
from .job_chain import JobChain, forget_job_chain
from .queue import JobRecord, find_job, spare_jobs_from
from .site import drained
from .spare_jobs import SlurmSpareJobs
from .submission import Submission


class SlurmJob:
    """Implements `Job` for the allocation in SLURM_JOB_ID, for its supervisor and sentinels."""

    def __init__(self, settings: Settings) -> None:
        self.id = os.environ["SLURM_JOB_ID"]
        self.restarts = restart_count()
        record = find_job(self.id)
        if record is None or not record.nodes:
            raise UserError(
                f"SLURM_JOB_ID={self.id} is not a running job. To train here, try "
                "slurm.enabled=false."
            )
        self.record = record
        self.eligible_at = record.eligible_at
        self.is_batch = record.is_batch
        self._settings = settings
        self._run = RunDirectory.of(settings)
        self.was_submitted = SUBMISSION in os.environ
        self.submission = (
            Submission(Path(os.environ[SUBMISSION]))
            if self.was_submitted
            else Submission.next_of(self._run)
        )
        self.agents_done = self._run.jobs / f"{self.id}-dismissed-{self.restarts}"
        """A file that tells the sentinels that the agents have nothing left to save."""
        self.spare_jobs: SlurmSpareJobs | None = None
        """The scheduler sets it, so that drains of those jobs' nodes are seen too."""
        self._job_chain = JobChain(settings, self.submission, self.id, self.restarts)

    def prepare(self, script: Sequence[str]) -> None:
        """Readies the job's files, and freezes code and settings unless `outlast submit` has."""
        if not self.was_submitted:
            self.submission.freeze(with_job_options(self._settings, self.record), script)
            if not self.restarts:
                forget_job_chain(self._run, self.id)
        if self.restarts:  # one that its earlier start queued would wait for a hand-over
            self._job_chain.withdraw_full_size()
        self.agents_done.unlink(missing_ok=True)

    def await_turn(self) -> None:
        """Returns once the run is this job's, if it has started beside the job that queued it."""
        if self.was_submitted:
            self._job_chain.await_turn()

    def is_unwanted(self) -> bool:
        """Whether this job was queued to follow one that the user then cancelled."""
        return self.was_submitted and self._job_chain.is_unwanted()

    def outlives(self, job: str) -> bool:
        if job == self.id:
            return is_requeued_batch_script()
        if (predecessor := self._job_chain.predecessor()) and predecessor[0] == job:
            return True
        other = retry_forever(lambda: find_job(job))
        return other is not None and other.has_ended

    def status(self) -> JobStatus:
        record = find_job(self.id)
        if record is None:
            return JobStatus("cancelled", 0.0, 0.0, [], {})
        ending = self._job_chain.ending(record)
        nodes = record.nodes
        left = record.seconds("TimeLeft")
        limit = record.seconds("TimeLimit")
        if record["PreemptTime"] and record.is_live:  # it has only the grace time
            left = min(left, max(record.time("EndTime") - time.time(), 0.0))
        lent = self.spare_jobs.nodes if self.spare_jobs else []
        draining = drained([*nodes, *lent]) if nodes and not ending else {}
        return JobStatus(ending, left, limit, nodes, draining)

    def queue_successor(self, exclude: Exclusions) -> str:
        self._require_batch()
        return self._job_chain.queue(exclude)

    def hand_over(self, exclude: Exclusions, stalled_at: int | None) -> str:
        self._require_batch()
        return self._job_chain.hand_over(exclude, stalled_at)

    def end_run_here(self) -> None:
        self._job_chain.end_run_here()

    def forecast_full_size(
        self, held: Collection[str], exclude: Exclusions, within_quota: bool
    ) -> QueueForecast:
        forecast = forecast_full_size(self.submission, held, exclude, within_quota)
        if forecast.wait is not None and self.spare_jobs and (record := find_job(self.id)):
            spare_jobs = spare_jobs_from(self.submission.folder.parent, self.id)
            if not may_gain_by_leaving(record, spare_jobs, self._settings.cluster.nodes):
                return QueueForecast(can_start_beside=False)
        return forecast

    def queue_full_size(self, exclude: Exclusions, wait_limit: float | None) -> str:
        return self._job_chain.queue_full_size(exclude, wait_limit)

    def full_size_state(self) -> FullSizeState:
        return self._job_chain.full_size_state()

    def successor_has_started(self) -> bool:
        return self._job_chain.successor_has_started()

    def withdraw_full_size(self) -> None:
        self._job_chain.withdraw_full_size()

    def end(self) -> None:
        """Cancels this job, and leaves its successor to go on."""
        self._job_chain.end_job()

    def _require_batch(self) -> None:
        if not self.is_batch:
            raise JobCancelled(
                "an interactive allocation has no next job; `outlast submit` goes on"
            )


def become_newest_submission(settings: Settings) -> None:
    """Replaces this process by the batch script of the run's newest submission, if it has a newer.

    So a job that was queued before a restart or a `submit` keeps its place, and runs the new code.
    """
    run, timeout = RunDirectory.of(settings), settings.watchdog.storage_seconds
    if newer := once_storage_answers(lambda: _newer_submission(run), timeout):
        log.info(f"the run has been given new code since this job was queued: {newer.folder}")
        os.chdir(newer.read_origin().working_folder)
        sys.stdout.flush()
        os.execvp("bash", ["bash", str(newer.script)])


def _newer_submission(run: RunDirectory) -> Submission | None:
    if (folder := Path(os.environ.get(SUBMISSION, ""))).parent == run.jobs:
        newest = Submission(folder).newest()
        return None if newest.folder == folder else newest
    # A job from plain sbatch has no submission of its own, and meets one only if it is requeued.
    state = read_state(run.journal) if is_requeued_batch_script() else None
    if not (state and state.started and state.started.job == os.environ["SLURM_JOB_ID"]):
        return None
    newest = Submission.numbered(run, state.newest_submission or 0)
    if not is_there(newest.script):
        return None
    is_new = newest.number == state.staged or newest.read_origin().replaces is not None
    return newest if is_new else None


def restart_count() -> int:
    """Gives how often Slurm had requeued this job when its script began."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def is_requeued_batch_script() -> bool:
    """Whether this is the script of a requeued job, whose earlier start must therefore be over."""
    return restart_count() > 0 and "SLURM_STEP_ID" not in os.environ


def with_job_options(settings: Settings, record: JobRecord) -> Settings:
    """Adds what the user told sbatch directly to the settings, for the jobs that follow."""
    slurm = settings.slurm
    columns = {"account": "Account", "partition": "Partition", "qos": "QOS", "time": "TimeLimit"}
    found = {key: record[name] for key, name in columns.items() if record[name]}
    given = {key: getattr(slurm, key) for key in columns if getattr(slurm, key)}
    others = {"constraint": "Feature", "reservation": "Reservation", "network": "Network"}
    further = {option: record[name] for option, name in others.items()}
    options = (*(f"--{name}={value}" for name, value in further.items() if value), *slurm.options)
    merged = slurm.model_copy(update=found | given | {"options": options})
    return settings.model_copy(update={"slurm": merged})
