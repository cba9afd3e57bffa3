"""Mean time to failure, with an exact interval for failures that come at a constant rate."""

import math
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Mttf:
    """With no failure yet there is only a lower bound."""

    estimate: float | None
    low: float
    high: float | None

    def times(self, factor: float) -> "Mttf":
        estimate, high = (value and value * factor for value in (self.estimate, self.high))
        return Mttf(estimate, self.low * factor, high)


def estimate_mttf(failures: int, exposure_seconds: float) -> Mttf:
    """Garwood's interval. The time since the last failure counts, though none ended it."""
    tail = (1 - CONFIDENCE) / 2
    low = exposure_seconds / _poisson_mean(failures, tail)
    if failures == 0:
        return Mttf(None, low, None)
    high = exposure_seconds / _poisson_mean(failures - 1, 1 - tail)
    return Mttf(exposure_seconds / failures, low, high)


def _poisson_mean(count: int, chance: float) -> float:
    """The mean at which `count` or fewer events have this chance. SciPy is 35 MB for this alone."""
    # Near the answer, terms further below `count` than this are under rounding error.
    counts = range(max(0, count - 12 * math.isqrt(count) - 20), count + 1)
    low, high = (counts[0] + count) / 2 if counts[0] else 0.0, 2.0 * count + 20
    for _ in range(60):
        mean = (low + high) / 2
        terms = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in counts)
        low, high = (mean, high) if sum(map(math.exp, terms)) > chance else (low, mean)
    return low
