"""Follows the ranks' heartbeats, and asks the nodes when the run stands still or drags."""

from collections.abc import Mapping, Sequence
from statistics import median

from ...run.link.messages import Device, Heartbeat, Phase, ProbeReply
from ...run.saving.intervals import IntervalTuner
from ...run.settings.schema import Watchdog as WatchdogSettings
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
from . import clock
from .connections import AgentConnections
from .services import Services

_ANSWER_SECONDS = 10.0
_REPROBE_SECONDS = 1.0
_LONGEST_REPROBE_SECONDS = 10.0
# The limit for a rank whose process is stopped, in a phase that may take longer.
_FROZEN_SECONDS = 120.0
_SURVEY_SECONDS = 1.0


class ProgressWatchdog:
    """Finds hangs and stragglers in one attempt, and tells both from stalled storage."""

    def __init__(
        self,
        services: Services,
        connections: AgentConnections,
        device: Device,
        active: Sequence[str],
        tuner: IntervalTuner,
        limits: HangLimits,
    ) -> None:
        self._services = services
        self._connections = connections
        self._device = device
        self._active = active
        self._tuner = tuner
        self._limits = limits
        self._beats: dict[int, Heartbeat] = {}
        self._finished: set[int] = set()
        self._moved_at = self._asked_at = self._probed_at = self._surveyed_at = clock.monotonic()
        self._storage_stalled_at = self._warned_of_storage_at = float("-inf")
        self._steps = self._steps_surveyed = 0
        self._slow_seconds: dict[str, float] = {}

    @property
    def _settings(self) -> WatchdogSettings:
        return self._services.settings.watchdog

    def node_of(self, rank: int) -> str:
        return self._active[rank // self._services.settings.cluster.ranks_per_node]

    def hear(self, beats: dict[int, Heartbeat]) -> None:
        now = clock.monotonic()
        for rank, beat in beats.items():
            self._beats[rank] = beat
            self._moved_at = max(self._moved_at, now - beat.still_seconds)
            self._services.journal.ranks[rank] = beat.step, beat.phase

    def stepped(self, step: int, seconds: float) -> None:
        """Takes in a completed step. Call it before the tuner hears of the step."""
        self.moved()
        if self._steps:
            slowest = max(self._tuner.step_seconds, default=0.0)
            self._limits.note_step(step, seconds, slowest, clock.monotonic())
        self._steps += 1

    def finished(self, rank: int) -> None:
        self.moved()
        self._finished.add(rank)

    def moved(self) -> None:
        """Notes that the run has just made progress."""
        self._moved_at = clock.monotonic()

    def _still_seconds(self) -> float:
        return clock.monotonic() - max(self._moved_at, self._connections.awake_since)

    def _step_under_way(self) -> int:
        return max((beat.step for beat in self._beats.values()), default=0) + 1

    def _limit(self, answers: Mapping[int, ProbeReply]) -> float:
        """Gives how long the run may stand still, by the phases that its ranks are in."""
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
        """Whether a probe is due. They begin early, to see storage stall before it recovers."""
        still, limit = self._still_seconds(), self._limit({})
        pause = min(max(_REPROBE_SECONDS, (limit - still) / 10), _LONGEST_REPROBE_SECONDS)
        waited = clock.monotonic() - self._probed_at
        has_just_passed = still - (clock.monotonic() - self._asked_at) < limit <= still
        return has_just_passed or (still >= min(limit / 2, _FROZEN_SECONDS) and waited >= pause)

    async def look_for_hang(self) -> Verdict | None:
        """Probes the ranks if the run has stood still for a while, and judges their answers."""
        if not self._is_time_to_probe():
            return None
        asked_at = self._asked_at = clock.monotonic()
        requests = dict.fromkeys(self._active, wire.ProbeRanks())
        replies = await self._connections.ask(requests, wire.ProbeResults, _ANSWER_SECONDS)
        self._probed_at = clock.monotonic()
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
        device = self._device
        verdict = judge_hang(answers, silent, self.node_of, still, device)
        if not verdict or (device == "cuda" and waits_for_network(self._settings, verdict, still)):
            return None
        if not has_frozen_rank(silent):
            self._limits.note_timeout(self._step_under_way(), limit, clock.monotonic())
        return verdict

    def _wait_for_storage(
        self, evidence: str, limit: float, phase: Phase | None = None
    ) -> Verdict | None:
        """Warns of stalled storage, and gives a verdict only after `storage_seconds` of it."""
        still = self._still_seconds()
        self._storage_stalled_at = clock.monotonic()
        if phase == "indexing" or still < limit:
            return None
        if self._warned_of_storage_at < clock.monotonic() - still - 1:
            self._warned_of_storage_at = clock.monotonic()
            self._services.warn(f"waiting for storage, which blames no node: {evidence}")
        if still < self._settings.storage_seconds:
            return None
        return Verdict("storage", (f"storage has been stalled for {duration(still)}", evidence))

    def look_for_straggler(self) -> PlannedRestart | None:
        """Gives a swap for the slowest node that has been slow for `straggler_seconds`."""
        now, steps = clock.monotonic(), self._tuner.step_seconds
        made = self._steps - self._steps_surveyed
        if now < self._surveyed_at + _SURVEY_SECONDS or not made or not steps:
            return None
        # Only time in steps counts: a stall or an evaluation does not show that slowness lasts.
        trained = min(now - self._surveyed_at, 2 * made * median(steps))
        self._surveyed_at = now
        self._steps_surveyed = self._steps
        settings = self._services.settings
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
