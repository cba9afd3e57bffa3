"""What is made of a loss that steps up and stays up."""

import math
import random

import pytest

from outlast.run.control.loss_monitor import LossMonitor
from outlast.run.settings.schema import Numerics


def watch(after, noise, seed=0, steps=4000):
    """The loss is 1 until step 100, and then `after` the steps since."""
    losses, dice, said = LossMonitor(Numerics), random.Random(seed), []
    for step in range(1, steps):
        loss = (1.0 if step < 100 else after(step - 100)) + dice.gauss(0, noise)
        if spike := losses.observe(step, loss):
            said.append((step, spike))
            if spike.diverged:
                break
    return said


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("after", "noise"),
    [
        (lambda steps: 2 - steps / 4000, 0),
        (lambda steps: 2 - steps / 4000, 0.003),
        (lambda steps: 2 - steps / 4000, 0.05),
        (lambda steps: 1.6 + 0.4 * math.exp(-steps / 200), 0.01),
        (lambda steps: 3 - min(abs(steps - 330), 600) / 1000, 0.01),  # it rose first
    ],
)
def test_a_loss_that_is_falling_again_goes_on_and_says_so(after, noise, seed):
    (_, began), (_, settled) = watch(after, noise, seed, steps=1500)
    assert began.began and not (settled.began or settled.diverged)
    assert "falling again" in settled.text


@pytest.mark.parametrize(
    "after",
    [
        lambda steps: 7,
        lambda steps: 7 - steps / 20_000,  # it would need 120,000 steps to get back
        lambda steps: 2 + steps / 1000,
        lambda steps: 7 + 4 * (steps < 20),
        lambda steps: 4 + abs(steps - 330) / 200,  # it fell first
    ],
)
def test_a_loss_that_stays_up_or_climbs_is_divergence(after):
    step, spike = watch(after, 0.01)[-1]
    assert spike.diverged and step in (600, 1100)


def test_divergence_from_the_new_level_is_still_found():
    said = watch(lambda steps: 2 - steps / 4000 if steps < 1000 else 7 + steps / 1000, 0.01)
    assert [(step, spike.diverged) for step, spike in said] == [
        (100, False),
        (600, False),
        (1100, False),
        (1600, True),
    ]
