import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.text import printable
from .arguments import AsJson

if TYPE_CHECKING:
    from ..launch.topology.formats import Topology
    from ..launch.topology.placement import Placement


def topology(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE] [key=value]...",
            help="A topology.conf, a topology.yaml or scontrol's output; settings for --place.",
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option("--place", metavar="CONFIG", help="Show where this run's ranks would go."),
    ] = None,
    hostlist: Annotated[
        str | None,
        typer.Option("--nodes", metavar="HOSTLIST", help="The allocation, in Slurm's order."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the leaf switches or blocks, from Slurm or a file, and place a run on them."""
    from ..launch.topology.discovery import discover_topology, unlisted, unlisted_notice
    from ..launch.topology.formats import read_topology
    from ..launch.topology.hostlist import expand
    from ..launch.topology.placement import name_order, place
    from ..run.settings import load_settings

    overrides = [word for word in arguments or [] if config and re.match(r"[\w.]+=", word)]
    files = [word for word in arguments or [] if word not in overrides]
    if len(files) > 1 or (hostlist is not None and not config):
        raise UserError("give one FILE at most. Settings and --nodes go with --place CONFIG.")
    settings = load_settings(config, overrides) if config else None
    nodes = expand(hostlist or "")
    if files:
        found = read_topology(Path(files[0]))
        missing = unlisted(found, nodes) if found.groups else []
        notices = [unlisted_notice(found, missing) if missing else None]
    else:
        found, notice = discover_topology(nodes, {})
        notices = [notice]

    placement = None
    if settings:
        cluster = settings.cluster
        if hostlist is None:
            nodes = name_order(found.group_names())[: cluster.nodes + cluster.spares]
        if not nodes:
            raise UserError("no nodes are known. Give a topology FILE, or --nodes gpu[01-16].")
        placement = place(settings, found, nodes, cluster.nodes)
        notices.append(placement.notice)

    for notice in filter(None, notices):
        print(f"outlast: {printable(notice)}", file=sys.stderr)
    if as_json:
        placed = {"placement": asdict(placement)} if placement else {}
        print(json.dumps({"groups": found.groups, "kind": found.kind, **placed}))
    elif settings and placement:
        _show_placement(found, placement, settings.cluster.ranks_per_node)
    else:
        _show_groups(found)


def _show_groups(found: "Topology") -> None:
    from ..launch.topology.hostlist import compress
    from ..run.text import plural

    if not found.groups:
        print("no switches or blocks")
    noun = "block" if found.kind == "block" else "switch"
    for name, hosts in found.groups.items():
        print(printable(f"{noun} {name}: {compress(hosts)} ({plural(len(hosts), 'node')})"))


def _show_placement(found: "Topology", placement: "Placement", per_node: int) -> None:
    from itertools import groupby

    from ..launch.topology.hostlist import compress

    print(placement)
    names, first = found.group_names(), 0
    for name, stretch in groupby(placement.active, key=names.get):
        nodes = list(stretch)
        last = first + len(nodes) * per_node - 1
        ranks = f"ranks {first}-{last}" if last > first else f"rank {first}"
        print(printable(f"{ranks}: {compress(nodes)}{f' on {name}' if name else ''}"))
        first = last + 1
    if placement.spares:
        print(printable(f"spares: {compress(placement.spares)}"))
