"""The one all-reduce in which a script's ranks agree on a step's result."""

import math
from collections.abc import Mapping
from dataclasses import astuple
from typing import NamedTuple

from ...run.errors import UserError
from ..step import StepFlags
from .peers import GroupPeers


class Outcome(NamedTuple):
    """What a step has come to, on one rank or on all."""

    flags: StepFlags
    is_spoiled: bool
    """Whether the loss or a weight is not finite."""
    loss: float | None
    metrics: Mapping[str, float]
    save_seconds: float


class Agreement:
    """Combines the ranks' outcomes. Each figure is the mean over the ranks that have given it.

    So a pipeline's last stage alone can give the loss, and rank 0 alone a metric.
    """

    def __init__(self, peers: GroupPeers) -> None:
        self._peers = peers
        self._names: list[str] = []
        """Those of the metrics that any rank has given so far."""

    def reach(self, step: int, mine: Outcome) -> Outcome:
        """Every rank must call it. A metric's first step takes two more collectives."""
        peers, raised = self._peers, astuple(mine.flags)
        has_new_names = not mine.metrics.keys() <= set(self._names)
        figures = [mine.loss, *map(mine.metrics.get, self._names)]
        # The all-reduce can only add, so each rank has a place of its own for its time.
        seconds = [mine.save_seconds * (rank == peers.rank) for rank in range(peers.count)]
        given = [float(each is not None) for each in figures]
        values = [each or 0.0 for each in figures]
        head = [step, has_new_names, mine.is_spoiled]
        steps, new_names, spoiled, *rest = peers.sum([*head, *raised, *given, *values, *seconds])
        if steps != step * peers.count:
            raise UserError(f"rank {peers.rank} reports step {step}, and other ranks another step")
        if new_names:
            self._names = sorted(set(self._names).union(*peers.gather(list(mine.metrics))))
            return self.reach(step, mine)
        totals = iter(rest)
        flags = StepFlags(*[next(totals) > 0 for _ in raised])
        counts = [next(totals) for _ in figures]
        loss, *means = [next(totals) / (count or math.nan) for count in counts]
        metrics = {
            name: mean
            for name, mean, count in zip(self._names, means, counts[1:], strict=True)
            if count
        }
        return Outcome(flags, spoiled > 0, loss if counts[0] else None, metrics, max(totals))
