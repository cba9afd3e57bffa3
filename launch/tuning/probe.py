"""`python -m outlast.launch.tuning.probe RANKS`: describes this node as its ranks would see it."""

import os
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ...run.runtime.devices import choose_device
from ...run.settings import Settings
from ...run.system.software import rank_software
from ...run.tuning.record import Machine
from ..health.gpus import Gpu, visible_gpus
from ..topology.numa import cores_for_ranks


class NodeProbe(msgspec.Struct):
    """One node's hardware and libraries."""

    gpus: list[Gpu]
    processor: str
    cores: int
    software: dict[str, str]
    rank_cores: list[list[int]] | None
    """The cores that a run would bind each rank to, if it would."""


def probe_node(ranks: int) -> NodeProbe:
    gpus = visible_gpus()
    cores, _ = cores_for_ranks(ranks) if gpus else (None, None)
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return NodeProbe(
        gpus,
        named[1] if named else platform.machine(),
        len(os.sched_getaffinity(0)),
        rank_software(),
        [sorted(each) for each in cores] if cores else None,
    )


def describe_machine(
    settings: Settings, probes: Mapping[str, NodeProbe], *, simulated: bool
) -> tuple[Machine, str | None]:
    """Sums up the nodes. Also gives a notice where the CPU stands in for missing GPUs."""
    nodes = list(probes.values())
    fewest = min(len(node.gpus) for node in nodes)
    device, notice = choose_device(settings, fewest // (settings.cluster.nodes if simulated else 1))
    gpus = [gpu for node in nodes for gpu in node.gpus] if device == "cuda" else []
    names = {gpu.name for gpu in gpus} or {node.processor for node in nodes}
    machine = Machine(
        device=device,
        name=" + ".join(sorted(names)),
        memory_bytes=min((gpu.memory_bytes for gpu in gpus), default=0),
        cores=min(node.cores for node in nodes),
        simulated=simulated and settings.cluster.nodes > 1,
        software=nodes[0].software,
    )
    return machine, notice


if __name__ == "__main__":
    print(msgspec.json.encode(probe_node(int(sys.argv[1]))).decode())
