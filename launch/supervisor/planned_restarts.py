"""Reasons to end a healthy attempt at a step boundary: a request, an ailing node, room to grow."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...run.link.messages import Requested
from ...run.system.backoff import Backoff
from .. import protocol as wire
from ..policy.rules import may_grow
from ..policy.verdict import PlannedRestart
from . import clock
from .checkpoints import CheckpointCommitter
from .connections import AgentConnections
from .mover import JobMover
from .node_blame import ailing_nodes, clear_if_it_followed
from .nodes import NodePool
from .requests import RequestHandler
from .services import Services

_SAVE_RETRIES = Backoff(5.0, 600.0)


@dataclass
class RestartPlanner:
    """Looks for a reason to restart, at each tick of an attempt that is training."""

    services: Services
    connections: AgentConnections
    pool: NodePool
    requests: RequestHandler
    saves: CheckpointCommitter
    may_swap: Callable[[PlannedRestart], bool]
    mover: JobMover | None = None
    _warned: set[tuple[str, ...]] = field(default_factory=set)
    _save_retries: int = 0
    _retry_at: float = 0.0

    def plan(self, straggler: PlannedRestart | None) -> PlannedRestart | None:
        """Gives the most pressing reason, if there is one. `straggler` is the watchdog's."""
        return self._for_a_request() or self.plan_swap(straggler) or self._for_growth()

    def plan_swap(self, straggler: PlannedRestart | None) -> PlannedRestart | None:
        """Gives a swap that the policy allows, and warns once of each that it does not."""
        for swap in filter(None, [*ailing_nodes(self.pool), straggler]):
            # A script's last save may be long ago, so a swap could lose much.
            if self.services.workload.has_snapshots and self.may_swap(swap):
                return swap
            if (topic := (swap.cause, *swap.nodes)) not in self._warned:
                self._warned.add(topic)
                clear_if_it_followed(self.pool, swap)
                self.services.warn(f"{swap.reason}. It is not swapped", swap.suspect)
        return None

    def with_all_evictions(self, swap: PlannedRestart) -> PlannedRestart:
        """Adds the other evicted nodes to the swap of one, if the run can do without them all.

        Spare jobs often end together, and their grace would not last for a restart each.
        """
        evicted = [node for node in self.pool.evicted if node in self.pool.active]
        if swap.cause != "node_lost" or swap.suspect not in evicted:
            return swap
        together = replace(swap, along=tuple(node for node in evicted if node != swap.suspect))
        return together if self.may_swap(together) else swap

    def _for_a_request(self) -> PlannedRestart | None:
        restart = self.requests.needed_restart()
        if restart and restart.suspect and not self.may_swap(restart):
            self.requests.refuse_swap(restart.suspect)
            return None
        return restart

    def _for_growth(self) -> PlannedRestart | None:
        settings, pool = self.services.settings, self.pool
        if not self.services.workload.has_snapshots or len(pool.active) == settings.cluster.nodes:
            return None
        mover = self.mover if self.mover and self.mover.is_due else None
        if not (may_grow(settings, pool.active, spares := pool.sound_spares) or mover):
            return None
        if self.saves.problem:
            self._retry_save()
            return None
        self._save_retries = 0
        if mover:
            return mover.leave()
        return PlannedRestart(f"fit to train again: {', '.join(spares)}")

    def _retry_save(self) -> None:
        """Asks for saves, ever more seldom, since a run of another size can load only from disk."""
        now = clock.monotonic()
        if not self._save_retries:
            self.services.inform("the run will grow once a checkpoint can be saved again")
        elif now < self._retry_at:
            return
        else:
            save = wire.TellRanks(Requested("save", self.services.state.step))
            self.connections.send(self.pool.active, save)
        self._retry_at = now + _SAVE_RETRIES.pause(self._save_retries)
        self._save_retries += 1
