"""Applies changes and rewinds to a run that has no supervisor."""

from ..directory import RunDirectory
from ..journal import events as ev
from ..schedule import TrainingSchedule
from ..settings import Settings
from .applying import EditApplier
from .opening import open_offline
from .rewinding import finish_rewind


def apply_requests_offline(run: RunDirectory, settings: Settings) -> None:
    """Applies the pending edits, in a short segment of the journal that the command writes."""
    journal, past = open_offline(run, settings, trains=False)
    try:
        finish_rewind(run.checkpoints, journal.state)
        EditApplier(run, settings, journal).apply_pending()
        state = journal.state
        if past.ended and past.ended.state == "failed":  # it is down until it is started again
            journal.write(ev.Ended("failed", past.ended.reason, past.ended.bad_input))
        elif not state.workload.uses_recipe and state.step < past.step:
            journal.write(ev.Ended.as_asked())
        elif past.ended and not state.workload.uses_recipe:  # only the script knows its last step
            journal.write(ev.Ended(past.ended.state, past.ended.reason, asked=past.ended.asked))
        elif state.step == TrainingSchedule.of(settings, state).last_step:
            journal.write(ev.Ended("finished", ""))
        else:
            journal.write(ev.Ended.as_asked())
    finally:
        journal.close()
