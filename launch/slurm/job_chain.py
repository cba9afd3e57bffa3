"""The chain of jobs in which a run trains: each queues its successor, which carries the run on.

A job never has more than one successor, and none after an scancel. The successor is a new job,
since Slurm holds a requeued one back for two minutes.

A job's supervisor and its sentinels may all try to queue it at once. They agree through a claim,
the folder `jobs/after-JOB`: whoever creates it submits, and writes the id there for the others.

The successor of a shrunken run may be a full-size job with no dependency. That one starts beside
its predecessor, says so in the claim, and touches nothing until it has been handed the run.

A successor waits up to two minutes for the last job to leave its nodes, or half an hour if the site
has an epilog.
"""

import contextlib
import itertools
import shutil
import threading
import time
from pathlib import Path
from typing import Literal

import msgspec

from ...run.directory import RunDirectory
from ...run.journal.pulse import live_owner
from ...run.journal.reading import epochs
from ...run.settings import Settings
from ...run.system.files import is_there, names_in, write_atomically
from ...run.system.logs import log
from ..scheduler import Exclusions, FullSizeState, JobCancelled, JobEndReason
from .commands import CALL_SECONDS, SlurmBusy, SlurmRefused, call, call_once, retry
from .full_size import waits_for_our_share
from .queue import JobRecord, find_job
from .resizing import cancel_resizers, is_adjustable
from .site import SiteConfig
from .submission import Submission, TooFewNodes, note_queued

# The next job waits this long at most: with a dead node, this one takes SlurmdTimeout to complete.
_COMPLETING_MINUTES = 2
# Or this long, where an epilog may still hold sound nodes that it would then start without.
_EPILOG_MINUTES = 30
# Marks a job that Outlast itself cancelled. It is a file of its own, since a slower sentinel may
# write the record again.
_ENDED_BY_US = "ended-by-outlast"
# Marks a full-size successor that has started, and waits for the run.
_STARTED = "successor-started"
_TURN_SECONDS = 0.5
_LOOKS_PER_SLURM_CALL = 20


class SuccessorRecord(msgspec.Struct):
    """What a job has done about its successor. It is the record.json in the job's claim."""

    successor: str | None = None
    """None if sbatch failed, or the job was requeued instead."""
    state: Literal["queued", "handed_over", "called_off"] = "queued"
    """The successor only waits, or has been given the run, or has been cancelled."""
    stalled_at: int | None = None
    """The furthest step, if this job got no further than the one before."""
    move: Literal["beside", "after"] | None = None
    """Set for a full-size successor, which starts beside this job or after it."""
    version: Literal[1] = 1


def forget_job_chain(run: RunDirectory, job: str = "*") -> None:
    """Deletes the claim of one job, or of all. Ids come round again, and differ by cluster."""
    for claim in run.jobs.glob(f"after-{job}"):
        shutil.rmtree(claim)


