"""Records why a chain of jobs has ended, when no supervisor is there to do so.

`outlast run` calls it for what it raises in a batch job, and a sentinel when no job can follow.
The batch script runs it as `python -m outlast.launch.slurm.ending FOLDER STAGE STATUS`, for what
goes wrong before or outside Python, with the log's last line in OUTLAST_LAST_LINE.
"""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ...run.control.opening import open_offline, refuse_if_foreign
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import Ended
from ...run.journal.reading import read_state
from ...run.journal.state import RunState
from ...run.pretrained.resolving import resolve_settings
from ...run.settings import Settings
from ...run.settings.loading import read_tree
from ...run.settings.stored import SETTINGS
from ...run.system.files import is_there
from ...run.system.logs import configure_logging, log
from ...run.system.processes import ProcessId
from ..hooks import Notifier
from .batch_script import SUBMISSION
from .job import is_requeued_batch_script, restart_count
from .queue import JobRecord, find_job, jobs_from

# A line of `log.error`, with or without its time, or the last line of a traceback.
_ERROR_LINE = re.compile(
    r"(?:[\d-]+ [\d:]+ )?outlast: (?!warning: )(.*)|([\w.]+(?:Error|Exception)\b.*)"
)


@dataclass
class EndingJob:
    """The job that this process runs in, as a `ScheduledJob` that needs no answer from Slurm."""

    id: str
    record: JobRecord | None
    """None if Slurm does not say."""
    eligible_at: float | None
    supervisor_is_gone: bool
    """Whether this job's own supervisor, if it had one, is known to be dead."""

    @classmethod
    def current(cls, *, supervisor_is_gone: bool) -> "EndingJob":
        job = os.environ["SLURM_JOB_ID"]
        record = _find_job_if_known(job)
        return cls(job, record, record.eligible_at if record else None, supervisor_is_gone)

    def outlives(self, job: str) -> bool:
        if job == self.id:
            return self.supervisor_is_gone or is_requeued_batch_script()
        other = _find_job_if_known(job)
        return other is not None and other.has_ended


def end_chain(settings: Settings, job: EndingJob, ended: Ended) -> None:
    """Writes `ended` in a segment of its own, and tells `recovery.notify_command`. Never raises.

    The journal is left alone if the run has a live supervisor, or the folder is not this job's.
    """
    run = RunDirectory.of(settings)
    try:
        past = read_state(run.journal)
        if _is_recorded(past, job):
            return
        _refuse_if_not_ours(run, past, job)
        journal, _ = open_offline(run, settings, trains=True, job=job)
        journal.write(ended)
        journal.close()
    except (UserError, OSError) as error:
        log.warning(f"the end of job {job.id} is not in the journal: {error}")
        if job.supervisor_is_gone and isinstance(error, UserError):
            return  # whoever has the run now, or raised this before, has told the user
    with contextlib.closing(Notifier(settings)) as notifier:
        notifier.observe(ended)


def report_error(config: str, overrides: Sequence[str], error: Exception) -> None:
    """Ends the chain with an error that `outlast run` has raised in a batch job.

    At a terminal it does nothing, since the user sees the error there.
    """
    if "SLURM_JOB_ID" in os.environ and not os.isatty(0):
        refused = isinstance(error, UserError)
        reason = str(error) if refused else f"{type(error).__name__}: {error}"
        _report(config, overrides, f"could not start: {reason}", refused, from_script=False)


def _report(
    config: str, overrides: Sequence[str], what: str, bad_input: bool, *, from_script: bool
) -> None:
    """Ends the chain as failed, unless something else has recorded that or carries the run on."""
    job = EndingJob.current(supervisor_is_gone=from_script)
    is_batch = job.record.is_batch if job.record else _is_frozen(config)
    if is_batch and (settings := _settings_to_report_with(config, overrides)):
        run = RunDirectory.of(settings)
        if not (_has_supervised(run) or _chain_is_decided_elsewhere(run, job)):
            end_chain(settings, job, Ended("failed", f"job {job.id} {what}", bad_input))


