"""A verdict and what was decided about it, as the journal records them."""

from collections.abc import Sequence

from ...run.journal.events import Incident
from ..diagnosis import advice_for
from .recovery import Decision
from .verdict import Verdict


def incident_of(
    verdict: Verdict,
    decision: Decision,
    *,
    attempt: int,
    step: int | None,
    noticed: float,
    rehearsed: bool,
    pointers: Sequence[str] = (),
) -> Incident:
    # A reason to stop is in the event that ends the run.
    reason = [decision.reason] if decision.reason and decision.action != "stop" else []
    return Incident(
        attempt=attempt,
        step=step,
        noticed=noticed,
        cause=verdict.cause,
        rank=verdict.rank,
        suspect=verdict.suspect,
        nodes=list(decision.exclude),
        action=decision.action,
        evidence=[*verdict.evidence, *reason, *pointers],
        advice=advice_for(verdict.cause),
        collateral=list(verdict.collateral),
        planned=verdict.planned,
        rehearsed=rehearsed,
    )
