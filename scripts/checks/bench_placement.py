"""Placement against brute force on small seeded clusters, and its time on 2,048 nodes."""

import random
import sys
import time

from outlast.launch.topology.placement import place
from support.placement import brute_force, cluster, crossing, settings_for, small_case

SMALL_CASES, TARGET_RATIO = 300, 1.1
NODES, SPARES, TARGET_SECONDS = 2048, 32, 1.0
LAYOUTS = {
    "TP 4, PP 2": {"tensor": 4, "pipeline": 2, "virtual_stages": 5},
    "TP 8, PP 4": {"tensor": 8, "pipeline": 4, "virtual_stages": 5},
    "TP 8, CP 4, PP 4": {"tensor": 8, "context": 4, "pipeline": 4},
    "TP 8, PP 2, 4 GPUs a node": {"per_node": 4, "tensor": 8, "pipeline": 2},
}


def against_brute_force() -> bool:
    ratios, worse = [], 0
    for seed in range(SMALL_CASES):
        settings, topology, nodes = small_case(seed)
        count = settings.cluster.nodes
        found = crossing(settings, topology, place(settings, topology, nodes, count).active)
        least = brute_force(settings, topology)
        ratios.append(1 if found == least else found[1] / max(least[1], 1))
        worse += found > crossing(settings, topology, nodes[:count])
    print(
        f"{SMALL_CASES} small cases: {ratios.count(1)} optimal, the worst {max(ratios):.3f} times "
        f"brute force (target {TARGET_RATIO}), {worse} worse than Slurm's order"
    )
    return max(ratios) <= TARGET_RATIO and not worse


def at_scale() -> bool:
    slowest = 0.0
    for name, layout in LAYOUTS.items():
        settings = settings_for(NODES, batch=8192, **layout)
        kind, leaf_size = ("block", 18) if "per_node" in layout else ("tree", 32)
        # The job gets four in five of the cluster's nodes.
        held = sorted(random.Random(0).sample(range(NODES * 5 // 4), NODES + SPARES))
        leaf_count = held[-1] // leaf_size + 1
        for naming, leaves in [
            ("names follow the cabling", [node // leaf_size for node in held]),
            ("names are striped", [node % leaf_count for node in held]),
            ("two huge leaves", [node % 2 for node in held]),
        ]:
            topology, nodes = cluster(leaves, kind)
            start = time.process_time()
            placed = place(settings, topology, nodes, NODES)
            seconds = time.process_time() - start
            slowest = max(slowest, seconds)
            share = placed.crossing_bytes / placed.slurm_crossing_bytes
            print(f"{name}; {naming}: {share:.2f} of Slurm's order's bytes, in {seconds:.2f} CPU s")
    print(f"{NODES:,} nodes: at most {slowest:.2f} CPU s (target {TARGET_SECONDS:g})")
    return slowest < TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(not all([against_brute_force(), at_scale()]))
