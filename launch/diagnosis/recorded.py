"""The verdict that a run's supervisor recorded, as a diagnosis."""

from collections.abc import Iterable

from ...run.journal.events import AnyEvent, Ended, Incident, Started
from .advice import verify_command
from .judge import Diagnosis


def last_incident(events: Iterable[AnyEvent]) -> Diagnosis:
    incident: Incident | None = None
    failure = ""
    for event in events:
        if isinstance(event, Incident) and event.cause != "none":  # a request, or growth
            incident = event
        elif isinstance(event, Started | Ended):
            failure = event.reason if isinstance(event, Ended) and event.state == "failed" else ""
    if incident is None:
        advice = "The run has had no incident." + (f" It stopped: {failure}" if failure else "")
        return Diagnosis("none", [], None, [], [], advice, verify_command("none"), not failure)
    suspects = incident.nodes or ([incident.suspect] if incident.suspect else [])
    return Diagnosis(
        cause=incident.cause,
        nodes=incident.nodes,
        rank=incident.rank,
        collateral=incident.collateral,
        evidence=incident.evidence,
        advice=incident.advice,
        verify=verify_command(incident.cause, suspects),
    )
