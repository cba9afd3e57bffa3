"""Before the first attempt: gathers the agents, settles what they can afford, and checks them."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...run.errors import UserError
from ...run.journal.events import Ended, NodeJoined
from ...run.link.messages import Device
from ...run.runtime.devices import choose_device
from ...run.saving.host_memory import allow
from ...run.schedule.data import recorded_data
from ...run.text import natural_order, plural
from .. import protocol as wire
from ..policy.deaths import judge_findings
from ..policy.rules import arrange
from ..scheduler import Scheduler, StartReport
from ..topology.discovery import discover_topology
from ..topology.formats import Topology
from ..waiting import in_thread
from .cluster import ClusterInfo, assign_nodes
from .connections import AgentConnections
from .node_blame import identify_hardware
from .node_checks import NodeChecks
from .nodes import NodePool
from .services import Services
from .shutdown import GracefulShutdown
from .versions import program_of

_QUOTED_BYTES = 500

type _Facts = Mapping[str, wire.Prepared]


@dataclass(frozen=True)
class Startup:
    """Takes a job's nodes from agents that have just been started to a pool that can train."""

    services: Services
    scheduler: Scheduler
    connections: AgentConnections
    shutdown: GracefulShutdown
    pool: NodePool

    async def run(self) -> ClusterInfo | Ended:
        """Chooses the active nodes and describes the cluster, or says why the run cannot start."""
        services, pool = self.services, self.pool
        data_files = []
        if services.workload.uses_recipe:
            data_files = await services.from_storage(self._a_file_of_each_source)
        facts = await self._gather_agents(data_files)
        checks = NodeChecks(services, self.connections, self.shutdown, pool, data_files)
        if not self.connections.present:
            await checks.gather_fit_nodes()  # which journals each of them as left out
            return await self._too_few_nodes(facts)

        device = self._choose_device(facts)
        snapshots, standby = self._budget_memory(facts)
        await self._configure(wire.Configure(device, standby))
        _, topology = await asyncio.gather(
            checks.check(pool.spares, thorough=True), self._discover_topology(facts)
        )
        await checks.gather_fit_nodes()
        active = arrange(services.settings, [], [], pool.spares)
        if active is None:
            return await self._too_few_nodes(facts)

        cluster = ClusterInfo(
            nodes=self.scheduler.nodes,
            real_nodes=self.scheduler.real_nodes,
            device=device,
            snapshots=snapshots,
            standby=standby,
            topology=topology,
            data_files=data_files,
        )
        sound = pool.sound_spares
        candidates = sound if len(sound) > len(active) else active
        pool.activate(await assign_nodes(services, cluster, candidates, len(active)))
        return cluster

    @property
    def _timeout(self) -> float:
        return self.services.settings.watchdog.startup_seconds

    def _a_file_of_each_source(self) -> list[str]:
        """Gives enough files to tell whether a node has the data mounted."""
        services, state = self.services, self.services.state
        data = recorded_data(services.settings, state)
        blend = data.catalogue(services.schedule.at(state.step + 1))
        kept = ([shard for shard in each.shards if not shard.dropped] for each in blend.sources)
        firsts = (shards[0] for shards in kept if shards)
        return [f"{shard.prefix}.idx" for shard in firsts if not shard.packaged]

    async def _gather_agents(self, data_files: list[str]) -> _Facts:
        """Waits for the agents to join and prepare, and loses those that do not or cannot."""
        services, connections = self.services, self.connections
        await services.changes.until(lambda: not connections.awaited, self._timeout)
        facts = await prepare_agents(services, connections, connections.present, data_files)
        self._lose_all_but(facts)
        self.scheduler.agents_joined()
        errors = {node: each.error for node, each in facts.items() if each.error}
        for node, error in errors.items():
            if len(errors) == len(facts):  # then it is the settings, not the nodes
                raise UserError(f"{node}: {error}")
            connections.lose(node, error)
        for node, each in facts.items():
            self.pool.note_facts(node, each)
        for node in sorted(connections.present, key=natural_order):
            process = connections.process_of(node)
            services.journal.write(NodeJoined(node, process, facts[node].peer_address))
        identify_hardware(self.pool, connections.present)
        return facts

    async def _configure(self, request: wire.Configure) -> None:
        """Waits for each agent's answer, since it can start no ranks until it has asked NVML."""
        requests = dict.fromkeys(self.connections.present, request)
        self._lose_all_but(await self.connections.ask(requests, wire.Acknowledged, self._timeout))

    def _lose_all_but(self, ready: Mapping[str, object]) -> None:
        for node in self.scheduler.nodes:
            if node not in ready:
                self.connections.lose(node, f"its agent was not ready within {self._timeout:g} s")

    def _choose_device(self, facts: _Facts) -> Device:
        """Goes by the best node: one that has lost a GPU must not move the whole run to the CPU."""
        gpus = self.scheduler.gpus_per_node
        if gpus is None:
            gpus = max(each.gpus for each in facts.values())
        device, notice = choose_device(self.services.settings, gpus)
        if notice and self.services.workload.uses_recipe:
            self.services.inform(notice)
        return device

    def _budget_memory(self, facts: _Facts) -> tuple[bool, bool]:
        """Gives whether the node with the least memory has room for snapshots, and for standby."""
        hosts = {node: self.connections.process_of(node).host for node in self.connections.present}
        nodes_on = Counter(hosts.values())
        free = min(facts[node].free_memory // nodes_on[host] for node, host in hosts.items())
        allowance = allow(
            self.services.settings, free, knows_size=self.services.workload.uses_recipe
        )
        for notice in allowance.notices:
            self.services.warn(notice)
        return allowance.snapshots, allowance.standby

    async def _discover_topology(self, facts: _Facts) -> Topology | None:
        if not self.scheduler.real_nodes or len(self.scheduler.nodes) == 1:
            return None
        addresses = {node: each.topology_address for node, each in facts.items()}
        topology, notice = await in_thread(discover_topology, self.scheduler.nodes, addresses)
        if notice:
            self.services.inform(notice)
        return topology

    async def _too_few_nodes(self, facts: _Facts) -> Ended:
        """Says why the run cannot start, and queues it again if other nodes might do better."""
        services, pool = self.services, self.pool
        reason = (
            f"{plural(len(pool.spares), 'node')} fit to train, and the run needs "
            f"{services.settings.cluster.fewest_nodes}. "
            f"The agents' logs are in {services.run.node_log('').parent}"
        )
        # If no agent has ever started, other nodes would not help.
        hopeful = bool(facts or services.state.attempt)
        findings = {node: pool.findings.of(node) for node in self.connections.present}
        if unfit := judge_findings(findings):
            reason += f". On {unfit.evidence[0]}"
        if not facts:
            start = await services.from_storage(self.scheduler.start_report)
            if start.aborted:
                hopeful = True
                reason += ". A node failed as the agents started, which ended them all"
            else:
                reason += await services.from_storage(lambda: self._why_no_agent_started(start))
        return Ended("queued" if self.shutdown.can_requeue and hopeful else "failed", reason)

    def _why_no_agent_started(self, start: StartReport) -> str:
        """Quotes srun, which Pyxis tells why, and a node's log, which others tell."""
        image, node = self.services.settings.slurm.image, self.scheduler.nodes[0]
        why = ". No agent started" + (f" in slurm.image={image}" if image else "")
        if start.message:
            why += f": {start.message}"
        with contextlib.suppress(OSError), self.services.run.node_log(node).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _QUOTED_BYTES, 0))
            if lines := log.read().decode(errors="replace").strip().splitlines():
                return f"{why}, and the log of {node} ends with: {lines[-1]}"
        return why


async def prepare_agents(
    services: Services, connections: AgentConnections, nodes: Iterable[str], data_files: list[str]
) -> dict[str, wire.Prepared]:
    """Gives new agents the settings, and gives the facts from those that answer in time."""
    settings, previous = services.settings.model_dump_json(), services.state.agents
    script, program = list(services.workload.command), program_of(services)
    requests = {
        node: wire.Prepare(settings, script, previous.get(node), data_files, program)
        for node in nodes
    }
    timeout = services.settings.watchdog.startup_seconds
    return await connections.ask(requests, wire.Prepared, timeout)
