"""Tells a spike in the loss from noise, and divergence from a spike."""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from statistics import median

from .settings.schema import Numerics

_WINDOW, _ENOUGH = 128, 32
# About six standard deviations, in median absolute deviations.
_DEVIATIONS = 9


@dataclass(frozen=True)
class Spike:
    diverged: bool
    text: str


class LossWatch:
    def __init__(self, numerics: Numerics) -> None:
        self._numerics = numerics
        self._usual: deque[float] = deque(maxlen=_WINDOW)
        self._last_step = 0
        self._spike_began: int | None = None

    def observe(self, step: int, loss: float, blend_starts: Container[int] = ()) -> Spike | None:
        """Speaks as a spike begins, and again if it lasts. Replayed steps are old news."""
        if step <= self._last_step:
            return None
        self._last_step = step
        if step in blend_starts:  # another blend may have a higher loss for good
            self._usual.clear()
        usual = median(self._usual) if len(self._usual) >= _ENOUGH else None
        if usual is None or not self._stands_out(loss, usual):
            self._usual.append(loss)
            self._spike_began = None
            return None
        if self._spike_began is None:
            self._spike_began = step
            return Spike(False, f"the loss jumped from about {usual:.4f} to {loss:.4f}")
        steps = self._numerics.divergence_steps
        if steps and step - self._spike_began >= steps:
            text = f"the loss has stayed far above {usual:.4f} since step {self._spike_began}"
            return Spike(True, f"{text}, and is now {loss:.4f}")
        return None

    def _stands_out(self, loss: float, usual: float) -> bool:
        if loss - usual <= abs(usual) * (self._numerics.spike_ratio - 1):
            return False
        return loss - usual > _DEVIATIONS * median(abs(each - usual) for each in self._usual)
