"""The time in which the cause of a job's failure must lie."""

import math

from .case import Case
from .clues import Role

# A health event is taken as the cause from ten minutes before a failure to five minutes after.
_BEFORE, AFTER = 600, 300
_LONGEST_TIMEOUT = 1800
_NEAR = 60
_CLOCK_SLACK = 5
_HOUR = 3600
# What two clocks differ by when one keeps UTC and the other local time: whole hours, or India's.
_ZONE_SHIFTS = [hours * _HOUR for hours in (*range(-12, 0), *range(1, 13), -5.5, 5.5)]


class Window:
    """From the last step to the first sign of failure."""

    def __init__(self, case: Case) -> None:
        timeline = case.timeline
        first = min(map(timeline.when, case.failures + timeline.stops), default=math.inf)
        failed = (clue for clue in timeline.everything if clue.role is Role.DEATH)
        self._deaths = {stamp for clue in failed if (stamp := timeline.stamp(clue)) is not None}
        # Where exactly the job broke: at an error, or in the step after the last if it hung.
        self._moments = [] if case.waits else [(first - _NEAR, first + _NEAR)]
        if (last_step := timeline.last_step_time) is None:
            self.start = first - _BEFORE - (_LONGEST_TIMEOUT if case.waits else 0)
            self.end = first
        else:
            self.start = last_step - _NEAR
            # A log that just breaks off has no sign of failure.
            self.end = first if math.isfinite(first) else last_step + _LONGEST_TIMEOUT
            step = min(max(_NEAR, timeline.seconds_between_steps), AFTER)
            self._moments.append((last_step - _CLOCK_SLACK, last_step + step))

    @property
    def is_known(self) -> bool:
        return math.isfinite(self.end)

    def holds(self, stamp: float, after: float = AFTER) -> bool:
        return self.start <= stamp <= self.end + after

    def hours_ahead(self, stamp: float, delay: float = 0) -> float | None:
        """The difference of time zones that would put this time at the moment the job broke.

        `delay` is how long the message may take to appear. The fit must be close, because an
        unrelated message fits one of the zones by chance.
        """
        if any(abs(stamp - death) <= _NEAR for death in self._deaths):
            return None  # it belongs to an earlier attempt
        for shift in _ZONE_SHIFTS:
            if any(start <= stamp - shift <= end + delay for start, end in self._moments):
                return shift / _HOUR
        return None
