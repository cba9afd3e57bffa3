"""What Slurm knows of jobs and nodes. Asked for by column, which all releases print alike."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ..scheduler import JobEndReason
from ..topology.hostlist import compress, expand
from .commands import SlurmRefused, call, call_once

ENDED_STATES = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"),
    *("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE"),
}

_GLANCE_SECONDS = 10.0
_SEPARATOR = "\x1f"
_NOTHING = ("(null)", "N/A", "n/a", "None", "NONE", "Unknown")
# A running job is RESIZING while it loses a node, and SIGNALING while it is sent a signal.
_LIVE = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
_REQUESTS = ("tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task")
_COLUMNS = (
    *("JobID", "State", "Reason", "NodeList", "BatchFlag", "BatchHost", "TimeLeft", "TimeLimit"),
    *("EligibleTime", "PreemptTime", "RestartCnt", "Partition", "Account", "QOS", "Feature"),
    *("Reservation", "TimeUsed", "EndTime", *_REQUESTS, "MaxNodes", "Network"),
    "Command",
)


@dataclass(frozen=True)
class JobRecord:
    columns: dict[str, str]

    def __getitem__(self, name: str) -> str:
        return "" if self.columns[name] in _NOTHING else self.columns[name]

    @property
    def nodes(self) -> list[str]:
        """The environment's list goes stale when a node fails. This one does not."""
        return expand(self["NodeList"])

    @property
    def asks_for_gpus(self) -> bool:
        return any("gpu" in self[name] for name in _REQUESTS)

    @property
    def asks_for_gpus_by_node(self) -> bool:
        return [name for name in _REQUESTS if "gpu" in self[name]] == ["tres-per-node"]

    def seconds(self, name: str) -> float:
        if self[name] == "INVALID":  # the time left, once it has run out
            return 0.0
        if not self[name][:1].isdecimal():
            return math.inf
        days, _, clock = self[name].rpartition("-")
        parts = reversed(clock.split(":"))
        return int(days or 0) * 86_400 + sum(int(n) * 60**power for power, n in enumerate(parts))

    def time(self, name: str) -> float:
        return float(self[name]) if self[name].isdecimal() else math.inf

    def was_requeued(self, restarts: int) -> bool:
        """`restarts` is the count that the job's script began with."""
        return int(self["RestartCnt"]) > restarts

    @property
    def is_live(self) -> bool:
        return self["State"] in _LIVE

    def ending(self, restarts: int, grace_ends: float = 0.0) -> JobEndReason | None:
        """A job that is being ended shows as COMPLETING, whatever the reason.

        `grace_ends` is the end that a preemption had set, which only an scancel brings forward.
        """
        state, reason = self["State"], self["Reason"]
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
    """None once the controller has forgotten it, which is minutes after it ended."""
    return next(iter(_tasks(job)), None)


def glance_at(job: str) -> JobRecord | None:
    """As `find_job`, but asks only once, and raises for a job that is forgotten."""
    command = _squeue("--states=all", f"--jobs={job}")
    return next(iter(_records(call_once(*command, seconds=_GLANCE_SECONDS))), None)


def excluded_from(job: str) -> str:
    """The nodes that it may not have, for which squeue has no named column."""
    command = "squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format={_SEPARATOR}%x"
    return call(*command).partition(_SEPARATOR)[2].partition("\n")[0].strip()


def job_states(job: str) -> list[str]:
    """One for each task of an array. Empty once the controller has forgotten the job."""
    return [task["State"] for task in _tasks(job)]


def jobs_from(folder: Path) -> list[JobRecord]:
    """The user's waiting and running jobs whose script lies in this folder, oldest first."""
    jobs = _jobs(f"--user={os.getuid()}", "--all")
    ours = [job for job in jobs if job["Command"].startswith(f"{folder}/")]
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
        jobs = _records(call_once(*command, seconds=_GLANCE_SECONDS))
    except (OSError, UserError):
        return None
    for job in jobs:
        if job["JobID"] == last_job or folder in Path(os.path.realpath(job["Command"])).parents:
            return True
    return False if owner == os.getuid() else None  # a site may hide other people's jobs


def node_lines(column: str, *filters: str, partitions: str = "") -> list[tuple[str, str]] | None:
    """Each node with one of sinfo's columns, once for each partition that it is in.

    None where the site hides its nodes or partitions, as PrivateData can.
    """
    where = f"--partition={partitions}" if partitions else "--all"
    try:
        lines = call("sinfo", "--noheader", "--Node", where, f"--format=%N %{column}", *filters)
    except SlurmRefused as error:
        if "permission denied" in str(error).lower():
            return None
        raise
    return [line.partition(" ")[::2] for line in lines.splitlines()]


def drained(nodes: Iterable[str]) -> dict[str, str]:
    """With the site's reason."""
    return dict(node_lines("E", "--states=drain,fail", f"--nodes={compress(nodes)}") or ())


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
