"""When the next check for silent corruption is due."""

from collections import deque
from statistics import median_low
from typing import Literal

SHARE = 0.004
"""Of the time, what `auto` gives to checks. That leaves room under 0.5% for those of spikes."""


class Pace:
    """Spaces the checks by steps, or by what they were measured to cost."""

    def __init__(self) -> None:
        self._ended_at = 0.0
        # The median keeps one stalled check from putting off the next for days.
        self._costs: deque[float] = deque(maxlen=5)

    def note_check(self, seconds: float, now: float) -> None:
        """Call it as a check ends, with what one costs that finds nothing."""
        self._ended_at = now
        self._costs.append(seconds)

    def is_due(self, every: int | Literal["auto"], step: int, now: float) -> bool:
        if every != "auto":
            return every > 0 and step % every == 0
        return not self._costs or (now - self._ended_at) * SHARE >= median_low(self._costs)
