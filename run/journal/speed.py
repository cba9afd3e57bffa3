"""Step time, tokens per second and MFU. Whatever shows one of them gets it from here."""

from typing import NamedTuple

from .events import Step


def step_seconds(step: Step) -> float:
    """Gives the time since the step before, with the waits for data and saves.

    Evaluation is left out. A throughput that left the waits out too would be one that the run never
    reaches.
    """
    return step.seconds + step.save_seconds


def mfu(flops: float, seconds: float, peak_flops: float) -> float | None:
    """Gives model FLOPs utilisation, or None if it is not known. The peak is of all ranks."""
    return flops / (seconds * peak_flops) if min(flops, seconds * peak_flops) > 0 else None


class Speed(NamedTuple):
    """What one or more steps did, and how long they took. A count that is not known is 0."""

    steps: int
    tokens: int
    flops: float
    seconds: float
    peak_flops: float
    """The peak of all the ranks together, averaged over the time if their number changed."""

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens and self.seconds > 0 else None

    @property
    def mfu(self) -> float | None:
        return mfu(self.flops, self.seconds, self.peak_flops)
