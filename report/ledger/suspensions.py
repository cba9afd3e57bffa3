"""Infers suspensions in the journals of earlier releases, which did not record them.

There, a step's excess counts as suspended if the step outlasted the watchdog's default limit.
"""

from statistics import median

from ...run.journal.events import Step
from ...run.journal.speed import step_seconds
from .steps import StepRecord
from .time_account import TimeAccount

# The watchdog's default limit for a step. A step outlasts it only if the watchdog is suspended too.
_LIMIT_SECONDS = 15.0
_LIMIT_FACTOR = 4
_RECENT_STEPS = 9


class InferredSuspensions:
    """Counts a step that outlasted the watchdog's limit as suspended, beyond its usual time."""

    def __init__(self, time: TimeAccount) -> None:
        self._time = time
        self._doubtful = 0.0
        """Seconds of the last suspension in which the ranks may have gone on training."""
        self._usual_pace = 0.0
        """Productive seconds for each unit of work, before that suspension."""

    def discount(self, event: Step, kept: list[StepRecord]) -> None:
        """Moves the suspended part out of a step. Call it for each, once it is last in `kept`."""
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
            suspended = step.productive - usual
            step.adjust(-suspended)
            self._time.move(suspended, "productive", "suspended")
            step.seconds = min(step.seconds, usual + event.data_seconds + event.save_seconds)
            self._doubtful = suspended if step_seconds(event) < suspended else 0.0

    def _give_back(self, event: Step, step: StepRecord) -> None:
        """Makes suspended time productive again if only the supervisor was suspended.

        The steps that the ranks made meanwhile then reach the journal all at once.
        """
        computing = event.seconds - event.data_seconds
        usual = self._usual_pace * step.work
        if step.productive > computing / 2:
            self._doubtful = 0.0
        elif _outlasts_limit(computing, usual):  # the ranks stood still too, from this step on
            self._doubtful = 0.0
            step.seconds = step.seconds - computing + usual
        else:
            seconds = max(min(computing - step.productive, self._doubtful), 0.0)
            self._doubtful -= seconds
            step.adjust(seconds)
            self._time.move(seconds, "suspended", "productive")


def _outlasts_limit(seconds: float, usual: float) -> bool:
    return seconds > _LIMIT_SECONDS + _LIMIT_FACTOR * usual