class JobChain:
    """One job's place in the chain: finds its predecessor, and queues or cancels its successor."""

    def __init__(self, settings: Settings, submission: Submission, job: str, restarts: int) -> None:
        self._settings = settings
        self._run = RunDirectory.of(settings)
        self._submission = submission
        self._job = job
        self._restarts = restarts
        self._claim = self._run.jobs / f"after-{job}"
        self._grace_ends = 0.0
        self._made_claim = False
        self._lock = threading.RLock()
        """A supervisor's calls come from several threads, and may outlast whoever made them."""

    def ending(self, job: JobRecord) -> JobEndReason | None:
        """Gives why this job is being ended, judging by its record and those seen before."""
        if job.is_live:
            self._grace_ends = job.time("EndTime") if job["PreemptTime"] else 0.0
        return job.ending(self._restarts, self._grace_ends)

    def predecessor(self) -> tuple[str, SuccessorRecord] | None:
        """Gives the id and the record of the job that queued this one, if any did."""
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

    def await_turn(self) -> None:
        """Returns once the job that queued this one has let go of the run, or has ended."""
        if (found := self.predecessor()) is None or found[1].move != "beside":
            return
        job = found[0]
        claim = self._claim.with_name(f"after-{job}")
        log.info(f"job {self._job} is ready to take the run over from job {job}")
        handed_over_at = None
        for look in itertools.count():
            with contextlib.suppress(OSError):  # an exit would leave the run with no next job
                record = _read(claim)
                if record is None or record.successor != self._job or record.state == "called_off":
                    return
                (claim / _STARTED).touch()
                if record.state == "handed_over":
                    # The supervisor has yet to journal its end, unless it has died.
                    handed_over_at = handed_over_at or time.monotonic()
                    is_overdue = time.monotonic() - handed_over_at > 60 * _COMPLETING_MINUTES
                    journal = self._run.journal
                    if is_overdue or not live_owner(journal, max(epochs(journal))):
                        return
                if look % _LOOKS_PER_SLURM_CALL == 0 and _has_left_its_nodes(job, claim):
                    return
            time.sleep(_TURN_SECONDS)

    def queue_full_size(self, exclude: Exclusions, wait_limit: float | None) -> str:
        """Makes the successor a full-size job that avoids these nodes, and gives its id.

        With a `wait_limit` it follows this job, and is widened to the usual sizes after so long.
        """
        with self._lock:
            record = _read(self._claim) or SuccessorRecord()
            if record.state != "queued":
                raise JobCancelled(f"job {self._job} is ending")
            if record.successor and record.move:
                _update(record.successor, f"ExcNodeList={self._submission.exclusion(exclude)}")
                return record.successor
            if record.successor and not record.move:
                _refuse_if_cancelled(record.successor)
            # Submitted first, so that a refusal leaves a job that was queued ahead in its place.
            options = [] if wait_limit is None else [self._dependency()]
            successor = self._submit(exclude, *options, full_size=True, replacing=record.successor)
            self._claim.mkdir(exist_ok=True)
            (self._claim / _STARTED).unlink(missing_ok=True)
            try:
                self._write(SuccessorRecord(successor, move="after" if options else "beside"))
            except OSError:
                call("scancel", successor)
                raise
            if record.successor:
                call("scancel", record.successor)
                cancel_resizers([record.successor])
            if wait_limit is not None:
                self._submission.resizer(successor).queue_widening(wait_limit, *options)
            return successor

    def full_size_state(self) -> FullSizeState:
        """Asks how the full-size successor stands."""
        record = _read(self._claim)
        if not (record and record.successor and record.state == "queued"):
            return "ended"
        job = find_job(record.successor)
        if job is None or job.has_ended:
            return "cancelled" if job and job["State"] == "CANCELLED" else "ended"
        if job.is_live and not job["PreemptTime"] and self.successor_has_started():
            return "started"
        (self._claim / _STARTED).unlink(missing_ok=True)  # Slurm may have requeued it
        return "over_quota" if waits_for_our_share(job["Reason"]) else "waiting"

    def successor_has_started(self) -> bool:
        return is_there(self._claim / _STARTED)

    def withdraw_full_size(self) -> None:
        """Cancels a full-size successor, and gives up the claim so that another may be queued."""
        with self._lock:
            if (record := _read(self._claim)) and record.move and record.state != "handed_over":
                self._cancel_successor()
                (self._claim / "record.json").unlink()
                shutil.rmtree(self._claim, ignore_errors=True)
                self._made_claim = False

    def queue(self, exclude: Exclusions) -> str:
        """Makes sure that a successor can follow this job without these nodes, and gives its id."""
        with self._lock:
            record = self._claim_or_read()
            if record.successor and self._is_outdated(record.successor):
                self._write(SuccessorRecord())  # first, or the scancel would pass for the user's
                call("scancel", record.successor)
                cancel_resizers([record.successor])
            elif record.successor and record.move:
                if self._keep_full_size(record.successor, record, exclude):
                    return record.successor
                call("scancel", record.successor)
            elif successor := record.successor:
                _refuse_if_cancelled(successor)
                if exclude.nodes:
                    _update(successor, *self._submission.scontrol_changes(exclude, resized=True))
                return successor
            try:
                successor = self._submit(exclude, self._dependency())
            except Exception:
                self._write(SuccessorRecord())
                raise
            self._write(SuccessorRecord(successor))
            return successor

    def hand_over(self, exclude: Exclusions, stalled_at: int | None) -> str:
        """Gives the run to the job that goes on with it, and gives that job's id.

        That is the successor, or this job again where it is held or sbatch is refused. `stalled_at`
        is the run's furthest step if this job added none. Raises `JobCancelled` if the user wants
        no further job, and `SlurmRefused` if none can follow.
        """
        job = find_job(self._job)
        if successor := self._handed_over_to():
            return successor
        if job is None or self._was_cancelled(job):
            self._cancel_successor()
            raise JobCancelled(f"job {self._job} was cancelled")
        self._refuse_if_stalled(stalled_at)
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
                return self._requeue(job, exclude, stalled_at, requeued)
            except SlurmRefused as second:
                raise SlurmRefused(f"{error}, and {second}") from None
        move = (_read(self._claim) or SuccessorRecord()).move
        self._write(SuccessorRecord(successor, "handed_over", stalled_at, move))
        note_queued(self._run, successor)
        if requeued:
            self.end_job()
        else:
            minutes = int(job.seconds("TimeUsed") // 60) + self._minutes_to_complete()
            if not (move and self.successor_has_started()):
                after = f"afterany:{job.address}?after:{job.address}+{minutes}"
                _update(successor, f"Dependency={after}")
            if job["PreemptTime"]:  # or Slurm would requeue it as the grace time ends
                _update(job.address, "Requeue=0")
        return successor

    def end_run_here(self) -> None:
        """Lets no job follow this one, unless a sentinel has already handed the run over."""
        if self._handed_over_to():
            return
        with self._lock:
            self._cancel_successor()
        if (job := find_job(self._job)) and job.was_requeued(self._restarts):
            call("scancel", job.address)

    def end_job(self) -> None:
        """Cancels this job, in a way that its successor does not take for the user's wish."""
        job = find_job(self._job)
        if job and (job.is_live or job.was_requeued(self._restarts)):
            if is_there(self._claim):
                (self._claim / _ENDED_BY_US).touch()
            call("scancel", job.address)

    def _submit(
        self,
        exclude: Exclusions,
        *options: str,
        full_size: bool = False,
        replacing: str | None = None,
    ) -> str:
        # A job that has handed the run on may linger, as when its nodes have died.
        earlier = [job for job, record in self._records().items() if record.successor]
        besides = [self._job, *earlier, *filter(None, [replacing])]
        return self._submission.newest().submit(
            exclude, *options, besides=besides, full_size=full_size
        )

    def _is_outdated(self, successor: str) -> bool:
        """Whether it waits with options that have been replaced. New code alone is no cause."""
        if (newest := self._submission.newest()) == self._submission:
            return False
        if (job := find_job(successor)) is None or not job.is_pending:
            return False
        return newest.needs_another_job_than(Submission(Path(job["Command"]).parent))

    def _dependency(self) -> str:
        own = find_job(self._job)
        return f"--dependency=afterany:{own.address if own else self._job}"

    def _keep_full_size(self, successor: str, record: SuccessorRecord, exclude: Exclusions) -> bool:
        """Readies a full-size successor for this job's end. False if another must be queued.

        One that still waits beside this job keeps its place in the queue. But no run will be
        training meanwhile, so it must settle for the usual sizes.
        """
        job = find_job(successor)
        if job is None or record.state == "called_off" or not (job.is_live or job.is_pending):
            return False
        if job.is_live:
            return True
        dependency = self._dependency()
        _update(successor, f"ExcNodeList={self._submission.exclusion(exclude)}")
        if record.move == "after":
            return True
        _update(successor, dependency.replace("--dependency", "Dependency"))
        cancel_resizers([successor])
        if self._submission.resizer(successor).widen(dependency):
            return True
        return (job := find_job(successor)) is not None and job.is_live

    def _minutes_to_complete(self) -> int:
        """Gives how long the successor should wait for this job to leave its nodes."""
        may_shrink = is_adjustable(self._settings) or self._settings.slurm.option("--nodes")
        if may_shrink and SiteConfig.ask().has_epilog:
            return _EPILOG_MINUTES
        return _COMPLETING_MINUTES

    def _was_cancelled(self, job: JobRecord) -> bool:
        if self.ending(job) == "cancelled":
            return True
        if job["State"] != "COMPLETING" or not job.was_requeued(self._restarts):
            return False
        # It looks the same if it has been cancelled since, but then refuses any change.
        return retry(lambda: _has_finished(job))

    def _requeue(
        self, job: JobRecord, exclude: Exclusions, stalled_at: int | None, already: bool
    ) -> str:
        self._write(SuccessorRecord(None, "handed_over", stalled_at))
        if not already:
            call("scontrol", "requeue", job.address)
        _update(job.address, *self._submission.scontrol_changes(exclude, resized=False))
        note_queued(self._run, self._job)
        return self._job

    def _handed_over_to(self) -> str | None:
        record = _read(self._claim)
        return record.successor if record and record.state == "handed_over" else None

    def _cancel_successor(self) -> None:
        if (record := _read(self._claim)) and record.successor:
            self._write(SuccessorRecord(record.successor, "called_off", move=record.move))
            call("scancel", record.successor)
            cancel_resizers([record.successor])

    def _refuse_if_stalled(self, stalled_at: int | None) -> None:
        """Ends the chain once too many jobs in a row have got no further than the same step."""
        most = self._settings.recovery.max_restarts
        alike = [job for job, each in self._records().items() if each.stalled_at == stalled_at]
        # A requeued job has one record for all of its starts.
        earlier = sum(self._restarts if job == self._job else 1 for job in alike)
        if stalled_at is not None and earlier >= most:
            self._cancel_successor()
            raise SlurmRefused(
                f"{most + 1} jobs in a row reached no new step (recovery.max_restarts={most})"
            )

    def _claim_or_read(self) -> SuccessorRecord:
        """Gives the record of whoever made the claim, or an empty one if this process must submit.

        It waits for another's record only so long, since that process may have died too.
        """
        try:
            self._claim.mkdir()
            self._made_claim = True
        except FileExistsError:
            # This process does not wait for itself: its claim has no record if the disk was full.
            deadline = time.monotonic() + (0 if self._made_claim else 2 * CALL_SECONDS)
            while not _read(self._claim) and time.monotonic() < deadline:
                time.sleep(0.2)
        return _read(self._claim) or SuccessorRecord()

    def _records(self) -> dict[str, SuccessorRecord]:
        """Reads every claim's record, by the id of its job."""
        folder = self._run.jobs
        claims = [folder / name for name in names_in(folder) if name.startswith("after-")]
        return {c.name.removeprefix("after-"): record for c in claims if (record := _read(c))}

    def _write(self, record: SuccessorRecord) -> None:
        self._claim.mkdir(exist_ok=True)
        write_atomically(self._claim / "record.json", msgspec.json.encode(record))


def _read(claim: Path) -> SuccessorRecord | None:
    try:
        return msgspec.json.decode((claim / "record.json").read_bytes(), type=SuccessorRecord)
    except FileNotFoundError:
        return None


def _refuse_if_cancelled(successor: str) -> None:
    job = find_job(successor)
    if job is None or job["State"] == "CANCELLED":
        raise JobCancelled(f"its next job, {successor}, was cancelled")


def _has_left_its_nodes(job: str, claim: Path) -> bool:
    """Whether a job that has not handed the run over never will. One that was requeued is ended."""
    record = find_job(job)
    if record and record.is_pending:
        (claim / _ENDED_BY_US).touch()
        call("scancel", record.address)
        return True
    return record is None or record.has_ended


def _update(job: str, *changes: str) -> None:
    """Tries once to change a job, and only warns if it cannot.

    These changes only spare the run a delay, and Slurm may put them off for good on a shrunk job.
    """
    try:
        call_once("scontrol", "update", f"JobId={job}", *changes)
    except (SlurmBusy, SlurmRefused) as error:
        log.warning(
            f"cannot set {' '.join(changes)} on job {job}, which may delay the run: {error}"
        )


def _has_finished(job: JobRecord) -> bool:
    """Tries a change that makes no difference, and gives whether Slurm says that it is too late."""
    try:
        call_once("scontrol", "update", f"JobId={job.address}", "Requeue=1")
    except SlurmBusy as error:
        if "DB index" not in str(error):  # which Slurm may say for good of a job that has shrunk
            raise
    except SlurmRefused as error:
        return "already finished" in str(error)
    return False


def _final_state(job: str) -> str:
    """Gives a job's state from the controller or else the accounts. Empty if neither has it."""
    if record := find_job(job):
        return record["State"]
    with contextlib.suppress(SlurmRefused):  # the site keeps no accounts
        return call("sacct", "-nXP", "--format=State", f"--jobs={job}")
    return ""
