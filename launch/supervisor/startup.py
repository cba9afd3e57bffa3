"""Before the first attempt: gathers the agents, and settles what they can afford."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Iterable

from ...run.errors import UserError
from ...run.journal.events import Ended, NodeJoined
from ...run.runtime.devices import choose_device
from ...run.saving.host_memory import allow
from ...run.schedule.data import recorded_data
from ...run.text import natural_order, plural
from .. import protocol as wire
from ..policy.deaths import judge_findings
from ..policy.rules import arrange
from ..scheduler import StartReport
from .assignment import assign_nodes, learn_topology
from .context import Context
from .nodes import NodePool
from .outages import check_health, sort_out

_QUOTED_BYTES = 500


async def initialize_nodes(context: Context, pool: NodePool) -> Ended | None:
    """Chooses the active nodes, or gives the reason that the run cannot start here."""
    settings, connections = context.settings, context.connections
    patience = settings.watchdog.startup_seconds
    if not context.script:
        context.data_files = await context.from_storage(lambda: _a_file_of_each_source(context))
    await context.changes.until(lambda: not connections.awaited, patience)
    context.facts = await prepare(context, connections.nodes)
    for name in [*connections.awaited, *connections.nodes.keys() - context.facts.keys()]:
        connections.lose(name, f"its agent was not ready within {patience:g} s")
    context.scheduler.agents_joined()
    errors = {name: facts.error for name, facts in context.facts.items() if facts.error}
    for name, error in errors.items():
        if len(errors) == len(context.facts):  # then it is the settings, not the nodes
            raise UserError(f"{name}: {error}")
        connections.lose(name, error)
    for name in sorted(connections.nodes, key=natural_order):
        address = context.facts[name].peer_address
        context.journal.write(NodeJoined(name, connections.nodes[name].agent, address))
    pool.identify(list(connections.nodes))

    if connections.nodes:
        _choose_device(context)
        _budget_memory(context)
        await _configure(context)
    await asyncio.gather(
        check_health(context, pool, pool.spares, thorough=True), learn_topology(context)
    )
    await sort_out(context, pool)
    active = arrange(settings, [], [], pool.spares)
    if active is None:
        least = settings.cluster.fewest_nodes
        reason = (
            f"{plural(len(pool.spares), 'node')} fit to train, and the run needs {least}. "
            f"The agents' logs are in {context.run.node_log('').parent}"
        )
        # If no agent has ever started, other nodes would not help.
        hopeful = bool(context.facts or context.journal.state.attempt)
        if unfit := judge_findings({node: pool.findings.of(node) for node in connections.nodes}):
            reason += f". On {unfit.evidence[0]}"
        if not context.facts:
            start = await context.from_storage(context.scheduler.start_report)
            if start.aborted:
                hopeful = True
                reason += ". A node failed as the agents started, which ended them all"
            else:
                reason += await context.from_storage(lambda: _why_no_agent_started(context, start))
        return Ended("queued" if context.can_requeue and hopeful else "failed", reason)
    sound = pool.sound_spares
    pool.begin(
        await assign_nodes(context, sound if len(sound) > len(active) else active, len(active))
    )
    return None


async def prepare(context: Context, nodes: Iterable[str]) -> dict[str, wire.Prepared]:
    settings, former = context.settings.model_dump_json(), context.journal.state.agents
    script, files = list(context.script), context.data_files
    requests = {node: wire.Prepare(settings, script, former.get(node), files) for node in nodes}
    patience = context.settings.watchdog.startup_seconds
    return await context.connections.ask(requests, wire.Prepared, patience)


async def _configure(context: Context) -> None:
    """Waits for each agent's answer, since it can start no ranks until it has asked NVML."""
    connections, patience = context.connections, context.settings.watchdog.startup_seconds
    requests = dict.fromkeys(connections.nodes, wire.Configure(context.device, context.standby))
    equipped = await connections.ask(requests, wire.Acknowledged, patience)
    for name in connections.nodes.keys() - equipped.keys():
        connections.lose(name, f"its agent was not ready within {patience:g} s")


def _a_file_of_each_source(context: Context) -> list[str]:
    """Enough to tell whether a node has the data mounted."""
    state = context.journal.state
    blend = recorded_data(context.settings, state).catalogue(context.schedule.at(state.step + 1))
    firsts = (source.shards[0] for source in blend.sources)
    return [f"{shard.prefix}.idx" for shard in firsts if not shard.packaged]


def _why_no_agent_started(context: Context, start: StartReport) -> str:
    """The image's runtime, or Python, has said why in each node's log. Pyxis tells srun."""
    image, node = context.settings.slurm.image, context.scheduler.nodes[0]
    why = ". No agent started" + (f" in slurm.image={image}" if image else "")
    with contextlib.suppress(OSError), context.run.node_log(node).open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - _QUOTED_BYTES, 0))
        if lines := log.read().decode(errors="replace").strip().splitlines():
            return f"{why}, and the log of {node} ends with: {lines[-1]}"
    return f"{why}: {start.message}" if start.message else why


def _choose_device(context: Context) -> None:
    """By the best node: one that has lost a GPU must not move the whole run to the CPU."""
    gpus = context.scheduler.gpus_per_node
    if gpus is None:
        gpus = max(facts.gpus for facts in context.facts.values())
    context.device, notice = choose_device(context.settings, gpus)
    if notice and not context.script:
        context.inform(notice)


def _budget_memory(context: Context) -> None:
    nodes = context.connections.nodes
    machines = Counter(node.agent.host for node in nodes.values())
    free = min(
        context.facts[name].free_memory // machines[node.agent.host] for name, node in nodes.items()
    )
    allowance = allow(context.settings, free, has_snapshots=not context.script)
    for notice in allowance.notices:
        context.warn(notice)
    context.snapshots, context.standby = allowance.snapshots, allowance.standby
