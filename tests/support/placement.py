"""Seeded clusters, and placement's answer worked out the slow and obvious way."""

import functools
import itertools
import math
import random
from collections import Counter

from outlast.launch.topology.flows import node_flows
from outlast.launch.topology.formats import Topology
from outlast.run.settings import load_settings


@functools.cache
def _recipe():
    return load_settings("llama3-30b")


def settings_for(nodes, per_node=8, batch=1024, **parallel):
    """The 30B in another layout."""
    base = _recipe()
    changes = {
        "cluster": {"nodes": nodes, "ranks_per_node": per_node},
        "train": {"global_batch": batch},
        "parallel": {"tensor": 1, "pipeline": 1, "virtual_stages": 1} | parallel,
    }
    return base.model_copy(
        update={key: getattr(base, key).model_copy(update=new) for key, new in changes.items()}
    )


def cluster(leaves, kind="tree"):
    """A topology and its nodes, from each node's leaf in Slurm's order."""
    nodes = [f"n{index}" for index in range(len(leaves))]
    groups = {}
    for node, leaf in zip(nodes, leaves, strict=True):
        groups.setdefault(str(leaf), []).append(node)
    return Topology(kind, groups, "a test"), nodes


def small_case(seed):
    """4 to 9 active nodes and up to 2 spares, scattered over 2 to 4 leaves or blocks."""
    rng = random.Random(seed)
    while True:
        count, per_node = rng.randint(4, 9), rng.choice([1, 2, 4, 8])
        sizes = {
            "tensor": rng.choice([1, 2, 4, 8]),
            "context": rng.choice([1, 1, 2, 4]),
            "pipeline": rng.choice([1, 2, 3, 4]),
        }
        if count * per_node % math.prod(sizes.values()) == 0:
            break
    virtual = rng.choice([1, 5]) if sizes["pipeline"] > 1 else 1
    batch = rng.choice([16, 128, 1024, 4096])
    settings = settings_for(count, per_node, batch, virtual_stages=virtual, **sizes)
    leaves = rng.randint(2, 4)
    scattered = [index % leaves for index in range(leaves)]
    scattered += rng.choices(range(leaves), k=count + rng.randint(0, 2) - leaves)
    rng.shuffle(scattered)
    return settings, *cluster(scattered, rng.choice(["tree", "block"]))


def crossing(settings, topology, active):
    """Tensor-parallel links between blocks, and bytes per step between groups."""
    names = topology.group_names()
    flows = node_flows(settings, len(active))
    return _crossing(flows, topology.kind, [names[node] for node in active])


def brute_force(settings, topology):
    """The least `crossing` of any choice and order of nodes."""
    count = settings.cluster.nodes
    flows = node_flows(settings, count)
    room = Counter(topology.group_names().values())
    return min(_crossing(flows, topology.kind, order) for order in _config(room, count))


def _config(room, count):
    if not count:
        yield ()
        return
    for leaf in room:
        if room[leaf]:
            room[leaf] -= 1
            yield from ((leaf, *rest) for rest in _config(room, count - 1))
            room[leaf] += 1


def _crossing(flows, kind, leaves):
    links = itertools.chain.from_iterable(between.items() for between in flows.values())
    total = sum(sent for (one, other), sent in links if leaves[one] != leaves[other])
    tensor = flows.get("tensor", ()) if kind == "block" else ()
    return sum(leaves[one] != leaves[other] for one, other in tensor), total
