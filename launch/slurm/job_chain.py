"""The job that carries a run on. There is never more than one, and none after an scancel.

It is a new job, since Slurm holds a requeued one back for two minutes.
"""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Literal

import msgspec

from ...run.directory import RunDirectory
from ...run.settings import Settings
from ...run.system.files import is_there, names_in, write_atomically
from ...run.system.logs import log
from ..scheduler import Exclusions, JobCancelled, JobEndReason
from .commands import CALL_SECONDS, SlurmBusy, SlurmRefused, call, call_once
from .node_range import is_adjustable
from .queue import JobRecord, find_job
from .resizing import cancel_resizers
from .site import SiteConfig
from .submission import Submission, TooFewNodes, note_queued

# The next job waits this long at most: with a dead node, this one takes SlurmdTimeout to complete.
_COMPLETING_MINUTES = 2
# Or this long, where an epilog may still hold sound nodes that it would then start without.
_EPILOG_MINUTES = 30
# Not in the record, which a slower sentinel may write again.
_ENDED_BY_US = "ended-by-outlast"


class Record(msgspec.Struct):
    successor: str | None = None
    state: Literal["queued", "handed_over", "called_off"] = "queued"
    stalled_at: int | None = None
    """The furthest step, if this job got no further than the one before."""
    version: Literal[1] = 1


def forget_job_chain(run: RunDirectory, job: str = "*") -> None:
    """Job ids come round again, and begin anew on another cluster."""
    for claim in run.jobs.glob(f"after-{job}"):
        shutil.rmtree(claim)


