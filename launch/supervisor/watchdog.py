"""Follows the ranks' heartbeats, and asks the nodes when the run stands still or drags."""

import time
from collections.abc import Mapping, Sequence
from statistics import median

from ...run.link.messages import Heartbeat, Phase, ProbeReply
from ...run.saving.intervals import IntervalTuner
from ...run.text import duration
from .. import protocol as wire
from ..policy.hangs import (
    has_frozen_rank,
    is_anyone_waiting,
    judge_hang,
    waits_for_network,
    waits_for_storage,
)
from ..policy.limits import HangLimits
from ..policy.stragglers import slow_ranks
from ..policy.verdict import PlannedRestart, Verdict
from .context import Context

_ANSWER_SECONDS = 10.0
_REPROBE_SECONDS, _LONGEST_REPROBE_SECONDS = 1.0, 10.0
# The limit for a rank whose process is stopped, in a phase that may take longer.
_FROZEN_SECONDS = 120.0
_SURVEY_SECONDS = 1.0


class Watchdog:
    def __init__(
        self, context: Context, active: Sequence[str], tuner: IntervalTuner, limits: HangLimits
    ) -> None:
        self._context, self._active, self._tuner, self._limits = context, active, tuner, limits
        self._settings = context.settings.watchdog
        self._beats: dict[int, Heartbeat] = {}
        self._finished: set[int] = set()
        self._moved_at = self._probed_at = self._surveyed_at = time.monotonic()
        self._storage_stalled_at = self._warned_of_storage_at = float("-inf")
        self._steps = self._steps_surveyed = 0
        self._slow_seconds: dict[str, float] = {}

    def node_of(self, rank: int) -> str:
        return self._active[rank // self._context.settings.cluster.ranks_per_node]

    def hear(self, beats: dict[int, Heartbeat]) -> None:
        now = time.monotonic()
        for rank, beat in beats.items():
            self._beats[rank] = beat
            self._moved_at = max(self._moved_at, now - beat.still_seconds)
            self._context.journal.ranks[rank] = beat.step, beat.phase

    def stepped(self, step: int, seconds: float) -> None:
        """Call it before the pacer hears of the step."""
        self.moved()
        if self._steps:
            slowest = max(self._tuner.step_seconds, default=0.0)
            self._limits.note_step(step, seconds, slowest, time.monotonic())
        self._steps += 1

    def finished(self, rank: int) -> None:
        self.moved()
        self._finished.add(rank)

    def moved(self) -> None:
        self._moved_at = time.monotonic()

    def _still_seconds(self) -> float:
        return time.monotonic() - max(self._moved_at, self._context.connections.awake_since)

    def _step_under_way(self) -> int:
        return max((beat.step for beat in self._beats.values()), default=0) + 1

    def _limit(self, answers: Mapping[int, ProbeReply]) -> float:
        step = self._step_under_way()
        # A frozen rank's last heartbeat may be from long ago, in a more lenient phase. That cannot
        # be so of one that has just answered, nor of a pause, whose end is reported at once.
        phases = {
            beat.phase
            for rank, beat in self._beats.items()
            if beat.step == step - 1
            or beat.phase == "paused"
            or (rank in answers and beat.phase != "script")
        }
        return self._limits.seconds(phases, step, max(self._tuner.step_seconds, default=None))

    def _is_time_to_probe(self) -> bool:
        """Probes begin well before the limit, so that they see storage stall before it recovers."""
        still, limit = self._still_seconds(), self._limit({})
        pause = min(max(_REPROBE_SECONDS, (limit - still) / 10), _LONGEST_REPROBE_SECONDS)
        waited = time.monotonic() - self._probed_at
        has_just_passed = still - waited < limit <= still
        return has_just_passed or (still >= min(limit / 2, _FROZEN_SECONDS) and waited >= pause)

    async def look_for_hang(self) -> Verdict | None:
        if not self._is_time_to_probe():
            return None
        asked_at, requests = time.monotonic(), dict.fromkeys(self._active, wire.ProbeRanks())
        replies = await self._context.connections.ask(requests, wire.ProbeResults, _ANSWER_SECONDS)
        self._probed_at = time.monotonic()
        answers = {rank: each for reply in replies.values() for rank, each in reply.answers.items()}
        silent = {rank: each for reply in replies.values() for rank, each in reply.silent.items()}
        self.hear({rank: answer.beat for rank, answer in answers.items()})
        # A node that does not answer is about to count as lost, which is the better evidence.
        if len(replies) < len(self._active):
            return None
        limit = self._limit(answers)
        if stalled := [node for node, reply in replies.items() if not reply.storage_answers]:
            return self._wait_for_storage(f"the run's directory is stalled on {stalled[0]}", limit)
        if readers := waits_for_storage(answers, silent):
            phase = self._beats[readers[0]].phase
            return self._wait_for_storage(f"rank {readers[0]} is in phase {phase}", limit, phase)
        if self._finished and not is_anyone_waiting(answers):  # the rest are only slow to exit
            limit = max(limit, self._settings.startup_seconds)
        if has_frozen_rank(silent, _FROZEN_SECONDS):
            limit = min(limit, _FROZEN_SECONDS)
        # The answers are as old as the question, and once storage is back the limit begins anew.
        still = self._still_seconds()
        if min(still - (self._probed_at - asked_at), asked_at - self._storage_stalled_at) < limit:
            return None
        device = self._context.device
        verdict = judge_hang(answers, silent, self.node_of, still, device)
        if not verdict or (device == "cuda" and waits_for_network(self._settings, verdict, still)):
            return None
        if not has_frozen_rank(silent):
            self._limits.note_timeout(self._step_under_way(), limit, time.monotonic())
        return verdict

    def _wait_for_storage(
        self, evidence: str, limit: float, phase: Phase | None = None
    ) -> Verdict | None:
        still, self._storage_stalled_at = self._still_seconds(), time.monotonic()
        if phase == "indexing" or still < limit:
            return None
        if self._warned_of_storage_at < time.monotonic() - still - 1:
            self._warned_of_storage_at = time.monotonic()
            self._context.warn(f"waiting for storage, which blames no node: {evidence}")
        if still < self._settings.storage_seconds:
            return None
        return Verdict("storage", (f"storage has been stalled for {duration(still)}", evidence))

    def look_for_straggler(self) -> PlannedRestart | None:
        now, steps = time.monotonic(), self._tuner.step_seconds
        made = self._steps - self._steps_surveyed
        if now < self._surveyed_at + _SURVEY_SECONDS or not made or not steps:
            return None
        # Only time in steps counts: a stall or an evaluation does not show that slowness lasts.
        trained = min(now - self._surveyed_at, 2 * made * median(steps))
        self._surveyed_at, self._steps_surveyed = now, self._steps
        settings = self._context.settings
        stage = len(self._active) * settings.cluster.ranks_per_node // settings.parallel.pipeline
        busy = {rank: beat.busy_seconds for rank, beat in self._beats.items()}
        slow = slow_ranks(busy, stage, median(steps), self._settings.straggler_ratio)
        worst = {self.node_of(rank): rank for rank in sorted(slow, key=busy.__getitem__)}
        before = self._slow_seconds
        self._slow_seconds = {
            node: before[node] + trained if node in before else 0 for node in worst
        }
        for node in sorted(worst, key=lambda node: -busy[worst[node]]):
            if (lasted := self._slow_seconds[node]) >= self._settings.straggler_seconds:
                reason = f"{slow[worst[node]]}; it has for {duration(lasted)}"
                return PlannedRestart(reason, "straggler", node, worst[node])
        return None
