"""Steering a run that has no supervisor: the command writes a short segment of the journal."""

from ..course import Course
from ..directory import RunDirectory
from ..journal import events as ev
from ..opening import open_at_rest
from ..settings import Settings
from .helm import Helm
from .rewinding import finish_rewind


def steer_at_rest(run: RunDirectory, settings: Settings) -> None:
    journal, past = open_at_rest(run, settings, trains=False)
    try:
        finish_rewind(run.shelf, journal.state)
        Helm(run, settings, journal).steer()
        state = journal.state
        if past.ended and past.ended.state == "failed":  # it is down until it is started again
            journal.write(ev.Ended("failed", past.ended.reason, past.ended.bad_input))
        elif state.step == Course.of(settings, state).last_step:
            journal.write(ev.Ended("finished", ""))
        else:
            journal.write(ev.Ended("stopped", "as asked"))
    finally:
        journal.close()
