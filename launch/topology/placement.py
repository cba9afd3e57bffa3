"""Chooses which nodes train, and in what order, so that few bytes leave a switch or a block.

The estimate assumes ring collectives, although NCCL may choose trees. It does not tell a spine from
the core, and leaves out snapshots sent to buddies.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...run.errors import UserError
from ...run.settings import Settings
from ...run.text import natural_order, plural, size
from .flows import Flows, node_flows
from .formats import NetworkKind, Topology
from .partition import Split, best_split, cut, fill

GROUP_NAMES = {"tree": "leaf switches", "block": "blocks"}


@dataclass(frozen=True)
class Placement:
    """The nodes chosen to train, the spares, and what the choice saves in traffic."""

    active: list[str]
    """The nodes that train, in rank order."""
    spares: list[str]
    kind: NetworkKind
    crossing_bytes: int | None
    """The estimated bytes per step between leaf switches or blocks, if any are known."""
    slurm_crossing_bytes: int | None
    """The same if the first nodes trained, in the order given."""
    notice: str | None

    def __str__(self) -> str:
        nodes = f"{plural(len(self.active), 'node')} and {plural(len(self.spares), 'spare')}"
        if self.crossing_bytes is None or self.slurm_crossing_bytes is None:
            return f"{nodes}, in name order"
        return (
            f"{nodes}: an estimated {size(self.crossing_bytes)} per step crosses "
            f"{GROUP_NAMES[self.kind]}, against {size(self.slurm_crossing_bytes)} in Slurm's order"
        )


def place(settings: Settings, topology: Topology, nodes: Sequence[str], count: int) -> Placement:
    """Chooses `count` of `nodes`, which come in Slurm's order. That order is kept on a tie."""
    _check(settings, nodes, count)
    flows = node_flows(settings, count)
    tensor = flows.get("tensor", Flows())
    if not topology.groups:
        ordered = name_order(nodes)
        notice = _tensor_notice(settings, "flat") if tensor else None
        return Placement(ordered[:count], ordered[count:], "flat", None, None, notice)

    groups = _group_numbers(topology, nodes)
    sizes = list(Counter(groups).values())
    total = sum(flows.values(), Flows())
    starts = [groups[:count], *_starts(settings, count, sizes)]
    split = best_split(_weights(topology, total, tensor), sizes, starts)

    waiting: list[list[str]] = [[] for _ in sizes]
    for node, group in zip(reversed(nodes), reversed(groups), strict=True):
        waiting[group].append(node)
    active = [waiting[group].pop() for group in split]
    chosen = set(active)
    off_nvlink = cut(tensor, split) if topology.kind == "block" else bool(tensor)
    return Placement(
        active,
        [node for node in nodes if node not in chosen],
        topology.kind,
        cut(total, split),
        cut(total, groups),
        _tensor_notice(settings, topology.kind) if off_nvlink else None,
    )


def rank_spares(
    settings: Settings,
    topology: Topology,
    active: Sequence[str],
    gone_node: str,
    spares: Sequence[str],
) -> list[str]:
    """Sorts spares, best first, for taking the place of `gone_node` while no other rank moves."""
    flows = node_flows(settings, len(active))
    weights = _weights(topology, sum(flows.values(), Flows()), flows.get("tensor", Flows()))
    groups = _group_numbers(topology, [*active, *spares])
    position = active.index(gone_node)
    kept_inside: Counter[int] = Counter()
    for (one, other), weight in weights.items():
        if position in (one, other):
            kept_inside[groups[other if one == position else one]] += weight
    group_of = dict(zip(spares, groups[len(active) :], strict=True))
    return sorted(spares, key=lambda spare: -kept_inside[group_of[spare]])


def name_order(nodes: Iterable[str]) -> list[str]:
    """Sorts names so that n9 comes before n10."""
    return sorted(nodes, key=natural_order)


def _check(settings: Settings, nodes: Sequence[str], count: int) -> None:
    if repeated := [node for node, times in Counter(nodes).items() if times > 1]:
        raise UserError(f"{repeated[0]} is listed twice among the nodes")
    if count > len(nodes):
        raise UserError(
            f"the run needs {plural(count, 'node')} and has {len(nodes)}. Lower cluster.nodes."
        )
    ranks = count * settings.cluster.ranks_per_node
    if ranks < 1 or ranks % settings.parallel.replica_ranks:
        raise ValueError(f"{plural(count, 'node')} cannot hold a whole number of replicas")


def _group_numbers(topology: Topology, nodes: Sequence[str]) -> list[int]:
    """Numbers each node's group in order of appearance. An unlisted node is a group by itself."""
    names = topology.group_names()
    numbers: dict[object, int] = {}
    return [numbers.setdefault(names.get(node, (node,)), len(numbers)) for node in nodes]


def _weights(topology: Topology, total: Flows, tensor: Flows) -> Flows:
    """Gives the weights to cut. Between blocks, one tensor-parallel link outweighs all else."""
    if topology.kind != "block":
        return total
    everything = total.total()
    return total + Flows(dict.fromkeys(tensor, everything))


def _starts(settings: Settings, count: int, sizes: Sequence[int]) -> Iterator[Split]:
    """Yields regular splits for the search to start from.

    Stages and replicas form a grid, and each split walks it in bands of a few stages. A band of one
    stage keeps data-parallel rings whole, and a band of all keeps pipelines whole.
    """
    parallel = settings.parallel
    per_node = settings.cluster.ranks_per_node
    per_stage = count * per_node // parallel.pipeline
    places = [divmod(position * per_node, per_stage) for position in range(count)]
    largest_first = sorted(range(len(sizes)), key=lambda group: -sizes[group])
    heights = {math.ceil(parallel.pipeline / bands) for bands in range(1, parallel.pipeline + 1)}
    for ranks in sorted({parallel.tensor, parallel.tensor * parallel.context}):
        width = math.lcm(ranks, per_node)
        for height in sorted(heights):
            keys = [(stage // height, offset // width) for stage, offset in places]
            walk = sorted(range(count), key=keys.__getitem__)
            for unit in sorted({1, width // per_node, height * width // per_node}):
                yield fill(walk, sizes, largest_first, unit)
        # Whole cells in rank order keep tensor parallelism inside blocks whenever it can be.
        yield fill(range(count), sizes, range(len(sizes)), width // per_node)


def _tensor_notice(settings: Settings, kind: NetworkKind) -> str:
    """Warns that tensor parallelism leaves NVLink, and says how to prevent that."""
    tensor = settings.parallel.tensor
    per_node = settings.cluster.ranks_per_node
    if kind == "block":
        nodes = math.lcm(tensor, per_node) // per_node
        why = f"these blocks do not hold enough sets of {nodes} nodes. Try sbatch --segment={nodes}"
    else:
        why = (
            f"it does not divide cluster.ranks_per_node ({per_node}), and no blocks are known. "
            f"Try parallel.tensor={math.gcd(tensor, per_node)}"
        )
    return f"parallel.tensor={tensor} sends its traffic over the network, not NVLink: {why}."
