"""Suspensions in the journals of earlier releases, which did not record them."""

from statistics import median

from ..run.journal.events import Step
from ..run.speed import step_seconds
from .steps import KeptStep
from .time_account import TimeAccount

# The watchdog's default limit for a step. It ends a longer one, unless it is suspended too.
_LIMIT_SECONDS, _LIMIT_FACTOR = 15.0, 4
_RECENT_STEPS = 9


class InferredSuspensions:
    """Counts a step that outlasted the watchdog's limit as suspended, but for its usual time."""

    def __init__(self, time: TimeAccount) -> None:
        self._time = time
        self._doubtful = 0.0
        """Of the last suspension, which may prove to have been the supervisor's alone."""

    def discount(self, event: Step, kept: list[KeptStep]) -> None:
        """Call it with each step of an attempt, once that is the last of `kept`."""
        step = kept[-1]
        if self._doubtful:
            self._give_back(event, step)
        if step.productive <= _LIMIT_SECONDS:
            return
        recent = [each for each in kept[-1 - _RECENT_STEPS : -1] if each.attempt == step.attempt]
        if not recent:
            return
        usual = median(each.productive / each.work for each in recent) * step.work
        if step.productive > _LIMIT_SECONDS + _LIMIT_FACTOR * usual:
            suspended, step.productive = step.productive - usual, usual
            self._time.move(suspended, "productive", "suspended")
            waits = event.data_seconds + event.save_seconds
            step.seconds = min(step.seconds, usual + waits)
            self._doubtful = suspended if step_seconds(event) < suspended else 0.0

    def _give_back(self, event: Step, step: KeptStep) -> None:
        """Steps that reach the journal all at once were made while the supervisor stood still."""
        computing = event.seconds - event.data_seconds
        if step.productive > computing / 2:
            self._doubtful = 0.0
            return
        seconds = max(min(computing - step.productive, self._doubtful), 0.0)
        self._doubtful -= seconds
        step.productive += seconds
        self._time.move(seconds, "suspended", "productive")
