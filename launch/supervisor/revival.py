"""Gives a lost node a new agent, and takes it back as a spare once it has passed its checks."""

import asyncio
from dataclasses import dataclass

from ...run.journal.events import NodeJoined
from ...run.system.backoff import Backoff
from .admission import Admission, NotAdmitted
from .cluster import ClusterInfo
from .connections import AgentConnections
from .nodes import NodePool, NodeStatus
from .services import Services
from .shutdown import GracefulShutdown

_USUAL_SECONDS = 60.0
_LONGEST_SECONDS = 1800.0
# A node that keeps coming and going costs more in restarts than it gives.
_MOST_RETURNS = 2


@dataclass(frozen=True)
class NodeReviver:
    """Tries, ever more seldom, to bring back each node that is out only because it was lost."""

    services: Services
    cluster: ClusterInfo
    connections: AgentConnections
    shutdown: GracefulShutdown
    pool: NodePool
    admission: Admission

    async def run(self) -> None:
        """Runs beside training until it is cancelled."""
        chosen = self.services.settings.recovery.revive_seconds
        if chosen is None and not self.cluster.real_nodes:
            return
        pauses = Backoff(chosen or _USUAL_SECONDS, _LONGEST_SECONDS)
        followed: set[str] = set()

        def newly_lost() -> set[str]:
            return self.pool.having(NodeStatus.LOST) - followed

        async with asyncio.TaskGroup() as group:
            while True:
                await self.services.changes.until(newly_lost)
                for node in sorted(newly_lost()):
                    followed.add(node)
                    group.create_task(self._follow(node, pauses))

    async def _follow(self, node: str, pauses: Backoff) -> None:
        for _ in range(_MOST_RETURNS):
            await self.services.changes.until(lambda: NodeStatus.LOST in self.pool.status(node))
            for pause in pauses:
                await asyncio.sleep(pause)
                has_left = self.pool.is_released(node) or self.pool.spare_job_of(node)
                if has_left or self.shutdown.is_stopping:
                    return
                if await self._bring_back(node):
                    break
                self.connections.lose(node, "it did not pass its checks")

    async def _bring_back(self, node: str) -> bool:
        services, connections, admission = self.services, self.connections, self.admission
        try:
            await connections.revive(node)
        except OSError as error:
            services.warn(f"no new agent could be started: {error}", node)
            return False
        timeout = services.settings.watchdog.startup_seconds
        await services.changes.until(lambda: node not in connections.awaited, timeout)
        try:
            facts = await admission.prepare(node)
            process = connections.process_of(node)
            services.journal.write(NodeJoined(node, process, facts.peer_address))
            await admission.check(node)
            await admission.warm_up(node)
        except NotAdmitted:
            return False
        admission.admit(node, facts)
        self.pool.readmit_revived(node)
        return True
