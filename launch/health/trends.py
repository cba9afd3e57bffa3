"""Arithmetic over one device's recent samples."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise, takewhile
from statistics import median

from .samples import GpuSample, Series

WINDOW_SECONDS = 3600
_SPACING_SECONDS = 5
# A GPU that has just been given work warms up for minutes, and that is no trend.
_SETTLING_MINUTES = 5
_STEADY_POWER = 0.1


def extended[T](series: Series[T], now: float, sample: T) -> Series[T]:
    """With the new sample, less those that are too old or, at a fast poll, too close."""
    crowded = len(series) > 1 and series[-1][0] - series[-2][0] < _SPACING_SECONDS
    kept = series[:-1] if crowded else series
    return [point for point in kept if now - point[0] <= WINDOW_SECONDS] + [(now, sample)]


def growth[T](series: Series[T], counter: Callable[[T], int | None]) -> int:
    """How much a counter rose. A reset is not a fall, and what it held at first is not news."""
    counts = [count for _, sample in series if (count := counter(sample)) is not None]
    return sum(max(0, after - before) for before, after in pairwise(counts))


def lasted[T](series: Series[T], condition: Callable[[T], bool]) -> float:
    """For how many seconds the condition has held without a break."""
    times = [time for time, _ in takewhile(lambda point: condition(point[1]), reversed(series))]
    return times[0] - times[-1] if times else 0.0


def warming_at_steady_load(series: Series[GpuSample]) -> float:
    """°C gained since the GPU settled at its present power. Medians by minute tame the noise."""
    by_age: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for time, gpu in reversed(series):
        if gpu.watts is not None and gpu.celsius is not None:
            by_age[int((series[-1][0] - time) // 60)].append((gpu.watts, gpu.celsius))
    minutes = [
        (median(watts for watts, _ in points), median(celsius for _, celsius in points))
        for points in by_age.values()
    ]
    if not minutes:
        return 0.0
    watts_now, celsius_now = minutes[0]
    steady = takewhile(lambda then: abs(then[0] - watts_now) <= _STEADY_POWER * watts_now, minutes)
    settled = list(steady)[:-_SETTLING_MINUTES]
    return celsius_now - settled[-1][1] if settled else 0.0
