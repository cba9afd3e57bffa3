"""Why a job waits in the queue."""

import contextlib
import time

from ...run.errors import UserError
from .node_range import is_quota
from .queue import glance_at

_FIRST_VERDICT_SECONDS = 5.0
_PAUSE_SECONDS = 0.5
_MEANINGS = {
    "Resources": "it is next, and too few nodes are free",
    "Priority": "other jobs are ahead of it",
    "Dependency": "the job before it has not left its nodes",
    "BeginTime": "its start is put off",
    "JobHeld": "it is held until `scontrol release`",
    "ReqNodeNotAvail": "nodes that it needs are down, drained or reserved",
    "BadConstraints": "no set of nodes has what it asks for",
    "PartitionNodeLimit": "the partition allows no job of this size",
    "PartitionTimeLimit": "slurm.time is more than the partition allows",
}


def pending_reason(job: str) -> str | None:
    """Slurm's Reason and what it means. None unless the job waits, and Slurm says why at once."""
    with contextlib.suppress(UserError):
        if (record := glance_at(job)) and record["State"] == "PENDING" and record["Reason"]:
            return _explained(record["Reason"])
    return None


def first_pending_reason(job: str) -> str | None:
    """For a job just submitted, which Slurm takes a few seconds to consider."""
    deadline = time.monotonic() + _FIRST_VERDICT_SECONDS
    with contextlib.suppress(UserError):
        while (record := glance_at(job)) and record["State"] == "PENDING":
            if record["Reason"]:
                return _explained(record["Reason"])
            if time.monotonic() > deadline:
                break
            time.sleep(_PAUSE_SECONDS)
    return None


def _explained(reason: str) -> str:
    if is_quota(reason):
        return f"it would exceed a quota ({reason})"
    meaning = next((text for name, text in _MEANINGS.items() if reason.startswith(name)), None)
    return f"{meaning} ({reason})" if meaning else reason
