"""Gives a lost node a new agent, and takes it back as a spare once it has passed its checks."""

import asyncio
import itertools

from ...run.journal.events import NodeJoined
from .. import protocol as wire
from .context import Context
from .nodes import NodePool
from .outages import check_health
from .startup import prepare

_USUAL_SECONDS = 60.0
_LONGEST_SECONDS = 1800.0
# A node that keeps coming and going costs more in restarts than it gives.
_MOST_RETURNS = 2


async def revive_lost_nodes(context: Context, pool: NodePool) -> None:
    chosen = context.settings.recovery.revive_seconds
    if chosen is None and not context.scheduler.real_nodes:
        return
    attended: set[str] = set()
    async with asyncio.TaskGroup() as group:
        while True:
            await context.changes.until(lambda: pool.merely_lost - attended)
            for node in pool.merely_lost - attended:
                attended.add(node)
                group.create_task(_attend(context, pool, node, chosen or _USUAL_SECONDS))


async def _attend(context: Context, pool: NodePool, node: str, first_pause: float) -> None:
    for _ in range(_MOST_RETURNS):
        await context.changes.until(lambda: node in pool.merely_lost)
        for tries in itertools.count():
            await asyncio.sleep(min(first_pause * 2 ** min(tries, 16), _LONGEST_SECONDS))
            if node in context.taken_away or context.stop != "no":
                return
            if await _bring_back(context, pool, node):
                break
            context.connections.lose(node, "it did not pass its checks")


async def _bring_back(context: Context, pool: NodePool, node: str) -> bool:
    connections, patience = context.connections, context.settings.watchdog.startup_seconds
    try:
        await connections.revive(node)
    except OSError as error:
        context.warn(f"no new agent could be started: {error}", node)
        return False
    await context.changes.until(lambda: node not in connections.awaited, patience)
    facts = (await prepare(context, [node])).get(node)
    if facts is None or facts.error or node not in connections.connected:
        return False
    context.journal.write(NodeJoined(node, connections.connected[node].agent, facts.peer_address))
    await connections.ask(
        {node: wire.Configure(context.device, context.standby)}, wire.Acknowledged, patience
    )
    pool.findings.clear(node, lambda _: True)
    if not await check_health(context, pool, [node], thorough=True) or pool.findings.of(node):
        pool.findings.clear(node, lambda _: True)  # nothing will poll it until the next try
        return False
    # Its ranks import now, so that the others will not have to wait for them.
    warmed = await connections.ask({node: wire.WarmUp(0, 0)}, wire.WarmedUp, patience)
    if not await connections.ask({node: wire.Halt()}, wire.Halted, patience) or not warmed:
        return False
    if node not in connections.connected:
        return False
    connections.send([node], wire.Launch(None, None, None, excluded=False))
    connections.admit(node)
    context.facts[node] = facts
    pool.welcome_back(node)
    return True
