"""Tells a spike in the loss from noise, and divergence from a spike."""

import math
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from ..settings.schema import Numerics

_WINDOW, _ENOUGH = 128, 32
# About six standard deviations, in median absolute deviations.
_DEVIATIONS = 9
# In standard errors: a fall that noise cannot explain, and one that is worth more evidence.
_CLEAR_FALL, _POSSIBLE_FALL = 3.0, 2.0
# The least standard error, as a share of the jump. A model that has collapsed still creeps down, so
# a smaller change counts as noise.
_LEAST_ERROR = 0.002


@dataclass(frozen=True)
class Spike:
    """News of a spike: that it has begun, that the run has diverged, or that it is recovering."""

    text: str
    began: bool = False
    diverged: bool = False


class LossMonitor:
    """Compares each step's loss with the median of the recent ones."""

    def __init__(self, numerics: Callable[[], Numerics]) -> None:
        """`numerics` gives the settings in force."""
        self._numerics = numerics
        self._usual: deque[float] = deque(maxlen=_WINDOW)
        self._last_step = 0
        self._spike_began = 0
        self._judged_step = 0
        self._spike: list[float] = []

    def observe(self, step: int, loss: float, blend_starts: Container[int] = ()) -> Spike | None:
        """Takes a step's loss, and gives news if a spike begins or has lasted.

        Steps that are replayed after a restart are ignored.
        """
        if step <= self._last_step:
            return None
        self._last_step = step
        if step in blend_starts:  # another blend may have a higher loss for good
            self._usual.clear()
        usual = median(self._usual) if len(self._usual) >= _ENOUGH else None
        if usual is None or not self._stands_out(loss, usual):
            self._usual.append(loss)
            self._spike.clear()
            return None
        steps = self._numerics().divergence_steps
        if not self._spike:
            self._spike = [loss]
            self._spike_began = self._judged_step = step
            return Spike(f"the loss jumped from about {usual:.4f} to {loss:.4f}", began=True)
        if not steps:
            return None
        self._spike.append(loss)
        return self._judge(step, usual) if step - self._judged_step >= steps else None

    def _judge(self, step: int, usual: float) -> Spike | None:
        """Decides whether a lasting spike is divergence.

        A loss that is falling again has only found a new level, as after a change of data.
        """
        fall = _fall(self._spike, _LEAST_ERROR * (median(self._spike) - usual))
        since = f"since step {self._spike_began}"
        text = (
            f"the loss has stayed far above {usual:.4f} {since}, and is now {self._spike[-1]:.4f}"
        )
        if fall < _POSSIBLE_FALL:
            return Spike(f"{text}. It is not falling", diverged=True)
        self._judged_step = step
        if fall < _CLEAR_FALL:
            return None
        self._usual = deque(self._spike, maxlen=_WINDOW)
        self._spike = []
        return Spike(f"{text}. It is falling again, so the run goes on")

    def _stands_out(self, loss: float, usual: float) -> bool:
        if loss - usual <= abs(usual) * (self._numerics().spike_ratio - 1):
            return False
        return loss - usual > _DEVIATIONS * median(abs(each - usual) for each in self._usual)


def _fall(losses: Sequence[float], least_error: float) -> float:
    """Gives how clearly the losses fall, in standard errors. A clear recent trend decides."""
    if len(losses) < 4:
        return 0.0
    overall = _drop_between_halves(losses, least_error)
    recent = _drop_between_halves(losses[len(losses) // 2 :], least_error)
    return recent if abs(recent) >= _CLEAR_FALL else overall


def _drop_between_halves(losses: Sequence[float], least_error: float) -> float:
    half = len(losses) // 2
    drop = median(losses[:half]) - median(losses[-half:])
    # Neighbours' differences give the noise whatever the trend is. With normal noise, their median
    # is 0.95 standard deviations, and a median of n losses is off by 1.25 / √n of one.
    noise = median(abs(after - before) for before, after in pairwise(losses)) / 0.95
    return drop / max(1.25 * noise * math.sqrt(2 / half), least_error)
