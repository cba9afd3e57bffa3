"""Reasons to end a healthy attempt at a step boundary: a request, an ailing node, room to grow."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ...run.link.messages import Requested
from .. import protocol as wire
from ..policy.rules import may_grow
from ..policy.verdict import PlannedRestart
from .checkpoints import CheckpointCommitter
from .context import Context
from .nodes import NodePool
from .requests import RequestHandler

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5.0, 600.0


@dataclass
class Pauses:
    context: Context
    pool: NodePool
    handler: RequestHandler
    saves: CheckpointCommitter
    may_swap: Callable[[PlannedRestart], bool]
    _warned: set[tuple[str, ...]] = field(default_factory=set)
    _retry_seconds: float = 0.0
    _retry_at: float = 0.0

    def plan(self, straggler: PlannedRestart | None) -> PlannedRestart | None:
        return self._for_a_request() or self._for_a_swap(straggler) or self._for_growth()

    def _for_a_request(self) -> PlannedRestart | None:
        verdict = self.handler.reason_to_pause()
        if verdict and verdict.nodes and not self.may_swap(verdict):
            self.handler.refuse_swap(verdict.nodes[0])
            return None
        return verdict

    def _for_a_swap(self, straggler: PlannedRestart | None) -> PlannedRestart | None:
        for verdict in filter(None, [*self.pool.ailing(), straggler]):
            # A script's last save may be long ago, so a swap could lose much.
            if not self.context.script and self.may_swap(verdict):
                return verdict
            if (topic := (verdict.cause, *verdict.nodes)) not in self._warned:
                self._warned.add(topic)
                self.pool.clear_if_it_followed(verdict)
                self.context.warn(f"{verdict.evidence[0]}. It is not swapped", verdict.nodes[0])
        return None

    def _for_growth(self) -> PlannedRestart | None:
        settings, pool = self.context.settings, self.pool
        if self.context.script or len(pool.active) == settings.cluster.nodes:
            return None
        if not may_grow(settings, pool.active, spares := pool.sound_spares):
            return None
        if self.saves.problem:
            self._retry_save()
            return None
        self._retry_seconds = 0.0
        return PlannedRestart(f"fit to train again: {', '.join(spares)}")

    def _retry_save(self) -> None:
        """Another size can load only from disk, so growth waits until a save has succeeded."""
        context, now = self.context, time.monotonic()
        if not self._retry_seconds:
            context.inform("the run will grow once a checkpoint can be saved again")
        elif now < self._retry_at:
            return
        else:
            wanted = wire.TellRanks(Requested("save", context.journal.state.step))
            context.connections.send(self.pool.active, wanted)
        doubled = max(2 * self._retry_seconds, _FIRST_RETRY_SECONDS)
        self._retry_seconds = min(doubled, _LONGEST_RETRY_SECONDS)
        self._retry_at = now + self._retry_seconds
