import math
import random

import pytest

from outlast.run.saving.intervals import (
    Intervals,
    IntervalTuner,
    daly_seconds,
    expected_mttf,
    memory_interval,
)
from outlast.run.settings import load_settings

AUTO = load_settings("toy", ["checkpoint.every_steps=auto"])


@pytest.mark.parametrize(("cost", "mttf"), [(17, 316_000), (300, 3600), (0.02, 28_500)])
def test_dalys_interval_is_at_the_least_expected_run_time(cost, mttf):
    def time_per_useful_second(interval):
        return mttf * math.expm1((interval + cost) / mttf) / interval

    best = daly_seconds(cost, mttf)
    assert all(
        time_per_useful_second(best) < time_per_useful_second(best * other) for other in (0.9, 1.1)
    )


def test_snapshots_never_cost_over_one_percent():
    dice = random.Random(1)
    for _ in range(1000):
        cost, step, mttf = (10 ** dice.uniform(*span) for span in [(-4, 1), (-2, 2), (1, 7)])
        assert cost / (memory_interval(cost, step, mttf) * step) <= 0.01


def test_the_failure_rate_follows_the_record():
    prior = expected_mttf(AUTO, 0, 0)
    assert expected_mttf(AUTO, 0, 1e6) > prior
    assert expected_mttf(AUTO, 4, 4000) == 1000


def test_auto_measures_first_and_then_follows_the_failure_rate():
    tuner = IntervalTuner(lambda: AUTO, snapshots=True, with_buddies=True)
    assert tuner.intervals(0, 0) == Intervals(memory=1, disk=0)
    tuner.step_seconds.extend([3.0] * 5)
    assert tuner.intervals(0, 15).disk == 100
    tuner.snapshot_seconds.extend([0.02] * 3)
    tuner.write_seconds.append(20)
    calm, stormy = tuner.intervals(0, 86_400), tuner.intervals(24, 86_400)
    assert 1 < stormy.memory < calm.memory
    assert stormy.disk * 3.0 >= 10 * 20  # the disk is busy a tenth of the time at most


def test_numbers_stand_and_no_memory_means_no_snapshots():
    settings = load_settings("toy", ["checkpoint.memory_every_steps=3"])
    assert IntervalTuner(lambda: settings, True, True).intervals(9, 10) == Intervals(3, 50)
    assert IntervalTuner(lambda: AUTO, False, True).intervals(0, 0).memory == 0
