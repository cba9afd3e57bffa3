"""Mean time to failure, with an exact interval for failures that come at a constant rate."""

import math
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Mttf:
    """An estimate with its confidence interval. With no failure yet, only `low` is known."""

    estimate: float | None
    low: float
    high: float | None

    def times(self, factor: float) -> "Mttf":
        estimate = None if self.estimate is None else self.estimate * factor
        high = None if self.high is None else self.high * factor
        return Mttf(estimate, self.low * factor, high)


def estimate_mttf(failures: int, exposure_seconds: float) -> Mttf:
    """Gives the mean time to failure, with Garwood's interval.

    The time since the last failure counts as exposure, though no failure has ended it.
    """
    tail = (1 - CONFIDENCE) / 2
    low = exposure_seconds / _poisson_mean(failures, tail)
    if failures == 0:
        return Mttf(None, low, None)
    high = exposure_seconds / _poisson_mean(failures - 1, 1 - tail)
    return Mttf(exposure_seconds / failures, low, high)


def _poisson_mean(count: int, chance: float) -> float:
    """Finds by bisection the Poisson mean at which `count` or fewer events have this chance.

    SciPy has this function, but would be 35 MB for it alone.
    """
    # Near the answer, terms further below `count` than this are under rounding error.
    counts = range(max(0, count - 12 * math.isqrt(count) - 20), count + 1)
    low = (counts[0] + count) / 2 if counts[0] else 0.0
    high = 2.0 * count + 20
    for _ in range(60):
        mean = (low + high) / 2
        terms = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in counts)
        if sum(map(math.exp, terms)) > chance:
            low = mean
        else:
            high = mean
    return low
