"""Keeps the last hour of one device's samples, and measures how they have changed."""

from collections.abc import Callable
from itertools import pairwise, takewhile

WINDOW_SECONDS = 3600
_SPACING_SECONDS = 5

type Series[T] = list[tuple[float, T]]
"""One device's samples with their times in seconds, oldest first."""


def extended[T](series: Series[T], now: float, sample: T) -> Series[T]:
    """Gives the series with a new sample, less those that are too old or too close together."""
    crowded = len(series) > 1 and series[-1][0] - series[-2][0] < _SPACING_SECONDS
    kept = series[:-1] if crowded else series
    return [point for point in kept if now - point[0] <= WINDOW_SECONDS] + [(now, sample)]


def growth[T](series: Series[T], counter: Callable[[T], int | None]) -> int:
    """Gives how much a counter rose over the series. A reset of the counter counts as no change."""
    counts = [count for _, sample in series if (count := counter(sample)) is not None]
    return sum(max(0, after - before) for before, after in pairwise(counts))


def lasted[T](series: Series[T], condition: Callable[[T], bool]) -> float:
    """Gives for how many seconds the condition has held without a break, up to now."""
    times = [time for time, _ in takewhile(lambda point: condition(point[1]), reversed(series))]
    return times[0] - times[-1] if times else 0.0
