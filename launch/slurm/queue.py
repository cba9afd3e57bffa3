"""What Slurm knows of jobs, and why they wait.

squeue is asked for named columns, which all of Slurm's releases print alike.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ..scheduler import JobEndReason
from ..topology.hostlist import expand
from .commands import SlurmRefused, call, call_once

ENDED_STATES = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"),
    *("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE"),
}

SPARE_SCRIPT = "spare.sbatch"

_QUICK_CALL_SECONDS = 10.0
_SEPARATOR = "\x1f"
_EMPTY_VALUES = ("(null)", "N/A", "n/a", "None", "NONE", "Unknown")
# A running job is RESIZING while it loses a node, and SIGNALING while it is sent a signal.
_LIVE_STATES = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
_TRES_COLUMNS = ("tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task")
_COLUMNS = (
    *("JobID", "State", "Reason", "NodeList", "BatchFlag", "BatchHost", "TimeLeft", "TimeLimit"),
    *("EligibleTime", "PreemptTime", "RestartCnt", "Partition", "Account", "QOS", "Feature"),
    *("Reservation", "TimeUsed", "EndTime", *_TRES_COLUMNS, "MaxNodes", "Network"),
    *("ArrayJobID", "ArrayTaskID", "Command"),
)
_FIRST_REASON_SECONDS = 5.0
_PAUSE_SECONDS = 0.5
_QUOTA = re.compile(r"(Assoc|QOS)?(Grp|Max)(Cpu|CPU|Mem|Node|GRES|Billing)(?!\w*Per(Node|Limit))")
_PENDING_REASONS = {
    "Resources": "it is next, and too few nodes are free",
    "Priority": "other jobs are ahead of it",
    "Dependency": "the job before it has not left its nodes",
    "BeginTime": "its start is put off",
    "JobHeld": "it is held until `scontrol release`",
    "ReqNodeNotAvail": "nodes that it needs are down, drained or reserved",
    "BadConstraints": "no set of nodes has what it asks for",
    "PartitionConfig": "the partition lacks the nodes, GPUs or memory that it asks for",
    "PartitionNodeLimit": "the partition allows no job of this size",
    "PartitionTimeLimit": "slurm.time is more than the partition allows",
}


@dataclass(frozen=True)
class JobRecord:
    """One row of squeue, by column name. Slurm's various words for nothing read as empty."""

    columns: dict[str, str]

    def __getitem__(self, name: str) -> str:
        return "" if self.columns[name] in _EMPTY_VALUES else self.columns[name]

    @property
    def address(self) -> str:
        """Names the job to Slurm's commands, which take an array's last id for the whole array."""
        task = self["ArrayTaskID"]
        return f"{self['ArrayJobID']}_{task}" if task.isdecimal() else self["JobID"]

    @property
    def nodes(self) -> list[str]:
        """The nodes that the job has now. The environment's list goes stale when one fails."""
        return expand(self["NodeList"])

    @property
    def is_batch(self) -> bool:
        """Whether sbatch made the job, and not salloc or srun."""
        return self["BatchFlag"] != "0"

    @property
    def eligible_at(self) -> float | None:
        """The Unix time since which the job has waited only for nodes, if it has begun to."""
        return float(self["EligibleTime"]) if self["EligibleTime"] else None

    @property
    def has_ended(self) -> bool:
        return self["State"] in ENDED_STATES

    @property
    def asks_for_gpus(self) -> bool:
        return any("gpu" in self[name] for name in _TRES_COLUMNS)

    @property
    def asks_for_gpus_by_node(self) -> bool:
        return [name for name in _TRES_COLUMNS if "gpu" in self[name]] == ["tres-per-node"]

    def seconds(self, name: str) -> float:
        """Reads a column of the form [DAYS-]HH:MM:SS. With no limit it is infinite."""
        if self[name] == "INVALID":  # the time left, once it has run out
            return 0.0
        if not self[name][:1].isdecimal():
            return math.inf
        days, _, clock = self[name].rpartition("-")
        parts = reversed(clock.split(":"))
        return int(days or 0) * 86_400 + sum(int(n) * 60**power for power, n in enumerate(parts))

    def time(self, name: str) -> float:
        """Reads a column that holds a Unix time. An unknown time is infinitely far off."""
        return float(self[name]) if self[name].isdecimal() else math.inf

    def was_requeued(self, restarts: int) -> bool:
        """Whether Slurm has requeued the job since its script began with this restart count."""
        return int(self["RestartCnt"]) > restarts

    @property
    def is_live(self) -> bool:
        return self["State"] in _LIVE_STATES

    @property
    def is_pending(self) -> bool:
        return self["State"] == "PENDING"

    def ending(self, restarts: int, grace_ends: float = 0.0) -> JobEndReason | None:
        """Gives why the job is being ended, or None if it is not.

        The state alone does not tell, since it is COMPLETING whatever the reason. `grace_ends` is
        the end time that a preemption had set, which only an scancel brings forward.
        """
        state = self["State"]
        reason = self["Reason"]
        if state == "CANCELLED":
            return "cancelled"
        if self.was_requeued(restarts):
            return "preempted"
        if self["PreemptTime"]:
            early = state == "COMPLETING" and self.time("EndTime") < grace_ends
            return "cancelled" if early else "preempted"
        if state in ("TIMEOUT", "DEADLINE") or reason == "TimeLimit":
            return "time_limit"
        if state in ("NODE_FAIL", "BOOT_FAIL") or reason == "NodeDown":
            return "node_lost"
        return None if self.is_live else "cancelled"


