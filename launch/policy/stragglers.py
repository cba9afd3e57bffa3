"""Tells a slow rank from the ranks that wait for it."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median_low

# Slowness that costs the run less than this is not worth a swap.
_LEAST_SHARE_OF_STEP = 0.1


def slow_ranks(
    busy_seconds: Mapping[int, float], ranks_per_stage: int, step_seconds: float, ratio: float
) -> dict[int, str]:
    """Gives the ranks that work `ratio` times longer than their peers, each with the evidence.

    Steps take all ranks equally long, so what counts is the time outside communication.
    Pipeline stages differ in their work, so each rank is compared within its own.
    """
    stages: dict[int, dict[int, float]] = defaultdict(dict)
    for rank, seconds in busy_seconds.items():
        if seconds > 0:
            stages[rank // ranks_per_stage][rank] = seconds
    slow = {}
    for stage in stages.values():
        usual = median_low(stage.values())
        for rank, seconds in stage.items():
            if seconds > usual * ratio and seconds - usual > step_seconds * _LEAST_SHARE_OF_STEP:
                slow[rank] = (
                    f"rank {rank} works {seconds:.3f} s a step, "
                    f"where its stage's median is {usual:.3f} s"
                )
    return slow
