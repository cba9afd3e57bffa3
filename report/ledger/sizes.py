"""What training on fewer than `cluster.nodes` has cost, which is what sets goodput below ETTR.

The rate at full size is the mean of the run's own kept steps at that size, on the same device, with
the same code, batch, layout and `train` settings. So a change of those does not lower goodput. Nor
does a slow node at full size, which the watchdog looks for. Fewer nodes that prove faster do not
lift goodput above the ETTR.

Until the run has kept six such steps, the rate is estimated from the number of micro-batches that
each replica has, and `goodput_is_estimated` is true. A script is compared by its tokens per second.
If it reports no tokens, or has never been at full size, its speed is taken to follow its ranks,
which also counts as estimated.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
from pydantic import ValidationError

from ...run.journal import events as ev
from ...run.model.layout import slowdown
from ...run.settings import Settings
from ...run.settings.stored import upgraded
from ...run.workload import TRAINER, Workload
from .steps import KeptTotals

# Fewer steps than this do not give a rate, since the first may still hold its warm-up.
_STEPS_FOR_A_RATE = 6


@dataclass(frozen=True)
class ShrinkingLoss:
    """The productive time that all `cluster.nodes` would not have needed for the same tokens."""

    seconds: float
    is_estimated: bool
    """Whether some of it rests on a full-size rate that the run has not measured."""


@dataclass(frozen=True)
class _Shrunk:
    """All the kept steps of one kind that were made on one number of ranks below full size."""

    kind: bytes
    totals: KeptTotals
    estimated_share: float
    """The share of their time that full size would need, if the run never measures that."""


class Sizes:
    """Totals the kept steps by the number of ranks that made them, and compares with full size.

    Steps are compared only with those of the same kind: the same device, code, kernels, layout,
    batch and `cluster.nodes`. So a change of those alters the full-size rate, and is no loss.
    Reading the loss takes a time that does not grow with the steps.
    """

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self._software: dict[str, str] = {}
        self._workload = TRAINER
        self._ranks = 0
        self._setup: ev.Restored | None = None
        self._totals: dict[tuple[bytes, int, int], KeptTotals] = {}
        self._at_full_size: dict[bytes, list[KeptTotals]] = {}
        self._shrunk: list[_Shrunk] = []
        self._stepless_loss = 0.0

    def follow(self, started: ev.Started) -> None:
        """Takes the code and settings of a job, at its start or as a restart has left them."""
        self._settings = started.settings
        self._software = started.software
        self._workload = Workload.of(started.script)

    def launch(self, ranks: int) -> None:
        self._ranks = ranks

    def begin_attempt(self, setup: ev.Restored) -> None:
        self._setup = setup
        self._stepless_loss = 0.0  # it reports steps after all, so it was only starting

    def totals_for(self, tokens: int) -> KeptTotals:
        """Gives the totals to which the present attempt's steps of this many tokens belong."""
        kind = self._kind(tokens)
        key = kind, self._ranks, tokens
        if key not in self._totals:
            totals = self._totals[key] = KeptTotals(tokens)
            if self._ranks >= self._full_ranks:
                self._at_full_size.setdefault(kind, []).append(totals)
            else:
                self._shrunk.append(_Shrunk(kind, totals, self._estimated_share(tokens)))
        return self._totals[key]

    def add_stepless(self, seconds: float) -> None:
        """Counts productive time of a script that reports no steps, by its share of the ranks."""
        self._stepless_loss += seconds * max(1 - self._ranks / self._full_ranks, 0.0)

    def loss(self) -> ShrinkingLoss:
        """Gives the loss so far. Fewer nodes that prove faster have lost nothing, and gain none."""
        seconds = max(self._stepless_loss, 0.0)
        is_estimated = seconds > 0
        for shrunk in self._shrunk:
            totals = shrunk.totals
            if not totals.steps:
                continue
            if pace := self._seconds_per_token(shrunk.kind):
                needed = totals.tokens * pace
            else:
                needed = totals.seconds * shrunk.estimated_share
                is_estimated = True
            seconds += max(totals.seconds - needed, 0.0)
        return ShrinkingLoss(seconds, is_estimated)

    @property
    def _full_ranks(self) -> int:
        cluster = self._settings.get("cluster", {})
        return max(int(cluster.get("nodes", 1) * cluster.get("ranks_per_node", 1)), 1)

    def _kind(self, tokens: int) -> bytes:
        """Gives what steps must share for their speeds to be compared.

        A script's batch may shrink with its ranks, so only its tokens can be compared. Without
        them, its steps at different sizes may be different amounts of work.
        """
        setup, settings = self._setup, self._settings
        kind: list[Any] = [self._full_ranks, bool(tokens), self._software]
        if setup:
            kind += [setup.device, setup.kernels, setup.flops_per_token]
        if self._workload.uses_recipe:
            train = {**settings.get("train", {}), "steps": None}
            kind += [tokens, train, settings.get("parallel")]
        return msgspec.json.encode(kind, order="sorted")

    def _seconds_per_token(self, kind: bytes) -> float | None:
        """Gives the mean pace of the kept steps at full size, or None if it is not measured."""
        measured = self._at_full_size.get(kind, [])
        tokens = sum(each.tokens for each in measured)
        if not tokens or sum(each.steps for each in measured) < _STEPS_FOR_A_RATE:
            return None
        return sum(each.seconds for each in measured) / tokens

    def _estimated_share(self, tokens: int) -> float:
        """Estimates full size's time for a step, as a share of its time on the present ranks.

        A script, whose layout is not known, is taken to scale with its ranks.
        """
        settings = self._recipe()
        if settings is None or self._ranks < settings.parallel.replica_ranks:
            return self._ranks / self._full_ranks
        return 1 / slowdown(settings, self._ranks, tokens // settings.train.seq_len)

    def _recipe(self) -> Settings | None:
        """Gives the trainer's settings. None for a script, or if another release's do not load."""
        try:
            return (
                Settings.model_validate(upgraded(self._settings))
                if self._workload.uses_recipe
                else None
            )
        except ValidationError:
            return None
