"""What is known of a run at one moment, and its JSON. docs/metrics.md defines each key."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import msgspec

from ...run import requests
from ...run.journal.events import Ending, Incident
from ..ledger.nodes import Role

State = Literal["starting", "training", "recovering", "lost", Ending]
"""A run is lost if its supervisor died without recording an end."""
RUNNING: tuple[State, ...] = ("starting", "training", "recovering")


@dataclass(frozen=True)
class NodeRow:
    """One node of the run's last job."""

    name: str
    role: Role
    agent_pid: int | None
    released: bool
    """Whether it was given back to Slurm, after it was excluded."""


@dataclass(frozen=True)
class RankRow:
    """One running rank, and how far it has got."""

    rank: int
    node: str
    pid: int
    step: int | None
    phase: str


@dataclass(frozen=True)
class TrainingFigures:
    """How training goes, as of the last step. What is not known is None. Times are Unix times."""

    loss: float | None
    tokens_per_second: float | None
    mfu: float | None
    last_step: int | None
    seconds_left: float | None
    stepped_at: float | None
    checkpoint_step: int | None
    checkpoint_at: float | None


@dataclass(frozen=True)
class PendingJob:
    """A job that will bring the run nodes, and why it has not yet."""

    job: str
    purpose: Literal["successor", "spare", "full_size"]
    reason: str | None


@dataclass(frozen=True)
class IncidentRow:
    """An incident, and the log in which to read about it, if there is one."""

    incident: Incident
    log: str | None


@dataclass
class RunStatus:
    """A run at one moment. It holds times, and not ages, so it changes only when the run does."""

    state: State
    reason: str
    since: float
    job: str | None
    in_queue: bool | None
    pending_reason: str | None
    step: int | None
    attempt: int
    supervisor_pid: int | None
    nodes: list[NodeRow]
    ranks: list[RankRow]
    requests: list[requests.PendingRequest] | None
    """Those that have no answer yet. None if the reader may not open their folder."""
    stopped_as_asked: bool
    training: TrainingFigures
    wanted_nodes: int | None
    pending_jobs: list[PendingJob]
    spare_jobs_refused: str | None
    last_incident: IncidentRow | None
    last_failure: IncidentRow | None
    """The last incident that was not planned."""
    slurm_is_silent: bool = False
    """Slurm was asked for the run's waiting jobs, and did not answer."""

    @property
    def may_go_on(self) -> bool:
        """Whether it trains, or has a job in which it will."""
        return self.state in ("queued", *RUNNING) or bool(self.in_queue)

    @property
    def spares(self) -> int:
        """How many nodes stand ready to replace one."""
        return sum(node.role == "spare" for node in self.nodes) if self.state in RUNNING else 0

    def as_json(self) -> dict[str, Any]:
        """Gives what `outlast status --json` prints."""
        fields = asdict(replace(self, requests=None, last_incident=None, last_failure=None))
        del fields["stopped_as_asked"], fields["wanted_nodes"]
        fields |= fields.pop("training")
        now = time.time()
        fields["seconds_since_step"] = age(fields.pop("stepped_at"), now)
        fields["seconds_since_checkpoint"] = age(fields.pop("checkpoint_at"), now)
        fields["spares"] = self.spares
        fields["last_incident"] = _incident_fields(self.last_incident)
        fields["last_failure"] = _incident_fields(self.last_failure)
        if self.requests is not None:
            fields["requests"] = [request_fields(each) for each in self.requests]
        return fields


def request_fields(pending: requests.PendingRequest) -> dict[str, Any]:
    if isinstance(pending.request, str):
        details = {"kind": "invalid", "problem": pending.request}
    else:
        details = msgspec.to_builtins(pending.request)
        del details["version"]
    return {"name": pending.name, "by": pending.by, **details}


def age(moment: float | None, now: float) -> float | None:
    """Gives the seconds since a Unix time, never below zero, since hosts' clocks differ."""
    return None if moment is None else max(now - moment, 0.0)


def _incident_fields(row: IncidentRow | None) -> dict[str, Any] | None:
    if row is None:
        return None
    names = "cause", "nodes", "rank", "suspect", "step", "attempt", "action", "planned"
    fields = {name: getattr(row.incident, name) for name in names}
    return fields | {"noticed_at": row.incident.noticed, "log": row.log}
