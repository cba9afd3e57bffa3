"""Estimates what saving will cost, by giving the run's own `IntervalTuner` assumed timings."""

from dataclasses import dataclass

from ..model.arithmetic import parameters
from ..saving.host_memory import BYTES_PER_PARAMETER, snapshot_bytes
from ..saving.intervals import IntervalTuner, expected_mttf
from ..settings import Settings

# Assumed bytes per second.
COPY_RATE = 10e9
"""From each GPU to pinned memory while all copy at once: a sixth of PCIe 5's nominal rate."""
DISK_RATE = 1e9
"""From each node to the file system."""


@dataclass(frozen=True)
class Saving:
    """The intervals that `auto` is expected to choose, and what they cost."""

    mttf_seconds: float
    copy_seconds: float
    memory_every_steps: int
    disk_every_steps: int
    snapshot_overhead: float
    """The share of the time spent copying, were none of it hidden behind the next step."""
    redone_share: float
    """The share of the time spent repeating steps after failures."""


def checkpoint_bytes(settings: Settings) -> int:
    return BYTES_PER_PARAMETER * parameters(settings.model)


def checkpoints_kept(settings: Settings) -> int:
    """Gives the most checkpoints that the run will hold: the newest ones and the milestones."""
    checkpoint, steps = settings.checkpoint, settings.train.steps
    every = checkpoint.keep_every_steps
    chosen = {step for step in checkpoint.keep_steps if step <= steps}
    if every:
        off_the_grid = [step for step in chosen if step % every]
        return checkpoint.keep + steps // every + len(off_the_grid)
    return checkpoint.keep + len(chosen)


def saving(settings: Settings, step_seconds: float) -> Saving:
    """Estimates the intervals and their cost for a run whose steps take this long."""
    snapshot = snapshot_bytes(settings, settings.ranks)
    copy_seconds = snapshot / COPY_RATE
    write_seconds = snapshot * settings.cluster.ranks_per_node / DISK_RATE
    tuner = IntervalTuner.assuming(settings, step_seconds, copy_seconds, write_seconds)
    intervals = tuner.intervals(failures=0, trained_seconds=0)
    mttf = expected_mttf(settings, failures=0, seconds=0)
    between = min(intervals.memory or intervals.disk, intervals.disk) * step_seconds
    return Saving(
        mttf,
        copy_seconds,
        intervals.memory,
        intervals.disk,
        copy_seconds / between,
        between / 2 / mttf,
    )
