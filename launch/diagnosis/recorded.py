"""The verdict that a run's supervisor recorded, as a diagnosis."""

from collections.abc import Iterable

from ...run.journal.events import AnyEvent, Ended, Incident, Started
from .advice import verify_command
from .diagnoser import Diagnosis, classify


def last_incident(events: Iterable[AnyEvent], *, supervisor_died: bool = False) -> Diagnosis:
    """The last incident, or why the run failed if its last start had no incident."""
    if supervisor_died:  # only the next one records that
        return _failure(Ended("failed", "its supervisor died"))
    incident: Incident | None = None
    failure: Ended | None = None
    incident_in_this_start = False
    for event in events:
        if isinstance(event, Incident) and event.cause != "none":  # a request, or growth
            incident, incident_in_this_start = event, True
        elif isinstance(event, Started):
            failure, incident_in_this_start = None, False
        elif isinstance(event, Ended):
            failure = event if event.state == "failed" else None
    if failure and not incident_in_this_start:
        return _failure(failure)
    if incident is None:
        return Diagnosis(
            "none", [], None, [], [], "The run has had no incident.", verify_command("none")
        )
    suspects = incident.nodes or ([incident.suspect] if incident.suspect else [])
    return Diagnosis(
        cause=incident.cause,
        nodes=incident.nodes,
        rank=incident.rank,
        collateral=incident.collateral,
        evidence=incident.evidence,
        advice=incident.advice + (f" The run then stopped: {failure.reason}" if failure else ""),
        verify=verify_command(incident.cause, suspects),
    )


def _failure(ended: Ended) -> Diagnosis:
    error = classify(ended.reason)
    cause = error.cause if error else "crash"
    if ended.bad_input:
        cause = "user_error"
    known = ended.bad_input or error is not None
    advice = f"The run stopped: {ended.reason}"
    return Diagnosis(cause, [], None, [], [ended.reason], advice, verify_command(cause), known)
