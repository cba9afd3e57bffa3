"""Reduces all the ranks' times to one event, whose size does not depend on their number."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..journal import events as ev
from ..journal.parts import OWN_WORK, PARTS, TRAFFIC, Part
from ..model.layout import Layout

# The ranks are ordered by stage, replica, context and tensor, as in train/setup/groups.py.
_AXES: dict[Part, tuple[int, ...]] = {
    "pipeline_parallel": (0,),
    "data_parallel": (1, 2),  # context-parallel ranks share the optimizer too
    "context_parallel": (2,),
    "tensor_parallel": (3,),
}
# A member stands out from the next by these shares of the step, and of its own shortest waits.
_SHARE_OF_STEP = 0.01
_SHARE_OF_WAITS = 0.2


class MeasuredStep(NamedTuple):
    """One step, as all the ranks measured it."""

    step: int
    seconds: float
    """Its length by the hosts' clocks, saves included."""
    parts: NDArray[np.float32]
    """The seconds, with a row for each rank and a column for each of `PARTS`."""
    tokens: int = 0


def groups(layout: Layout, part: Part) -> NDArray[np.int64]:
    """Gives the ranks that exchange this kind of traffic, with a row for each group."""
    ranks = np.arange(layout.ranks).reshape(layout.pipeline, layout.data, layout.context, -1)
    axes = _AXES[part]
    members = np.moveaxis(ranks, axes, range(-len(axes), 0))
    return members.reshape(-1, np.prod(members.shape[-len(axes) :]))


def summarize(attempt: int, layout: Layout, steps: Sequence[MeasuredStep]) -> ev.Breakdown:
    """Gives the mean of these steps for each stage, and the rank that stands out in each part.

    A slow rank has more work of its own than its stage's median, and so arrives last and waits
    least. A slow link makes every member of a group wait, even the one that arrives last.
    """
    mean = np.mean([step.parts for step in steps], axis=0, dtype=np.float64)
    seconds = _rounded(np.mean([step.seconds for step in steps]))
    event = ev.Breakdown(attempt, steps[-1].step, len(steps), seconds, {}, tokens=steps[-1].tokens)
    for part, by_rank in zip(PARTS, mean.T, strict=True):
        if not by_rank.any():
            continue
        by_stage = by_rank.reshape(layout.pipeline, -1)
        event.stages[part] = [_rounded(each) for each in by_stage.mean(axis=1)]
        medians = np.quantile(by_stage, 0.5, axis=1, method="lower")
        usual = np.repeat(medians, by_stage.shape[1])
        if part in OWN_WORK:
            rank = int(np.argmax(by_rank - usual))
        elif part in TRAFFIC:
            members = groups(layout, part)
            worst = members[by_rank[members].min(axis=1).argmax()]
            event.transfer[part] = _rounded(by_rank[worst].min())
            rank = int(worst[by_rank[worst].argmax()])
            if (member := _slow_member(layout, mean, part, worst, seconds)) is not None:
                event.slow_links[part] = member
        else:
            continue
        event.slowest[part] = ev.Slowest(rank, _rounded(by_rank[rank]), _rounded(usual[rank]))
    return event


def _slow_member(
    layout: Layout, mean: NDArray[np.float64], part: Part, group: NDArray[np.int64], step: float
) -> int | None:
    """Gives the only member of a group whose other groups are slower than its stage's usually are.

    One group's waits are alike for all its members, but a slow link slows every group that uses it.
    """
    if len(group) == 1:
        return None
    shortest = np.zeros(layout.ranks)
    for other in (each for each in TRAFFIC if each != part):
        members = groups(layout, other)
        shortest[members] += mean[members, PARTS.index(other)].min(axis=1, keepdims=True)
    by_stage = shortest.reshape(layout.pipeline, -1)
    excess = (by_stage - np.quantile(by_stage, 0.5, axis=1, method="lower", keepdims=True)).ravel()
    second, first = group[np.argsort(excess[group])[-2:]]
    least = max(_SHARE_OF_STEP * step, _SHARE_OF_WAITS * shortest[first])
    return int(first) if excess[first] - max(excess[second], 0.0) >= least else None


def _rounded(seconds: float | np.floating) -> float:
    """Keeps four digits, since the journal's lines would otherwise be three times as long."""
    return float(f"{seconds:.4g}")
