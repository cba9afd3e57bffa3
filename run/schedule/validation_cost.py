"""What validation costs, in training steps, since training waits for it."""

import math
from typing import NamedTuple

from ..data.record import DataRecord
from ..settings import Settings
from ..text import plural
from .schedule import TrainingSchedule
from .validation import HeldOutSet, validation_sets

STEPS_PER_BATCH = 1 / 3
"""A batch takes only the forward pass. Each set's last one is padded."""
_WORTH_A_WARNING = 0.05


class ValidationCost(NamedTuple):
    """The estimated cost of validating on the sets of the run's last blend."""

    steps: float
    """Of one validation."""
    times: int
    warning: str | None
    """Set if sources that are read whole take much of the run."""


def validation_cost(schedule: TrainingSchedule, record: DataRecord) -> ValidationCost:
    settings, last = schedule.base, schedule.last_step
    if not (every := settings.data.validate_every_steps):
        return ValidationCost(0.0, 0, None)
    sets = validation_sets(schedule, record, schedule.blends[-1].first_step)
    times = math.ceil(last / every)
    steps = sum(_steps(each, settings) for each in sets)
    # One batch is the least that any set takes, so a smaller one would not help.
    large = [each for each in sets if each.is_whole and each.tokens > settings.tokens_per_step]
    if sum(_steps(each, settings) for each in large) * times < _WORTH_A_WARNING * last:
        return ValidationCost(steps, times, None)
    largest = max(large, key=lambda each: each.tokens)
    warning = (
        f"validation will take an estimated {steps * times / (last + steps * times):.0%} of the "
        f"run: {largest.name} has weight 0, so all its {largest.tokens:,} tokens are read "
        f"{plural(times, 'time')}. Give a smaller source, or raise data.validate_every_steps."
    )
    return ValidationCost(steps, times, warning)


def _steps(held_out: HeldOutSet, settings: Settings) -> float:
    sequences = math.ceil(held_out.tokens / settings.train.seq_len)
    if not held_out.is_whole:
        sequences = min(sequences, settings.data.validation_sequences)
    return math.ceil(sequences / settings.train.global_batch) * STEPS_PER_BATCH
