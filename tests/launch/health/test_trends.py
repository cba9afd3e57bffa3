import math
import random

import pytest

from outlast.launch.health.gpu_rules import WARMING_CELSIUS, warming_at_steady_load
from outlast.launch.health.gpus import GpuSample
from outlast.launch.health.trends import extended, growth


def most_warming(watts_at, drift_per_hour=0.0):
    """A simulated GPU that nears its load's temperature with a two-minute time constant."""
    noise, series, celsius, most = random.Random(1), [], 30.0, 0.0
    for now in range(0, 5400, 10):
        target = 25 + 0.07 * watts_at(now) + drift_per_hour * now / 3600
        celsius += (target - celsius) * (1 - math.exp(-10 / 120))
        watts = watts_at(now) * noise.uniform(0.95, 1.05)
        sample = GpuSample(0, celsius=round(celsius + noise.gauss(0, 1)), watts=watts)
        series = extended(series, now, sample)
        most = max(most, warming_at_steady_load(series))
    return most


@pytest.mark.parametrize(
    "watts_at",
    [
        lambda now: 650,
        lambda now: 70 if now < 1000 else 650,
        lambda now: 70 if now % 1800 < 200 else 650,
        lambda now: 300 + now / 15,
    ],
    ids=["cold start", "idle, then training", "restarts", "rising load"],
)
def test_warming_that_the_load_explains_is_no_trend(watts_at):
    assert most_warming(watts_at) < WARMING_CELSIUS


def test_a_slow_drift_is_a_trend():
    assert most_warming(lambda now: 650, drift_per_hour=15) >= WARMING_CELSIUS


def test_a_fast_poll_keeps_the_series_short_and_loses_no_growth():
    series = []
    for tick in range(2000):
        series = extended(series, tick / 10, tick)
    assert len(series) < 50
    assert growth(series, lambda count: count) == 1999
