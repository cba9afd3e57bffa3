"""When to ask for nodes in spare jobs, and when to give nodes back.

The supervisor and the simulator both drive it. It does no I/O and reads no clock.
"""

import math

from ...run.settings import Settings
from ...run.system.backoff import Backoff

MOST_WAITING = 16
"""Spare jobs in the queue at one time, since sites limit how many jobs a user may have."""

_AFTER_FAILURES = Backoff(15.0, 3600.0)
_FORGOTTEN_AFTER_SECONDS = 3600.0
_REPLACE_AHEAD_SECONDS = 7200.0
_WAIT_FOR_RETURN_SECONDS = 3600.0


class ReplenishPolicy:
    """Says how many spare jobs to submit, each of one node, and backs off while they fail."""

    def __init__(self, settings: Settings) -> None:
        self.wanted = settings.cluster.nodes + settings.cluster.spares
        """How many usable nodes the run should have. A caller that can use fewer lowers it."""
        self.retry_at = -math.inf
        """No job is submitted before this time."""
        self._failures = 0

    def jobs_to_submit(self, *, usable: int, coming: int, now: float) -> int:
        """Gives how many jobs to submit now.

        `usable` counts the nodes that train or are sound spares. `coming` counts the jobs that
        wait, or whose nodes are being checked.
        """
        if now < self.retry_at:
            return 0
        return max(min(self.wanted - usable, MOST_WAITING) - coming, 0)

    def surplus(self, *, usable: int, coming: int) -> int:
        """Gives how many spare jobs to cancel, as when a lost node has come back."""
        return max(usable + coming - self.wanted, 0)

    def note_failure(self, now: float) -> None:
        """Call it for a job that was refused, ended at once, or whose node failed its checks."""
        if now < self.retry_at:  # jobs that were submitted together count once
            return
        if now - self.retry_at > _FORGOTTEN_AFTER_SECONDS:
            self._failures = 0
        self.retry_at = now + _AFTER_FAILURES.pause(self._failures)
        self._failures += 1


def needs_replacement(seconds_left: float, limit_seconds: float) -> bool:
    """Whether a spare job is so near its time limit that the next should be waiting already."""
    return seconds_left < min(_REPLACE_AHEAD_SECONDS, limit_seconds / 2)


def should_release(*, may_return: bool, is_needed: bool, seconds_out: float) -> bool:
    """Whether to give an excluded node back.

    One that may return is waited for. It `is_needed` if it is in an outage or is better than none,
    and the run is short of nodes: then it is the likeliest node to come.
    """
    return not may_return or (seconds_out > _WAIT_FOR_RETURN_SECONDS and not is_needed)
