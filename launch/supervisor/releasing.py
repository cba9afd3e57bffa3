"""Gives excluded nodes back, so that the site can repair them and the user stops paying.

A node that may recover is kept for an hour, or for as long as it is in an outage and the run needs
it. Spare jobs avoid a node that was given back for at least half an hour, and for as long as its
history excludes it.
"""

import math
from collections import Counter

from ...run.errors import UserError
from ...run.system.backoff import Backoff
from ..history import Exclusions
from ..policy.replenishing import should_release
from ..protocol import Acknowledged, FlushSnapshots
from ..scheduler import SpareJobs
from ..topology.hostlist import compress
from ..waiting import in_thread
from . import clock
from .connections import AgentConnections
from .nodes import NodePool, NodeStatus
from .services import Services

_FLUSH_SECONDS = 10.0
_RETRIES = Backoff(10.0, 3600.0)
# A node that keeps coming and going is kept out for ever longer.
_AVOIDED_FOR = Backoff(1800.0, 7 * 86_400.0)


class NodeReleaser:
    """Releases the nodes that are of no more use, and knows which ones spare jobs should avoid."""

    def __init__(
        self,
        services: Services,
        connections: AgentConnections,
        pool: NodePool,
        spare_jobs: SpareJobs,
    ) -> None:
        self._services = services
        self._connections = connections
        self._pool = pool
        self._scheduler = spare_jobs
        self._out_since: dict[str, float] = {}
        self._avoided_until: dict[str, float] = {}
        self._offences: Counter[str] = Counter()
        self._refusals = 0
        self._retry_at = -math.inf

    def is_safe(self) -> bool:
        """Whether the ranks have their state, so that no idle node holds the only copy of it."""
        state = self._services.state
        return state.state == "training" and list(state.pids) == self._pool.active

    async def release(self, *, is_short: bool, from_main_job: bool) -> None:
        """Releases the nodes that are due. The caller cancels the spare jobs among them."""
        pool, now = self._pool, clock.monotonic()
        self._out_since = {node: self._out_since.get(node, now) for node in self._excluded()}
        of_main_job = from_main_job and now >= self._retry_at
        due = [
            node
            for node in sorted(self._out_since.keys() - self._scheduler.fixed_nodes)
            if (pool.spare_job_of(node) or of_main_job) and self._is_due(node, is_short)
        ]
        if not due or not self.is_safe():
            return
        done = await self._done_writing(due)
        due = sorted(self._excluded().intersection(done)) if self.is_safe() else []
        own = [node for node in due if not pool.spare_job_of(node)]
        if own and not await self._shrink_main_job(own):
            due = [node for node in due if node not in own]
        for node in due:
            if not pool.is_wanted_back(node):
                has_no_record = node not in self._by_history().nodes  # as after `outlast swap`
                self.avoid(
                    node, for_good=has_no_record and pool.status(node) is NodeStatus.EXCLUDED
                )
            pool.release(node, "it is excluded, and has been given back")

    def avoid(self, node: str, *, for_good: bool = False) -> None:
        """Keeps spare jobs off a node, whether or not its history would."""
        seconds = math.inf if for_good else _AVOIDED_FOR.pause(self._offences[node])
        self._avoided_until[node] = clock.monotonic() + seconds
        self._offences[node] += 1

    def barred(self) -> frozenset[str]:
        """Gives the nodes that may not join, even if they would pass their checks."""
        return self._by_history().nodes | self._avoided()

    def exclusions(self) -> Exclusions:
        """Gives the nodes that a spare job should not be given."""
        pool, history = self._pool, self._by_history()
        own = self._avoided().union(n for n in self._excluded() if not pool.is_wanted_back(n))
        if not self._services.settings.slurm.exclusive:
            own = own.union(pool.held)
        identified_at = {node: at for node, at in history.identified_at.items() if node not in own}
        return Exclusions(history.nodes | own, identified_at=identified_at)

    def _by_history(self) -> Exclusions:
        """Gives what the history excludes for more than a loss.

        A lost node is offered only once it is up again, and it may be the only one to be had.
        """
        known = self._pool.records.known
        records = [each for each in known if (each.kind, each.cause) != ("exclude", "node_lost")]
        return Exclusions.of(records, clock.unix_time())

    def _avoided(self) -> frozenset[str]:
        now = clock.monotonic()
        return frozenset(node for node, until in self._avoided_until.items() if until > now)

    def _excluded(self) -> set[str]:
        """Gives the excluded nodes that the run still has, less those that are joining."""
        pool = self._pool
        out = pool.having(NodeStatus.EXCLUDED) - pool.having(NodeStatus.JOINING)
        return out.intersection(pool.held)

    def _is_due(self, node: str, is_short: bool) -> bool:
        pool, status = self._pool, self._pool.status(node)
        if pool.spare_job_of(node) and not pool.is_present(node):  # its job ends with its agent
            return True
        is_out_for_good = status is NodeStatus.EXCLUDED or bool(pool.findings.lasting(node))
        return should_release(
            may_return=not (is_out_for_good or pool.is_wanted_back(node)),
            is_needed=is_short and bool(status & (NodeStatus.UNBLAMED | NodeStatus.RESERVE)),
            seconds_out=clock.monotonic() - self._out_since[node],
        )

    async def _done_writing(self, nodes: list[str]) -> list[str]:
        """Gives those that have written their shards of checkpoints, or have had long enough."""
        flushes = dict.fromkeys(filter(self._pool.is_present, nodes), FlushSnapshots([]))
        done = await self._connections.ask(flushes, Acknowledged, _FLUSH_SECONDS)
        long_ago = clock.monotonic() - self._services.settings.watchdog.storage_seconds
        return [n for n in nodes if n in done or n not in flushes or self._out_since[n] < long_ago]

    async def _shrink_main_job(self, nodes: list[str]) -> bool:
        try:
            await in_thread(self._scheduler.release, nodes)
        except UserError as error:
            if not self._refusals:
                self._services.warn(f"{compress(nodes)} cannot be given back yet: {error}")
            self._retry_at = clock.monotonic() + _RETRIES.pause(self._refusals)
            self._refusals += 1
            return False
        self._refusals = 0
        self._services.inform(f"{compress(nodes)} has been given back to Slurm")
        return True
