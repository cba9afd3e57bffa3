"""The recovery policy, with its memory of one job. The supervisor and the simulator both drive it.

It does no I/O and reads no clock. After each attempt, call `note_attempt`, `decide` and `record`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...run.journal.events import Incident
from ...run.schedule.in_force import CurrentSettings
from ...run.workload import TRAINER, Workload
from ..diagnosis import advice_for
from ..history import NodeRecord
from .rules import Decision, Situation, decide, may_swap
from .verdict import Interruption, PlannedRestart

# A script that has reported no step has made progress if it has lasted this long.
_STEPLESS_PROGRESS_SECONDS = 600


@dataclass(frozen=True)
class NodeSummary:
    """What the policy needs to know of a job's nodes."""

    active: Sequence[str]
    """In rank order."""
    spares: Sequence[str]
    """In the order in which they should be used."""
    struck: Collection[str] = ()
    """The nodes that have a strike against them, or worse."""
    excluded: Collection[str] = ()
    """The nodes that are left out now, other than for what may be an outage."""
    strikes: Sequence[NodeRecord] = ()
    """The strikes that this work has given and that still count, in earlier jobs too."""
    clears: Sequence[NodeRecord] = ()
    """The records of faults that have followed this work from one node to another."""


class RecoveryPolicy:
    """Decides what follows each interruption, from the incidents and stalls of this job so far."""

    def __init__(
        self, settings: CurrentSettings, workload: Workload = TRAINER, *, can_requeue: bool
    ) -> None:
        """`can_requeue` says whether another job could take the run on."""
        self._settings = settings
        self.workload = workload
        """The caller keeps it up to date, since a script shows what it can do only as it runs."""
        self._can_requeue = can_requeue
        self._incidents: list[Incident] = []
        self._unfit: set[str] = set()
        self._stalls = 0

    @property
    def last_incident(self) -> Incident | None:
        return self._incidents[-1] if self._incidents else None

    def note_attempt(self, *, progressed: bool) -> None:
        """Counts the attempts in a row that have made no progress. See `has_progressed`."""
        self._stalls = 0 if progressed else self._stalls + 1

    def decide(
        self, why: Interruption, nodes: NodeSummary, *, now: float, step: int, can_save: bool = True
    ) -> Decision:
        """Decides what to do about an interruption of `step`. It changes nothing.

        A run of another size can load only from disk. So a caller that gets a decision to grow or
        to move must save first, and if it cannot, must ask again with `can_save=False`.
        """
        decision = decide(self._settings(), why, self._situation(nodes, now, step))
        if decision.short_of_nodes and self._can_requeue:
            reason = "too few nodes are left in this job"
            if decision.strike:
                reason = f"it keeps failing on {decision.strike[0]}, which this job cannot spare"
            return replace(decision, action="requeue", reason=reason)
        if why.leaves_job and can_save:
            return Decision("requeue", reason="the run moves to a full-size job")
        size = len(nodes.active)
        if len(decision.active) > size and not can_save:
            # At its present size the run goes on from memory, and it grows when it can save.
            action = "restart" if decision.action == "grow" else decision.action
            reason = "it cannot grow until a checkpoint can be saved"
            return replace(decision, action=action, active=decision.active[:size], reason=reason)
        return decision

    def may_swap(self, swap: PlannedRestart, nodes: NodeSummary, *, now: float, step: int) -> bool:
        """Whether the node that `swap` names should be replaced now."""
        return may_swap(self._settings(), swap, self._situation(nodes, now, step))

    def record(self, incident: Incident) -> None:
        """Remembers an incident for later decisions, which read its time `t`."""
        self._incidents.append(incident)
        if incident.cause != "node_lost":  # those do not count towards recovery.max_exclusions
            self._unfit.update(incident.nodes)

    def _situation(self, nodes: NodeSummary, now: float, step: int) -> Situation:
        return Situation(
            now=now,
            step=step,
            active=nodes.active,
            spares=nodes.spares,
            struck=nodes.struck,
            exclusions=len(self._unfit.intersection(nodes.excluded)),
            incidents=self._incidents,
            stalls=self._stalls,
            workload=self.workload,
            strikes=nodes.strikes,
            clears=nodes.clears,
        )


def has_progressed(workload: Workload, before: int, after: int, seconds: float) -> bool:
    """Whether an attempt or a job got anywhere, given the run's furthest step before and after.

    Only a rewind lowers the furthest step, and that is no stall either.
    """
    if after != before:
        return True
    is_stepless = not workload.always_reports_steps and not after
    return is_stepless and seconds > _STEPLESS_PROGRESS_SECONDS


def incident_of(
    why: Interruption,
    decision: Decision,
    *,
    attempt: int,
    step: int | None,
    noticed: float,
    rehearsed: bool = False,
    pointers: Sequence[str] = (),
) -> Incident:
    """Gives the journal's event for an interruption and what was decided about it.

    `rehearsed` says that it comes from an injected fault, and `pointers` say where to look further.
    """
    # A reason to stop is in the event that ends the run.
    reason = [decision.reason] if decision.reason and decision.action != "stop" else []
    return Incident(
        attempt=attempt,
        step=step,
        noticed=noticed,
        cause=why.cause,
        rank=why.rank,
        suspect=why.suspect,
        nodes=list(decision.exclude),
        action=decision.action,
        evidence=[*why.evidence, *reason, *pointers],
        advice=advice_for(why.cause),
        collateral=[] if isinstance(why, PlannedRestart) else list(why.collateral),
        planned=isinstance(why, PlannedRestart),
        rehearsed=rehearsed,
    )
