"""What start-up has found out about the job's nodes, and which of them take which ranks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ...run.link.messages import Device
from ...run.settings import Settings
from ..policy.snapshots import choose_buddies
from ..topology.formats import Topology
from ..topology.hostlist import compress
from ..topology.placement import place, rank_spares
from ..waiting import in_thread
from .services import Services


@dataclass(frozen=True, kw_only=True)
class ClusterInfo:
    """What holds for the rest of the job, once its agents have been heard."""

    nodes: Sequence[str]
    """Those that the job began with, in the scheduler's order."""
    real_nodes: bool
    """Otherwise they are processes on one machine."""
    device: Device
    snapshots: bool
    """The nodes have the memory to keep snapshots."""
    standby: bool
    """They also have the memory for the next attempt's ranks to wait."""
    topology: Topology | None
    data_files: list[str]
    """One from each place that holds data. A node that cannot see them is of no use."""

    def buddies(self, active: Sequence[str], spares: Sequence[str]) -> Mapping[str, str]:
        """Gives the node that holds copies of each active node's snapshots."""
        if not self.snapshots:
            return {}
        groups = self.topology.group_names() if self.topology else {}
        switches = {node: groups.get(node) for node in (*active, *spares)}
        return choose_buddies(active, spares, switches)


async def assign_nodes(
    services: Services,
    cluster: ClusterInfo,
    nodes: Sequence[str],
    count: int,
    settings: Settings | None = None,
) -> list[str]:
    """Chooses and orders `count` of the nodes, for when every rank starts anew anyway.

    It goes by the layout in `settings`, or else by the run's own.
    """
    if cluster.topology is None:
        return list(nodes[:count])
    chosen = set(nodes)
    in_order = [node for node in dict.fromkeys([*cluster.nodes, *nodes]) if node in chosen]
    placement = await in_thread(
        place, settings or services.settings, cluster.topology, in_order, count
    )
    spares = f"; spare: {compress(placement.spares)}" if placement.spares else ""
    services.inform(f"placed {placement}. In rank order: {compress(placement.active)}{spares}")
    if placement.notice:
        services.warn(placement.notice)
    return placement.active


def best_spares_first(
    settings: Settings,
    topology: Topology | None,
    active: Sequence[str],
    gone: Collection[str],
    spares: Sequence[str],
) -> list[str]:
    """Gives the spares in the order in which they should take the gone nodes' places."""
    if topology is None:
        return list(spares)
    chosen: list[str] = []
    left = list(spares)
    for node in [node for node in active if node in gone][: len(spares)]:
        best, *left = rank_spares(settings, topology, active, node, left)
        chosen.append(best)
    return chosen + left
