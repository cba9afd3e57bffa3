"""Finds the cluster's topology from whichever source will tell."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ...run.errors import UserError
from ...run.system.commands import run_command
from ...run.system.timeouts import TimedOut, TimeLimit
from .formats import Topology, from_addresses, parse_topology, read_topology
from .hostlist import compress

SECONDS = 15.0
# Where slurm.conf lies without SLURM_CONF. The second is a configless cluster's cache.
SLURM_FOLDERS = (Path("/etc/slurm"), Path("/run/slurm/conf"))


def discover_topology(
    nodes: Sequence[str], addresses: Mapping[str, str | None], seconds: float = SECONDS
) -> tuple[Topology, str | None]:
    """Gives the topology from the first source that knows any of `nodes`, and any notice.

    The notice says which nodes it leaves out, or why no source would do. `addresses` holds each
    node's SLURM_TOPOLOGY_ADDR. This blocks for up to twice `seconds`.
    """
    sources: list[Callable[[], Topology]] = [
        lambda: _ask_scontrol(seconds),
        lambda: TimeLimit("Slurm's folder", seconds)(_read_beside_slurm_conf),
        lambda: from_addresses(addresses, os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "")),
    ]
    reasons = []
    for source in sources:
        try:
            topology = source()
        except (UserError, TimedOut) as error:
            reasons.append(str(error))
            continue
        missing = unlisted(topology, nodes)
        if not topology.groups:
            reasons.append(f"{topology.source} gives no switch or block")
        elif not missing:
            return topology, None
        elif len(missing) < len(nodes):
            return topology, unlisted_notice(topology, missing)
        else:
            reasons.append(f"{topology.source} lists none of these nodes")
    notice = f"the topology is unknown, so nodes go in name order: {'; '.join(reasons)}"
    return Topology("flat", {}, "name order"), notice


def unlisted(topology: Topology, nodes: Sequence[str]) -> list[str]:
    """Gives the nodes that are on none of the topology's switches or blocks."""
    listed = topology.group_names()
    return [node for node in nodes if node not in listed]


def unlisted_notice(topology: Topology, missing: Sequence[str]) -> str:
    return f"{topology.source} does not list {compress(missing)}: each counts as a group of its own"


def _ask_scontrol(seconds: float) -> Topology:
    result = run_command(["scontrol", "show", "topology"], seconds)
    if result.status != 0:
        raise UserError(f"scontrol failed ({result.last_output or result.status})")
    return parse_topology(result.output, "scontrol")


def _read_beside_slurm_conf() -> Topology:
    conf = os.environ.get("SLURM_CONF")
    folders = [Path(conf).parent] if conf else SLURM_FOLDERS
    for folder in folders:
        # Slurm ignores topology.conf where there is a topology.yaml.
        for path in (folder / "topology.yaml", folder / "topology.conf"):
            if os.access(path, os.F_OK):
                return read_topology(path)
    raise UserError(f"no topology.yaml or topology.conf in {' or '.join(map(str, folders))}")
