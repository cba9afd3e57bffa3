"""Picks the steps whose loss or gradient norm is odd enough to be computed again."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

LOSS, NORM = "loss", "gradient norm"

_RATIOS = {LOSS: 1.1, NORM: 2.0}
_WINDOW, _ENOUGH = 64, 8
# About six standard deviations, in median absolute deviations.
_DEVIATIONS = 9
# For so many steps after a spike, only a far higher one is checked. Each costs a step.
_QUIET_STEPS, _FAR_HIGHER = 1000, 2.0


@dataclass(frozen=True)
class Spike:
    """A value that stands far above those of the recent steps."""

    name: str
    value: float
    usual: float

    def recurs_in(self, values: Mapping[str, float]) -> bool:
        """Whether a second computation got the same, by a margin that no rounding can exceed."""
        return abs(values[self.name] - self.value) <= (self.value - self.usual) / 2

    def __str__(self) -> str:
        return f"a {self.name} of {self.value:.4g}, where {self.usual:.4g} is usual"


class SpikeDetector:
    """Goes only by what it is given, so every rank picks the same steps."""

    def __init__(self) -> None:
        self._recent = {name: deque[float](maxlen=_WINDOW) for name in _RATIOS}
        self._last: dict[str, tuple[int, float]] = {}
        """The step of the last spike that was picked, and its height above the usual."""

    def observe(self, step: int, values: Mapping[str, float]) -> list[Spike]:
        """Takes a step's `LOSS` and `NORM`. A NaN is no spike, since it ends the attempt anyway."""
        if not all(map(math.isfinite, values.values())):
            return []
        spikes = [spike for name in values if (spike := self._spike(step, name, values[name]))]
        for name, value in values.items():
            self._recent[name].append(value)
        return spikes

    def _spike(self, step: int, name: str, value: float) -> Spike | None:
        recent = self._recent[name]
        if len(recent) < _ENOUGH or value <= (usual := median(recent)) * _RATIOS[name]:
            return None
        height = value - usual
        if height <= _DEVIATIONS * median(abs(each - usual) for each in recent):
            return None
        last_step, last_height = self._last.get(name, (step, 0.0))
        if step - last_step < _QUIET_STEPS and height <= _FAR_HIGHER * last_height:
            return None
        self._last[name] = step, height
        return Spike(name, value, usual)
