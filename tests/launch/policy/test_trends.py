"""Stragglers and loss spikes."""

import math
import random

from outlast.launch.policy.stragglers import slow_ranks
from outlast.run.control.loss_monitor import LossMonitor
from outlast.run.settings.schema import Numerics


def test_a_slow_rank_is_compared_within_its_stage():
    busy = {0: 1.0, 1: 1.02, 2: 1.6, 3: 1.62}
    assert slow_ranks(busy, 2, 2.0, 1.25) == {}
    assert list(slow_ranks(busy | {1: 1.5}, 2, 2.0, 1.25)) == [1]


def test_slowness_that_costs_the_run_little_is_let_be():
    assert slow_ranks({0: 0.01, 1: 0.03}, 2, 1.0, 1.25) == {}


def spikes(bump):
    watch, dice = LossMonitor(lambda: Numerics(divergence_steps=50)), random.Random(0)
    curve = (2 + 9 * math.exp(-step / 40) + dice.gauss(0, 0.1) + bump(step) for step in range(600))
    found = [watch.observe(step, loss) for step, loss in enumerate(curve)]
    return [(step, spike.diverged) for step, spike in enumerate(found) if spike]


def test_a_falling_noisy_loss_raises_nothing():
    assert spikes(lambda step: 0) == []


def test_a_spike_that_passes_is_one_alert():
    assert spikes(lambda step: 3 * (400 <= step < 420)) == [(400, False)]


def test_a_spike_that_lasts_is_divergence():
    assert spikes(lambda step: 3 * (step >= 400))[:2] == [(400, False), (450, True)]
