"""An attempt's first step is slower than the rest, and that is part of starting."""

from dataclasses import dataclass, field
from statistics import median

from .interruptions import Interruption
from .starts import Start
from .steps import KeptStep
from .time_account import Category, TimeAccount

_STEPS_THAT_SHOW_IT = 6


@dataclass
class WarmUp:
    after: Interruption | None
    start: Start
    steps: list[KeptStep] = field(default_factory=list)
    """The attempt's first few."""

    @property
    def has_shown(self) -> bool:
        return len(self.steps) == _STEPS_THAT_SHOW_IT

    def discount(self, time: TimeAccount, category: Category) -> None:
        """Moves what the first step took beyond the usual to `category`."""
        if len(self.steps) < 2 or self.steps[0].fate != "kept":
            return
        first, *later = self.steps
        usual = median(step.seconds / step.work for step in later) * first.work
        # Its waits for data and saves are already out of its productive time.
        excess = max(min(first.seconds, first.productive) - max(usual, 0.0), 0.0)
        first.productive -= excess
        first.warm_up = max(first.seconds - max(usual, 0.0), 0.0)
        time.move(excess, "productive", category)
        self.start.first_step = (self.start.first_step or 0.0) + excess
        if self.after:
            self.after.downtime_seconds += excess
