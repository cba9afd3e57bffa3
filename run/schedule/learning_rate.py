"""The learning rate is a function of the step alone, so there is no scheduler state to restore."""

import math

from ..settings import Settings


def learning_rate(settings: Settings, step: int) -> float:
    """Gives the rate for a step, counted from 1: a linear warm-up, then the chosen decay."""
    optimizer, end = settings.optimizer, settings.schedule_steps
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    decay_from = optimizer.warmup_steps
    if optimizer.schedule == "wsd":
        decay_from = max(decay_from, round(end * (1 - optimizer.decay_fraction)))
    gone = min(max(step - decay_from, 0) / max(end - decay_from, 1), 1)
    left = 1 - gone if optimizer.schedule == "wsd" else (1 + math.cos(math.pi * gone)) / 2
    return optimizer.lr * (optimizer.final_lr_fraction + (1 - optimizer.final_lr_fraction) * left)
