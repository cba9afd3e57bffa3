"""Scales with round ticks. Positions are percentages, so a chart fits any width."""

import math
from dataclasses import dataclass

from ...run.text import si

_TIME_UNITS = [(86_400, "d"), (3600, "h"), (60, "min"), (1, "s")]
_LARGEST, _DIGITS = 1e100, 100


def drawable(value: float) -> float:
    """Bounds and rounds a value, so that an axis can be computed between it and any other."""
    return round(min(max(value, -_LARGEST), _LARGEST), _DIGITS)


@dataclass(frozen=True)
class Axis:
    """A range of values. Its ticks are labelled in multiples of `unit`, followed by `suffix`."""

    low: float
    high: float
    unit: float = 1
    suffix: str = ""

    @classmethod
    def of_time(cls, seconds: float) -> "Axis":
        """Gives an axis from 0 to `seconds`, in the largest unit that fits three times."""
        unit, name = next((each for each in _TIME_UNITS if seconds >= 3 * each[0]), (1, "s"))
        return cls(0, seconds or 1, unit, f" {name}")

    @classmethod
    def around(cls, low: float, high: float) -> "Axis":
        """Gives an axis over these values, with a margin at each end."""
        margin = (high - low) * 0.04 or abs(high) * 0.04 or 1
        return cls(low - margin, high + margin)

    def place(self, value: float) -> float:
        """Gives how far along the axis a value lies, in percent."""
        return round(100 * (value - self.low) / (self.high - self.low), 4)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The place and the label of each tick: at most eight, at round values."""
        low, high = self.low / self.unit, self.high / self.unit
        scale = 10.0 ** math.floor(math.log10((high - low) / 6))
        gap = next(digit * scale for digit in (1, 2, 5, 10) if (high - low) / (digit * scale) <= 7)
        values = (n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1))
        return [
            (
                self.place(value * self.unit),
                (si(value) if gap >= 1e4 else f"{value:g}") + self.suffix,
            )
            for value in values
        ]
