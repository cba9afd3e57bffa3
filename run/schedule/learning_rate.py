"""The learning rate is a function of the step alone, so there is no scheduler state to restore."""

import math
from collections.abc import Callable

from ..settings import Settings


def learning_rate(settings: Settings, step: int, tokens: Callable[[int], int]) -> float:
    """Gives the rate for a step, counted from 1: a linear warm-up, then the chosen decay.

    `tokens` counts those of the first so many steps. A decay whose length is `train.tokens` goes by
    them, so that neither a ramp nor a change of batch bends it.
    """
    optimizer = settings.optimizer
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    now, decay_from, end = step, optimizer.warmup_steps, settings.schedule_steps
    if settings.train.tokens and optimizer.schedule_steps is None:
        now, decay_from, end = tokens(now), tokens(decay_from), settings.train.tokens
    if optimizer.schedule == "wsd":
        decay_from = max(decay_from, round(end * (1 - optimizer.decay_fraction)))
    gone = min(max(now - decay_from, 0) / max(end - decay_from, 1), 1)
    left = 1 - gone if optimizer.schedule == "wsd" else (1 + math.cos(math.pi * gone)) / 2
    return optimizer.lr * (optimizer.final_lr_fraction + (1 - optimizer.final_lr_fraction) * left)