def _is_frozen(config: str) -> bool:
    """Whether these are the settings of the submission that this job runs."""
    return str(Path(config).parent) == os.environ.get(SUBMISSION)


def _settings_to_report_with(config: str, overrides: Sequence[str]) -> Settings | None:
    """Gives as much of the settings as can be read.

    Settings that are refused may still name the run's folder, and whom to tell.
    """
    with contextlib.suppress(UserError, OSError):
        return resolve_settings(config, overrides)
    wanted = ("run.dir=", "recovery.notify_command=")
    with contextlib.suppress(UserError, OSError, ValidationError, AttributeError):
        tree = read_tree(config, [each for each in overrides if each.startswith(wanted)])
        recovery = {"notify_command": tree.get("recovery", {}).get("notify_command", ())}
        return Settings.model_validate({"run": {"dir": tree["run"]["dir"]}, "recovery": recovery})
    if _is_frozen(config):
        return Settings.model_validate({"run": {"dir": str(Path(config).parents[2])}})
    return None


def _chain_is_decided_elsewhere(run: RunDirectory, job: EndingJob) -> bool:
    """Whether the user has cancelled this job, or it will run again, or the run has another."""
    if record := job.record:
        restarts = restart_count()
        if record.was_requeued(restarts) or record.ending(restarts) == "cancelled":
            return True
        with contextlib.suppress(UserError):
            return any(other["JobID"] != job.id for other in jobs_from(run.jobs))
    return False


def _has_supervised(run: RunDirectory) -> bool:
    """Whether this process was the supervisor, which records its end or leaves it to sentinels."""
    with contextlib.suppress(UserError, OSError):
        started = read_state(run.journal).started
        return started is not None and started.supervisor == ProcessId.current()
    return False


def _is_recorded(past: RunState, job: EndingJob) -> bool:
    """Whether this job's supervisor, or another of its sentinels, has recorded the end."""
    same_job = past.started is not None and past.started.job == job.id
    return job.supervisor_is_gone and same_job and past.state in ("finished", "stopped", "failed")


def _refuse_if_not_ours(run: RunDirectory, past: RunState, job: EndingJob) -> None:
    refuse_if_foreign(run)
    if is_there(run.journal) and run.journal.stat().st_uid != os.geteuid():
        raise UserError(f"{run.root} is another user's")
    submitted_for_it = Path(os.environ.get(SUBMISSION, "")).parent == run.jobs
    if submitted_for_it and not is_there(run.journal):
        raise UserError(f"{run.root} has gone")
    if past.state == "finished" and not submitted_for_it:
        raise UserError(f"{run.root} is finished, and job {job.id} was not submitted for it")


def _find_job_if_known(job: str) -> JobRecord | None:
    with contextlib.suppress(UserError):
        return find_job(job)
    return None


def error_in(line: str) -> str | None:
    """Gives the message if this line of a job's log is an error of Outlast's or Python's own."""
    match = _ERROR_LINE.fullmatch(line)
    return (match[1] or match[2]) if match else None


def main(folder: str, stage: str, status: str) -> None:
    """Reports that a stage of the batch script, `slurm.setup` or `outlast`, has failed."""
    job_log = Path(folder).parent / f"{os.environ['SLURM_JOB_ID']}.log"
    in_setup = stage == "slurm.setup"
    what = f"failed, as {stage} ended with status {status}"
    # What slurm.setup says may be a secret, and so may any line but Python's or Outlast's own.
    error = None if in_setup else error_in(os.environ["OUTLAST_LAST_LINE"])
    what += f": {error}" if error else f". Its output is in {job_log}"
    _report(f"{folder}/{SETTINGS}", (), what, bad_input=in_setup, from_script=True)


if __name__ == "__main__":
    configure_logging(times=True)
    main(*sys.argv[1:])
