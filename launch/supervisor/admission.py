"""Takes an agent that connects in mid-job through the checks that make its node a spare."""

from dataclasses import dataclass

from ...run.errors import UserError
from ...run.saving.host_memory import allow
from ...run.text import plural, size
from .. import protocol as wire
from .cluster import ClusterInfo
from .connections import AgentConnections
from .node_checks import NodeChecks
from .nodes import NodePool
from .services import Services
from .startup import prepare_agents
from .versions import program_of


class NotAdmitted(Exception):
    """The node cannot be used. The message says why."""


@dataclass(frozen=True)
class Admission:
    """The steps for a revived node and for a spare job's. Each raises `NotAdmitted` or passes.

    The node counts as lost until `admit`, so nothing else uses it meanwhile.
    """

    services: Services
    cluster: ClusterInfo
    connections: AgentConnections
    pool: NodePool
    checks: NodeChecks

    async def prepare(self, node: str) -> wire.Prepared:
        """Gives the agent the run, and gives what it says of its node."""
        connections, cluster = self.connections, self.cluster
        replies = await prepare_agents(self.services, connections, [node], cluster.data_files)
        facts = replies.get(node)
        if facts is None or not connections.is_connected(node):
            raise NotAdmitted("its agent did not become ready")
        if facts.error:
            raise NotAdmitted(facts.error)
        return facts

    def require_capacity(self, facts: wire.Prepared) -> None:
        """Refuses a node with too few GPUs, or too little memory for what the others keep."""
        settings, cluster = self.services.settings, self.cluster
        ranks = settings.cluster.ranks_per_node
        if cluster.device == "cuda" and facts.gpus < ranks:
            raise NotAdmitted(f"it has {plural(facts.gpus, 'GPU')}, and the run needs {ranks}")
        knows_size = self.services.workload.uses_recipe
        try:
            room = allow(settings, facts.free_memory, knows_size=knows_size)
        except UserError as error:
            raise NotAdmitted(str(error)) from None
        if room.snapshots < cluster.snapshots or room.standby < cluster.standby:
            free = size(facts.free_memory)
            raise NotAdmitted(f"its {free} of free memory cannot hold what the other nodes keep")

    async def check(self, node: str) -> None:
        """Configures the agent, and checks its node thoroughly."""
        findings = self.pool.findings
        configure = wire.Configure(self.cluster.device, self.cluster.standby)
        await self.connections.ask({node: configure}, wire.Acknowledged, self._timeout)
        findings.clear(node, lambda _: True)
        answered = await self.checks.check([node], thorough=True)
        if found := findings.clear(node, lambda _: True):  # nothing will poll it from now on
            raise NotAdmitted(found[0].message)
        if not answered:
            raise NotAdmitted("its agent did not answer the health check")

    async def warm_up(self, node: str) -> None:
        """Has its ranks import now, so that the others will not have to wait for them."""
        ask = self.connections.ask
        warmed = await ask(
            {node: wire.WarmUp(0, 0, program_of(self.services))}, wire.WarmedUp, self._timeout
        )
        halted = await ask({node: wire.Halt()}, wire.Halted, self._timeout)
        if not (warmed and halted and self.connections.is_connected(node)):
            raise NotAdmitted("its ranks did not start")

    def admit(self, node: str, facts: wire.Prepared) -> None:
        """Makes the node present. The caller then has the pool use it."""
        self.connections.send([node], wire.Launch(None, None, None, excluded=False))
        self.connections.admit(node)
        self.pool.note_facts(node, facts)

    @property
    def _timeout(self) -> float:
        return self.services.settings.watchdog.startup_seconds
