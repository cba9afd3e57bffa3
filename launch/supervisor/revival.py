"""Gives a lost node a new agent, and takes it back as a spare once it has passed its checks."""

import asyncio
from dataclasses import dataclass

from ...run.journal.events import NodeJoined
from ...run.system.backoff import Backoff
from .. import protocol as wire
from .cluster import ClusterInfo
from .connections import AgentConnections
from .node_checks import NodeChecks
from .nodes import NodePool, NodeStatus
from .services import Services
from .shutdown import GracefulShutdown
from .startup import prepare_agents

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
    checks: NodeChecks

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
                if self.pool.is_taken_away(node) or self.shutdown.is_stopping:
                    return
                if await self._bring_back(node):
                    break
                self.connections.lose(node, "it did not pass its checks")

    async def _bring_back(self, node: str) -> bool:
        connections, pool = self.connections, self.pool
        facts = await self._start_agent(node)
        if facts is None or not await self._passes_checks(node) or not await self._warm_up(node):
            return False
        connections.send([node], wire.Launch(None, None, None, excluded=False))
        connections.admit(node)
        pool.note_facts(node, facts)
        pool.readmit_revived(node)
        return True

    @property
    def _timeout(self) -> float:
        return self.services.settings.watchdog.startup_seconds

    async def _start_agent(self, node: str) -> wire.Prepared | None:
        """Gives what the new agent says of its node, or None if no agent became ready."""
        services, connections, cluster = self.services, self.connections, self.cluster
        try:
            await connections.revive(node)
        except OSError as error:
            services.warn(f"no new agent could be started: {error}", node)
            return None
        await services.changes.until(lambda: node not in connections.awaited, self._timeout)
        facts = (await prepare_agents(services, connections, [node], cluster.data_files)).get(node)
        if facts is None or facts.error or not connections.is_connected(node):
            return None
        services.journal.write(NodeJoined(node, connections.process_of(node), facts.peer_address))
        configure = wire.Configure(cluster.device, cluster.standby)
        await connections.ask({node: configure}, wire.Acknowledged, self._timeout)
        return facts

    async def _passes_checks(self, node: str) -> bool:
        findings = self.pool.findings
        findings.clear(node, lambda _: True)
        if await self.checks.check([node], thorough=True) and not findings.of(node):
            return True
        findings.clear(node, lambda _: True)  # nothing will poll it until the next try
        return False

    async def _warm_up(self, node: str) -> bool:
        """Has its ranks import now, so that the others will not have to wait for them."""
        ask = self.connections.ask
        warmed = await ask({node: wire.WarmUp(0, 0)}, wire.WarmedUp, self._timeout)
        halted = await ask({node: wire.Halt()}, wire.Halted, self._timeout)
        return bool(warmed and halted) and self.connections.is_connected(node)