def find_job(job: str) -> JobRecord | None:
    """Gives a job's record, or None once the controller forgets it, minutes after its end."""
    return min(_tasks(job), key=lambda task: task["JobID"] != job, default=None)


def excluded_from(job: str) -> str:
    """Gives the hostlist that a job may not have, for which squeue has no named column."""
    command = "squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format={_SEPARATOR}%x"
    return call(*command).partition(_SEPARATOR)[2].partition("\n")[0].strip()


def job_states(job: str) -> list[str]:
    """Gives the state of each task of a job or array. Empty once the controller forgets it."""
    return [task["State"] for task in _tasks(job)]


def jobs_from(folder: Path) -> list[JobRecord]:
    """Lists the user's waiting and running jobs of the submissions in this folder, oldest first."""
    return _jobs_running(folder, "train.sbatch")


def spare_jobs_from(folder: Path, main_job: str) -> list[JobRecord]:
    """Does as `jobs_from` for the spare jobs of one main job, which that leaves out."""
    return _jobs_running(folder, SPARE_SCRIPT, f"--name={spare_job_name(main_job)}")


def spare_job_name(main_job: str) -> str:
    return f"outlast-spare-{main_job}"


def _jobs_running(folder: Path, name: str, *filters: str) -> list[JobRecord]:
    jobs = _jobs(f"--user={os.getuid()}", "--all", *filters)
    script = re.compile(rf"{re.escape(str(folder))}/\d+/{re.escape(name)}( |$)")
    ours = [job for job in jobs if script.match(job["Command"])]
    return sorted(
        (job for job in ours if job["State"] != "COMPLETING"), key=lambda job: int(job["JobID"])
    )


def has_job(run: RunDirectory, last_job: str | None) -> bool | None:
    """Whether a job of this run waits or runs. None if Slurm does not say at the first asking.

    `last_job` is the newest that the run knows of, whose script may lie anywhere.
    """
    try:
        folder = run.jobs.resolve()
        owner = folder.stat().st_uid
        command = _squeue(f"--user={owner}", "--all")
        jobs = _records(call_once(*command, seconds=_QUICK_CALL_SECONDS))
    except (OSError, UserError):
        return None
    for job in jobs:
        if f"/{SPARE_SCRIPT}" in job["Command"]:  # it cannot carry the run on
            continue
        if job["JobID"] == last_job or folder in Path(os.path.realpath(job["Command"])).parents:
            return True
    return False if owner == os.getuid() else None  # a site may hide other people's jobs


def waiting_jobs(run: RunDirectory, known: Collection[str]) -> dict[str, str | None] | None:
    """Explains why each waits, of the jobs that would train this run and of those that are `known`.

    A job that Slurm has yet to consider has no reason. None if Slurm does not say at first asking.
    """
    try:
        folder = run.jobs.resolve()
        command = _squeue(f"--user={folder.stat().st_uid}", "--all", "--states=PENDING")
        jobs = _records(call_once(*command, seconds=_QUICK_CALL_SECONDS))
    except (OSError, UserError):
        return None
    return {
        job["JobID"]: _explained(job["Reason"]) if job["Reason"] else None
        for job in jobs
        if job["JobID"] in known or _trains_from(folder, job)
    }


def _trains_from(folder: Path, job: JobRecord) -> bool:
    """Whether the job's script is that of a submission in this folder, by whatever link."""
    submission, found, _ = job["Command"].partition("/train.sbatch")
    return bool(found) and Path(os.path.realpath(submission)).parent == folder


def first_pending_reason(job: str) -> str | None:
    """Explains why a new job waits, if it does. Slurm takes a few seconds to consider it."""
    deadline = time.monotonic() + _FIRST_REASON_SECONDS
    with contextlib.suppress(UserError):
        while (record := _find_job_once(job)) and record["State"] == "PENDING":
            if record["Reason"]:
                return _explained(record["Reason"])
            if time.monotonic() > deadline:
                break
            time.sleep(_PAUSE_SECONDS)
    return None


def is_quota(reason: str) -> bool:
    """Whether this Reason names a limit that a job with fewer nodes may be within."""
    return bool(_QUOTA.match(reason))


def _explained(reason: str) -> str:
    if is_quota(reason):
        return f"it would exceed a quota ({reason})"
    meaning = next(
        (text for name, text in _PENDING_REASONS.items() if reason.startswith(name)), None
    )
    return f"{meaning} ({reason})" if meaning else reason


def _tasks(job: str) -> list[JobRecord]:
    try:
        return _jobs("--states=all", f"--jobs={job}")
    except SlurmRefused as error:
        if "Invalid job id" in str(error):
            return []
        raise


def _jobs(*filters: str) -> list[JobRecord]:
    return _records(call(*_squeue(*filters)))


def _squeue(*filters: str) -> list[str]:
    columns = ",".join(f"{name}:{_SEPARATOR}" for name in _COLUMNS)
    return ["squeue", "--noheader", f"--Format={columns}", *filters]


def _records(output: str) -> list[JobRecord]:
    # A site's wrapper may print lines of its own.
    rows = (line.split(_SEPARATOR) for line in output.split("\n"))
    return [JobRecord(dict(zip(_COLUMNS, row, strict=False))) for row in rows if len(row) > 1]


def _find_job_once(job: str) -> JobRecord | None:
    """Does as `find_job`, but without retries, and raises for a job that is forgotten."""
    command = _squeue("--states=all", f"--jobs={job}")
    return next(iter(_records(call_once(*command, seconds=_QUICK_CALL_SECONDS))), None)
