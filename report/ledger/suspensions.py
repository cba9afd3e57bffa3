"""Suspensions in the journals of earlier releases, which did not record them."""

from statistics import median

from ...run.journal.events import Step
from ...run.journal.speed import step_seconds
from .steps import StepRecord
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
        self._usual_pace = 0.0
        """Productive seconds for each unit of work, before that suspension."""

    def discount(self, event: Step, kept: list[StepRecord]) -> None:
        """Call it with each step of an attempt, once that is the last of `kept`."""
        step = kept[-1]
        if self._doubtful:
            self._give_back(event, step)
        if step.productive <= _LIMIT_SECONDS:
            return
        recent = [each for each in kept[-1 - _RECENT_STEPS : -1] if each.attempt == step.attempt]
        if not recent:
            return
        self._usual_pace = median(each.productive / each.work for each in recent)
        usual = self._usual_pace * step.work
        if _outlasts_limit(step.productive, usual):
            suspended, step.productive = step.productive - usual, usual
            self._time.move(suspended, "productive", "suspended")
            step.seconds = min(step.seconds, usual + event.data_seconds + event.save_seconds)
            self._doubtful = suspended if step_seconds(event) < suspended else 0.0

    def _give_back(self, event: Step, step: StepRecord) -> None:
        """Steps that reach the journal all at once were made while the supervisor stood still."""
        computing, usual = event.seconds - event.data_seconds, self._usual_pace * step.work
        if step.productive > computing / 2:
            self._doubtful = 0.0
        elif _outlasts_limit(computing, usual):  # the ranks stood still too, from this step on
            self._doubtful, step.seconds = 0.0, step.seconds - computing + usual
        else:
            seconds = max(min(computing - step.productive, self._doubtful), 0.0)
            self._doubtful -= seconds
            step.productive += seconds
            self._time.move(seconds, "suspended", "productive")


def _outlasts_limit(seconds: float, usual: float) -> bool:
    return seconds > _LIMIT_SECONDS + _LIMIT_FACTOR * usual
