"""Picks from a run's state what its status says of training, and of an incident."""

import os

from ...run.directory import RunDirectory
from ...run.journal.events import Incident
from ...run.journal.state import RunState
from .schema import IncidentRow, TrainingFigures


def training_figures(state: RunState) -> TrainingFigures:
    """Gives the figures of the last step that was made, and of the newest checkpoint.

    A step that has since been undone still shows the speed, but its loss is not the run's.
    """
    latest, saved = state.recent.latest(), state.saved
    return TrainingFigures(
        loss=latest.event.loss if latest and latest.event.step == state.step else None,
        tokens_per_second=latest.speed.tokens_per_second if latest else None,
        mfu=latest.speed.mfu if latest else None,
        last_step=state.recent.last_step,
        seconds_left=state.recent.seconds_left(state.step),
        stepped_at=latest.event.t if latest else None,
        checkpoint_step=state.saved_step or None,
        checkpoint_at=saved.t if saved and saved.step == state.saved_step else None,
    )


def incident_row(run: RunDirectory, incident: Incident | None) -> IncidentRow | None:
    """Adds the log of the rank that began it, or else of its node, or else all the attempt's."""
    if incident is None:
        return None
    rank_log = run.rank_log(incident.attempt, incident.rank or 0)
    logs = [] if incident.rank is None else [rank_log]
    if incident.suspect:
        logs.append(run.node_log(incident.suspect))
    # Unlike `Path.exists`, it does not raise for a folder that a teammate may not enter.
    found = filter(os.path.exists, [*logs, rank_log.parent])
    return IncidentRow(incident, next(map(str, found), None))
