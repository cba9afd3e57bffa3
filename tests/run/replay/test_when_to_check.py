import math
import random

import pytest

from outlast.run.replay.pace import Pace
from outlast.run.replay.spikes import LOSS, NORM, Spike, SpikeDetector


@pytest.mark.parametrize(("step_seconds", "cost"), [(0.01, 0.03), (3.1, 0.4), (60, 2)])
def test_auto_spends_just_under_half_a_percent_though_one_check_stalls(step_seconds, cost):
    pace, now, checks = Pace(), 0.0, 0
    for step in range(1, 50_000):
        now += step_seconds
        if pace.is_due("auto", step, now):
            checks += 1
            now += cost
            pace.note_check(36_000 if checks == 5 else cost, now)
    assert 0.003 < checks * cost / now < 0.005


def test_a_first_check_that_compiles_does_not_put_off_the_second_for_hours():
    pace = Pace()
    pace.note_check(60, 0)
    second = next(step for step in range(1, 10_000) if pace.is_due("auto", step, 3 * step))
    pace.note_check(0.4, 0)
    third = next(step for step in range(1, 10_000) if pace.is_due("auto", step, 3 * step))
    assert (second, third) == (250, 34)


def test_a_number_of_steps_is_kept_to():
    assert [step for step in range(1, 10) if Pace().is_due(4, step, 0)] == [4, 8]
    assert not Pace().is_due(0, 4, 0)


def picked(changed):
    dice, detector = random.Random(0), SpikeDetector()
    found = []
    for step in range(1, 3000):
        usual = {LOSS: 2 + 8 / step**0.5 + dice.gauss(0, 0.03), NORM: dice.lognormvariate(0, 0.15)}
        found += [
            (step, each.name) for each in detector.observe(step, usual | changed.get(step, {}))
        ]
    return found


def test_noise_and_nans_are_no_spikes():
    assert picked({50: {LOSS: math.nan}, 60: {NORM: math.inf}}) == []


def test_a_spike_is_picked_once_unless_it_grows_or_much_later():
    norms = {100: 10, 101: 12, 102: 9, 103: 40, 500: 30, 1200: 10}
    changed = {step: {NORM: norm} for step, norm in norms.items()} | {700: {LOSS: 3.5}}
    assert picked(changed) == [(100, NORM), (103, NORM), (700, LOSS), (1200, NORM)]


def test_a_spike_recurs_if_most_of_its_height_does():
    spike = Spike(NORM, 10, 1)
    again = [spike.recurs_in({NORM: norm}) for norm in (10.3, 1.1, 50, math.nan)]
    assert again == [True, False, False, False]
