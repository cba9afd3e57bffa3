"""Chooses the steps whose parts are measured, so that the cost does not grow with the run."""

import itertools
import math

from ..model.layout import Layout

# What measuring may cost a rank's host, as a mean over all steps.
_BUDGET_SECONDS = 350e-6
# The CPU's are rounded up from `scripts/bench-breakdown`. That of a GPU's event is assumed.
_MARK_SECONDS = {"cpu": 4e-6, "cuda": 20e-6}
_WAIT_SECONDS = 0.5e-6
_MARKS_IN_THE_LOOP = 26
_WAITS_PER_LAYER = 10
# The supervisor hears from at most so many ranks a step, as a mean.
_MESSAGES_PER_STEP = 256
# So many steps after an attempt's first are always measured, so that a short one has a breakdown.
_EARLY_STEPS = 2


def period(layout: Layout, layers: int, device: str, is_watched: bool = True) -> int:
    """Gives N, where one step in N is measured. Every rank comes to the same number.

    Unless it is 1 it is an odd prime, so that the measured steps have their fair share of what
    comes at round intervals, such as snapshots and garbage collection. Unless a watchdog
    already has each wait marked, measuring does that too.
    """
    marks = _MARKS_IN_THE_LOOP + 2 * layout.micro_batches * layout.virtual_stages
    groups = (layout.tensor > 1) + layout.context - 1
    waits = layout.micro_batches * layers / layout.pipeline * groups * _WAITS_PER_LAYER
    if not is_watched:
        marks += 3 * math.ceil(waits)
    seconds = marks * _MARK_SECONDS[device] + waits * _WAIT_SECONDS
    least = math.ceil(max(seconds / _BUDGET_SECONDS, layout.ranks / _MESSAGES_PER_STEP))
    if least == 1:
        return 1
    odd = itertools.count(least | 1, 2)
    return next(n for n in odd if all(n % factor for factor in range(3, math.isqrt(n) + 1)))


def is_measured(step: int, first_step: int, every: int) -> bool:
    """Whether to measure `step`, in an attempt that began with `first_step`, which may compile."""
    return step > first_step and (step <= first_step + _EARLY_STEPS or step % every == 0)
