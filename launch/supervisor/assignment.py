"""Which nodes take which ranks, by the cluster's topology where the nodes are real."""

from collections.abc import Collection, Sequence

from ..topology.discovery import discover_topology
from ..topology.hostlist import compress
from ..topology.placement import place, rank_spares
from ..waiting import in_thread
from .context import Context


async def learn_topology(context: Context) -> None:
    if not context.scheduler.real_nodes or len(context.scheduler.nodes) == 1:
        return
    addresses = {node: facts.topology_address for node, facts in context.facts.items()}
    context.topology, notice = await in_thread(
        discover_topology, context.scheduler.nodes, addresses
    )
    if notice:
        context.inform(notice)


async def assign_nodes(context: Context, nodes: Sequence[str], count: int) -> list[str]:
    """Chooses and orders `count` of the nodes, for when every rank starts anew anyway."""
    if context.topology is None:
        return list(nodes[:count])
    chosen = set(nodes)
    in_order = [node for node in context.scheduler.nodes if node in chosen]
    placement = await in_thread(place, context.settings, context.topology, in_order, count)
    spares = f"; spare: {compress(placement.spares)}" if placement.spares else ""
    context.inform(f"placed {placement}. In rank order: {compress(placement.active)}{spares}")
    if placement.notice:
        context.warn(placement.notice)
    return placement.active


def best_spares_first(
    context: Context, active: Sequence[str], gone: Collection[str], spares: Sequence[str]
) -> list[str]:
    """In the order in which they would take the gone nodes' places."""
    if context.topology is None:
        return list(spares)
    chosen: list[str] = []
    left = list(spares)
    for node in [node for node in active if node in gone][: len(spares)]:
        best, *left = rank_spares(context.settings, context.topology, active, node, left)
        chosen.append(best)
    return chosen + left
