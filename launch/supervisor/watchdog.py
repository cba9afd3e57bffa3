"""Follows the ranks' heartbeats, and asks the nodes when the run stands still or drags."""

import time
from collections.abc import Sequence
from statistics import median

from ...run.intervals import Pacer
from ...run.link.messages import Beat, Phase
from ...run.units import duration
from .. import protocol as wire
from ..judgement.hangs import (
    SLOW_PHASES,
    hang_limit,
    judge_hang,
    waits_for_network,
    waits_for_storage,
)
from ..judgement.stragglers import slow_ranks
from ..judgement.verdict import Verdict
from .context import Context

_ANSWER_SECONDS = 10.0
_REPROBE_SECONDS = 1.0
_SURVEY_SECONDS = 1.0


class Watchdog:
    def __init__(
        self, context: Context, active: Sequence[str], pacer: Pacer, longest: dict[Phase, float]
    ) -> None:
        """`longest` is what each slow phase has taken, and outlives the attempt."""
        self._context, self._active, self._pacer, self._longest = context, active, pacer, longest
        self._settings = context.settings.watchdog
        self._beats: dict[int, Beat] = {}
        self._moved_at = self._next_probe = self._next_survey = time.monotonic()
        self._storage_stall: float | None = None
        self._slow_since: dict[str, float] = {}

    def node_of(self, rank: int) -> str:
        return self._active[rank // self._context.settings.cluster.ranks_per_node]

    def hear(self, beats: dict[int, Beat]) -> None:
        now = time.monotonic()
        for rank, beat in beats.items():
            before = self._beats.get(rank)
            # Only a phase that ended says how long it may take.
            if before and before.phase in SLOW_PHASES and beat.phase != before.phase:
                known = self._longest.get(before.phase, 0.0)
                self._longest[before.phase] = max(known, before.still_seconds)
            self._beats[rank] = beat
            self._moved_at = max(self._moved_at, now - beat.still_seconds)
            self._context.journal.ranks[rank] = beat.step, beat.phase

    def stepped(self) -> None:
        self.moved()
        for phase in ("starting", "restoring", "first_step"):  # too brief for a heartbeat to see
            self._longest.setdefault(phase, 0.0)

    def moved(self) -> None:
        self._moved_at = time.monotonic()

    def _still_seconds(self) -> float:
        return time.monotonic() - max(self._moved_at, self._context.fleet.awake_since)

    def _limit(self) -> float:
        # A frozen rank's last heartbeat may be from long ago, in a more lenient phase.
        front = max((beat.step for beat in self._beats.values()), default=0)
        phases = {beat.phase for beat in self._beats.values() if beat.step == front}
        slowest = max(self._pacer.step_seconds, default=None)
        return hang_limit(self._settings, phases, slowest, self._longest)

    async def look_for_hang(self) -> Verdict | None:
        if time.monotonic() < self._next_probe or self._still_seconds() < self._limit():
            return None
        requests = dict.fromkeys(self._active, wire.Probe())
        replies = await self._context.fleet.ask(requests, wire.Probes, _ANSWER_SECONDS)
        self._next_probe = time.monotonic() + _REPROBE_SECONDS
        answers = {rank: each for reply in replies.values() for rank, each in reply.answers.items()}
        silent = {rank: each for reply in replies.values() for rank, each in reply.silent.items()}
        self.hear({rank: answer.beat for rank, answer in answers.items()})
        still = self._still_seconds()
        # A node that does not answer is about to count as lost, which is the better evidence.
        if still < self._limit() or len(replies) < len(self._active):
            return None
        unreachable = [node for node, reply in replies.items() if not reply.storage_answers]
        if unreachable:
            return self._wait_for_storage(f"the run's directory is stalled on {unreachable[0]}")
        if readers := waits_for_storage(answers, silent):
            phase = self._beats[readers[0]].phase
            return self._wait_for_storage(f"rank {readers[0]} is in phase {phase}", phase)
        device = self._context.device
        verdict = judge_hang(answers, silent, self.node_of, still, device)
        if verdict and device == "cuda" and waits_for_network(self._settings, verdict, still):
            return None
        return verdict

    def _wait_for_storage(self, evidence: str, phase: Phase | None = None) -> Verdict | None:
        still = self._still_seconds()
        if phase == "indexing":
            return None
        if self._storage_stall is None or self._storage_stall < time.monotonic() - still - 1:
            self._storage_stall = time.monotonic()
            self._context.warn(f"waiting for storage, which blames no node: {evidence}")
        if still < self._settings.storage_seconds:
            return None
        return Verdict("storage", (f"storage has been stalled for {duration(still)}", evidence))

    def look_for_straggler(self) -> Verdict | None:
        now, steps = time.monotonic(), self._pacer.step_seconds
        if now < self._next_survey or not steps:
            return None
        self._next_survey = now + _SURVEY_SECONDS
        settings = self._context.settings
        stage = len(self._active) * settings.cluster.ranks_per_node // settings.parallel.pipeline
        busy = {rank: beat.busy_seconds for rank, beat in self._beats.items()}
        slow = slow_ranks(busy, stage, median(steps), self._settings.straggler_ratio)
        worst = {self.node_of(rank): rank for rank in sorted(slow, key=busy.__getitem__)}
        self._slow_since = {node: self._slow_since.get(node, now) for node in worst}
        for node in sorted(worst, key=lambda node: -busy[worst[node]]):
            if (lasted := now - self._slow_since[node]) >= self._settings.straggler_seconds:
                evidence = (f"{slow[worst[node]]}; it has for {duration(lasted)}",)
                return Verdict(
                    "straggler", evidence, worst[node], (node,), "hardware", planned=True
                )
        return None
