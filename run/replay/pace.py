"""When the next check for silent corruption is due."""

from collections import deque
from statistics import median_low
from typing import Literal

SHARE = 0.004
"""Of the time, what `auto` gives to checks, those of spikes included."""

# One stalled check must not put off the next for days, so it counts as at most so many usual ones.
_MOST_COUNTED = 10


class Pace:
    """Spaces the checks by steps, or by what they were measured to cost."""

    def __init__(self) -> None:
        self._due_at = 0.0
        self._steps = 0
        self._costs: deque[float] = deque(maxlen=5)

    def note_check(self, seconds: float, now: float) -> None:
        """Call it as a check ends. The next one waits until all so far are paid for."""
        self._costs.append(seconds)
        counted = min(seconds, _MOST_COUNTED * median_low(self._costs))
        paid_at = now if len(self._costs) == 2 else max(self._due_at, now)
        self._due_at = paid_at + counted / SHARE

    def is_due(self, every: int | Literal["auto"], step: int, now: float) -> bool:
        """Call it once in each step."""
        self._steps += 1
        if every != "auto":
            return every > 0 and step % every == 0
        # The first check may compile for a minute, so it is paid for as one step at most.
        if len(self._costs) == 1 and self._steps * SHARE >= 1:
            return True
        return now >= self._due_at