class JobChain:
    def __init__(self, settings: Settings, submission: Submission, job: str, restarts: int) -> None:
        self._settings, self._run = settings, RunDirectory.of(settings)
        self._submission, self._job, self._restarts = submission, job, restarts
        self._claim = self._run.jobs / f"after-{job}"
        self._grace_ends, self._claimed = 0.0, False

    def ending(self, job: JobRecord) -> JobEndReason | None:
        """Why this job is being ended, by its record and those seen before."""
        if job.is_live:
            self._grace_ends = job.time("EndTime") if job["PreemptTime"] else 0.0
        return job.ending(self._restarts, self._grace_ends)

    def predecessor(self) -> tuple[str, Record] | None:
        found = (each for each in self._records().items() if each[1].successor == self._job)
        return next(found, None)

    def is_unwanted(self) -> bool:
        """Whether this job was queued for one that the user then cancelled."""
        if (found := self.predecessor()) is None:
            return False
        job, record = found
        if record.state == "called_off":
            return True
        ended_by_us = is_there(self._claim.with_name(f"after-{job}") / _ENDED_BY_US)
        return not ended_by_us and _final_state(job).startswith("CANCELLED")

    def queue(self, exclude: Exclusions) -> str:
        """Makes sure that the successor is waiting, and that it will avoid these nodes."""
        if successor := self._claim_or_read().successor:
            waiting = find_job(successor)
            if waiting is None or waiting["State"] == "CANCELLED":
                raise JobCancelled(f"its next job, {successor}, was cancelled")
            if exclude.nodes:
                _update(successor, *self._submission.updates(exclude, resized=True))
            return successor
        try:
            # A job that has handed the run on may linger, as when its nodes have died.
            earlier = [job for job, record in self._records().items() if record.successor]
            successor = self._submission.submit(
                exclude, f"--dependency=afterany:{self._job}", besides=[self._job, *earlier]
            )
        except Exception:
            self._write(Record())
            raise
        self._write(Record(successor))
        return successor

    def hand_over(self, exclude: Exclusions, stalled_at: int | None) -> str:
        """Gives the job that goes on."""
        job = find_job(self._job)
        if successor := self._handed_over_to():
            return successor
        if job is None or self._was_cancelled(job):
            self._cancel_successor()
            raise JobCancelled(f"job {self._job} was cancelled")
        self._refuse_to_go_round(stalled_at)
        requeued = job.was_requeued(self._restarts)
        if requeued and "held" in job["Reason"].lower():  # by a person, who will release it
            self._cancel_successor()
            note_queued(self._run, self._job)
            return self._job
        try:
            successor = self.queue(exclude)
        except TooFewNodes:
            raise
        except SlurmRefused as error:  # some sites allow no sbatch from a job, or no second job
            log.warning(f"job {self._job} is requeued instead, as {error}")
            try:
                return self._requeue(exclude, stalled_at, requeued)
            except SlurmRefused as second:
                raise SlurmRefused(f"{error}, and {second}") from None
        self._write(Record(successor, "handed_over", stalled_at))
        note_queued(self._run, successor)
        if requeued:
            self.end_job()
        else:
            minutes = int(job.seconds("TimeUsed") // 60) + self._minutes_to_complete()
            _update(successor, f"Dependency=afterany:{self._job}?after:{self._job}+{minutes}")
            if job["PreemptTime"]:  # or Slurm would requeue it as the grace time ends
                _update(self._job, "Requeue=0")
        return successor

    def end_run_here(self) -> None:
        """The run ends with this job, unless a sentinel has already passed it on."""
        if self._handed_over_to():
            return
        self._cancel_successor()
        if (job := find_job(self._job)) and job.was_requeued(self._restarts):
            call("scancel", self._job)

    def end_job(self) -> None:
        """Cancels this job, in a way that its successor does not take for the user's wish."""
        job = find_job(self._job)
        if job and (job.is_live or job.was_requeued(self._restarts)):
            if is_there(self._claim):
                (self._claim / _ENDED_BY_US).touch()
            call("scancel", self._job)

    def _minutes_to_complete(self) -> int:
        may_shrink = is_adjustable(self._settings) or self._settings.slurm.option("--nodes")
        return (
            _EPILOG_MINUTES if may_shrink and SiteConfig.ask().has_epilog else _COMPLETING_MINUTES
        )

    def _was_cancelled(self, job: JobRecord) -> bool:
        if self.ending(job) == "cancelled":
            return True
        if job["State"] != "COMPLETING" or not job.was_requeued(self._restarts):
            return False
        # It looks the same if it has been cancelled since, but then refuses any change.
        try:
            call("scontrol", "update", f"JobId={self._job}", "Requeue=1")
        except SlurmRefused as error:
            return "already finished" in str(error)
        return False

    def _requeue(self, exclude: Exclusions, stalled_at: int | None, already: bool) -> str:
        self._write(Record(None, "handed_over", stalled_at))
        if not already:
            call("scontrol", "requeue", self._job)
        _update(self._job, *self._submission.updates(exclude, resized=False))
        note_queued(self._run, self._job)
        return self._job

    def _handed_over_to(self) -> str | None:
        record = _read(self._claim)
        return record.successor if record and record.state == "handed_over" else None

    def _cancel_successor(self) -> None:
        if (record := _read(self._claim)) and record.successor:
            self._write(Record(record.successor, "called_off"))
            call("scancel", record.successor)
            cancel_resizers([record.successor])

    def _refuse_to_go_round(self, stalled_at: int | None) -> None:
        most = self._settings.recovery.max_restarts
        alike = [job for job, each in self._records().items() if each.stalled_at == stalled_at]
        earlier = sum(self._restarts if job == self._job else 1 for job in alike)
        if stalled_at is not None and earlier >= most:
            self._cancel_successor()
            raise SlurmRefused(
                f"{most + 1} jobs in a row reached no new step (recovery.max_restarts={most})"
            )

    def _claim_or_read(self) -> Record:
        """mkdir picks who submits. The others wait for its word, unless it has died too."""
        try:
            self._claim.mkdir()
            self._claimed = True
        except FileExistsError:
            # Its own claim has no record if the disk was full.
            deadline = time.monotonic() + (0 if self._claimed else 2 * CALL_SECONDS)
            while not _read(self._claim) and time.monotonic() < deadline:
                time.sleep(0.2)
        return _read(self._claim) or Record()

    def _records(self) -> dict[str, Record]:
        folder = self._run.jobs
        claims = [folder / name for name in names_in(folder) if name.startswith("after-")]
        return {c.name.removeprefix("after-"): record for c in claims if (record := _read(c))}

    def _write(self, record: Record) -> None:
        self._claim.mkdir(exist_ok=True)
        write_atomically(self._claim / "record.json", msgspec.json.encode(record))


def _read(claim: Path) -> Record | None:
    try:
        return msgspec.json.decode((claim / "record.json").read_bytes(), type=Record)
    except FileNotFoundError:
        return None


def _update(job: str, *changes: str) -> None:
    """These only spare the run a delay, and Slurm may put them off for good on a shrunk job."""
    try:
        call_once("scontrol", "update", f"JobId={job}", *changes)
    except (SlurmBusy, SlurmRefused) as error:
        log.warning(f"job {job} keeps its {changes[0].partition('=')[0]}: {error}")


def _final_state(job: str) -> str:
    if record := find_job(job):
        return record["State"]
    with contextlib.suppress(SlurmRefused):  # the site keeps no accounts
        return call("sacct", "-nXP", "--format=State", f"--jobs={job}")
    return ""
