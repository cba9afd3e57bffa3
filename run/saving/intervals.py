"""How often to snapshot and to save, from measured costs and the failure rate.

Both follow Daly's refinement of Young's √(2 · cost · MTTF). Snapshots take at most 1% of the time.
"""

import math
from collections import deque
from statistics import median

import msgspec

from ..schedule.in_force import CurrentSettings
from ..settings import Settings

# Meta's figure for its larger cluster: 6.5 failures per 1,000 node-days (arXiv:2410.21680).
NODE_MTTF_SECONDS = 1000 / 6.5 * 86_400
MAX_SNAPSHOT_OVERHEAD = 0.01
# With buddies, the disk serves only failures that take both copies, or the whole job. Assumed.
DISK_SHARE_OF_FAILURES = 0.05
MAX_DISK_BUSY = 0.1
MAX_DISK_SECONDS = 1800
FIRST_DISK_SECONDS = 300


class Intervals(msgspec.Struct, frozen=True):
    """The steps between snapshots in memory, and between checkpoints on disk. 0 is never."""

    memory: int
    disk: int


def daly_seconds(cost: float, mttf: float) -> float:
    """Gives the interval that loses least, by Daly's refinement of Young's √(2 · cost · MTTF)."""
    if cost >= 2 * mttf:
        return mttf
    ratio = cost / (2 * mttf)
    return math.sqrt(2 * cost * mttf) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


def expected_mttf(settings: Settings, failures: int, seconds: float) -> float:
    """Estimates the mean time to failure from a prior and from the run's own record.

    The prior counts as one failure's worth of experience, but never hides a worse record.
    """
    hours = settings.recovery.mttf_hours
    prior = hours * 3600 if hours else NODE_MTTF_SECONDS / settings.cluster.nodes
    blended = (prior + seconds) / (failures + 1)
    return min(blended, seconds / failures) if failures and seconds else blended


def memory_interval(cost: float, step_seconds: float, mttf: float) -> int:
    """Gives the steps between snapshots: Daly's, or more if they would cost over 1%."""
    seconds = max(daly_seconds(cost, mttf), cost / MAX_SNAPSHOT_OVERHEAD)
    return _tidy(seconds / step_seconds)


def disk_interval(
    cost: float, write_seconds: float, step_seconds: float, mttf: float, with_buddies: bool
) -> int:
    """Gives the steps between checkpoints.

    That is Daly's interval for the failures that only the disk survives, up to half an hour. It is
    longer if the disk would otherwise be busy for over a tenth of the time.
    """
    best = daly_seconds(cost, mttf / DISK_SHARE_OF_FAILURES if with_buddies else mttf)
    return _tidy(max(min(best, MAX_DISK_SECONDS), write_seconds / MAX_DISK_BUSY) / step_seconds)


def _tidy(steps: float) -> int:
    """Rounds up to 1, 2, 3, 5 or 7 times a power of ten, so that noise seldom moves it."""
    scale: int = 10 ** max(0, math.floor(math.log10(max(steps, 1))))
    return next(digit * scale for digit in (1, 2, 3, 5, 7, 10) if digit * scale >= steps)


class IntervalTuner:
    """Collects recent timings of steps, snapshots and writes, and chooses `auto` intervals."""

    def __init__(self, settings: CurrentSettings, snapshots: bool, with_buddies: bool) -> None:
        self._settings = settings
        self._snapshots = snapshots
        self._with_buddies = with_buddies
        self.step_seconds: deque[float] = deque(maxlen=31)
        self.snapshot_seconds: deque[float] = deque(maxlen=9)
        self.write_seconds: deque[float] = deque(maxlen=5)

    @classmethod
    def assuming(
        cls, settings: Settings, step: float, snapshot: float, write: float
    ) -> "IntervalTuner":
        """Gives the tuner that a supervised run would have once it had measured these seconds."""
        cluster = settings.cluster
        with_buddies = cluster.nodes + cluster.spares > 1
        tuner = cls(lambda: settings, snapshots=True, with_buddies=with_buddies)
        tuner.step_seconds.extend([step] * 3)
        tuner.snapshot_seconds.extend([snapshot] * 3)
        tuner.write_seconds.append(write)
        return tuner

    def intervals(self, failures: int, trained_seconds: float) -> Intervals:
        """Gives the intervals to use now. One that the settings fix is given as it is."""
        settings = self._settings()
        wanted = settings.checkpoint
        memory = wanted.memory_every_steps if self._snapshots else 0
        mttf = expected_mttf(settings, failures, trained_seconds)
        step = max(median(self.step_seconds), 1e-6) if self.step_seconds else None
        cost = median(self.snapshot_seconds) if self.snapshot_seconds else None
        if memory == "auto":
            measured = len(self.snapshot_seconds) >= 3
            memory = memory_interval(cost, step, mttf) if cost and step and measured else 1
        disk = wanted.every_steps
        if disk == "auto" and cost and step and self.write_seconds:
            buddies = self._with_buddies and memory > 0
            disk = disk_interval(cost, median(self.write_seconds), step, mttf, buddies)
        elif disk == "auto" and step and len(self.step_seconds) >= 3:  # no save is measured yet
            disk = _tidy(min(FIRST_DISK_SECONDS, mttf / 10) / step)
        elif disk == "auto":
            disk = 0
        return Intervals(memory, disk)
