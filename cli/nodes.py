"""The commands that check a node, keep the nodes' history, and show the network."""

import json
import math
import os
import re
import signal
import sys
import time
from dataclasses import asdict
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import plural, printable, si, size
from .arguments import AsJson, local_path

if TYPE_CHECKING:
    from ..launch.health.inspection import Inspection
    from ..launch.history import NodeRecord, Standing
    from ..launch.topology.formats import Topology
    from ..launch.topology.placement import Placement

_MOST_DAYS = 3650
_LONGEST_BURN_IN = 7 * 86_400


def health(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[health.key=value]...", help="Health settings, as in a run."),
    ] = None,
    dcgm: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Judge saved `dcgmi diag -j` output instead."),
    ] = None,
    burn_in: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Also work the GPUs, and check their answers."),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="How many GPUs there should be.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail a node that a run would swap out.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check this node. Exits with 1 if it is unhealthy."""
    import msgspec

    from ..launch.health.inspection import inspect_dcgm_file, inspect_node
    from ..run.settings import load_settings

    if burn_in is not None and not 0 < burn_in <= _LONGEST_BURN_IN:
        raise UserError(f"--burn-in {burn_in:g}: must be above 0 and at most a week. Try 60.")
    if dcgm is not None and (overrides or burn_in or gpus is not None):
        raise UserError("--dcgm judges a file, so it takes no settings, --burn-in or --gpus")
    for override in overrides or []:
        if not override.startswith("health."):
            raise UserError(f"{override}: only health settings apply. Try health.dcgm_level=1.")
    # Unwinding ends a burn-in, which would otherwise hold the GPUs for its whole time.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if dcgm is not None:
        inspection = inspect_dcgm_file(dcgm)
    else:
        inspection = inspect_node(load_settings("toy", overrides or []).health, gpus, burn_in)

    failing = {"exclude", "swap"} if strict else {"exclude"}
    failures = [finding for finding in inspection.findings if finding.severity in failing]
    if as_json:
        bad_gpus = sorted({finding.gpu for finding in failures if finding.gpu is not None})
        verdict = {"healthy": not failures, "gpus": bad_gpus}
        print(msgspec.json.encode(verdict | msgspec.structs.asdict(inspection)).decode())
    else:
        _show_inspection(inspection)
        print("unhealthy" if failures else "healthy")
    raise typer.Exit(1 if failures else 0)


def _show_inspection(inspection: "Inspection") -> None:
    print(f"checked {printable(inspection.checked)}")
    for result in inspection.burn_in:
        print(
            f"burn-in rank {result.rank}: {plural(result.rounds, 'round')}, "
            f"matmul {si(result.matmul_flops, ' ')}FLOP/s, "
            f"memory {size(result.memory_bytes_per_second)}/s, "
            f"all-reduce {size(result.all_reduce_bytes_per_second)}/s"
        )
    for finding in inspection.findings:
        print(f"{finding.severity:<8} {finding.check}: {printable(finding.message)}")


class NodesAction(StrEnum):
    """What `outlast nodes` can be told to do."""

    show = "show"
    exclude = "exclude"
    forgive = "forgive"
    exclude_list = "exclude-list"


def nodes(
    action: Annotated[
        NodesAction, typer.Argument(help="`exclude-list` prints a value for sbatch's --exclude.")
    ] = NodesAction.show,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...")] = None,
    reason: Annotated[str, typer.Option(help="Why, for the record.")] = "",
    days: Annotated[
        float | None, typer.Option(help="How long to exclude. Unless set, until forgiven.")
    ] = None,
    history: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", parser=local_path, help="The folder that cluster.history names."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show node history; exclude and forgive nodes."""
    from ..launch.history import default_history_folder, read_records, standings, write_record

    folder = history or default_history_folder()
    chosen = _node_names(names or [])
    if days is not None and (action != NodesAction.exclude or not 0 < days <= _MOST_DAYS):
        raise UserError(f"--days goes with `exclude`, above 0 and up to {_MOST_DAYS}. Try 3.")
    try:
        records, skipped = read_records(folder)
        if action in (NodesAction.exclude, NodesAction.forgive):
            for record in _new_records(action, chosen, reason, days, {old.node for old in records}):
                write_record(folder, record)
                records.append(record)
    except OSError as error:
        raise UserError(f"cannot use the history in {folder}: {error.strerror}") from None
    for line in skipped:
        log.warning(line)

    every = standings(records, time.time())
    shown = {node: found for node, found in every.items() if not chosen or node in chosen}
    excluded = [node for node, found in shown.items() if found.state == "excluded"]
    if as_json:
        described = [_standing_json(node, found) for node, found in shown.items()]
        print(json.dumps({"history": str(folder), "exclude": excluded, "nodes": described}))
    elif action == NodesAction.exclude_list:
        print(",".join(excluded))
    elif shown:
        _show_standings(shown)
    else:
        print(f"nothing on record in {folder}")


def _node_names(arguments: list[str]) -> list[str]:
    """Expands hostlists such as gpu[01-16] into names, each once."""
    from ..launch.history.records import NODE_NAME
    from ..launch.topology.hostlist import expand

    names = [name for argument in arguments for name in expand(argument)]
    for name in names:
        if not re.match(NODE_NAME, name):
            raise UserError(f"{name!r} is not a node's name: use letters, digits, '.', '_' and '-'")
    return list(dict.fromkeys(names))


def _new_records(
    action: NodesAction, names: list[str], reason: str, days: float | None, known: set[str]
) -> list["NodeRecord"]:
    """Makes the records that exclude or forgive these nodes. `known` have a history already."""
    import getpass

    from ..launch.history import NodeRecord

    if not names:
        raise UserError(f"name the nodes, as in `outlast nodes {action} node17`")
    if action == NodesAction.forgive and (unknown := [name for name in names if name not in known]):
        raise UserError(f"nothing is on record for {', '.join(unknown)}. See `outlast nodes`.")
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may have no name for its user.
        user = f"uid {os.getuid()}"
    return [
        NodeRecord(
            "exclude" if action == NodesAction.exclude else "forgive",
            name,
            time.time(),
            evidence=(printable(reason) or "no reason given",),
            source=user,
            seconds="forever" if days is None else days * 86_400,
        )
        for name in names
    ]


def _standing_json(node: str, standing: "Standing") -> dict[str, object]:
    import msgspec

    return {
        "name": node,
        "state": standing.state,
        "until": standing.until if math.isfinite(standing.until) else None,
        "offences": len(standing.offences),
        "records": msgspec.to_builtins(standing.records),
    }


def _show_standings(shown: dict[str, "Standing"]) -> None:
    def date(when: float) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(when))

    for node, standing in shown.items():
        end = date(standing.until) if math.isfinite(standing.until) else "forgiven"
        state = {"good": "good", "expired": "expired, and awaits a check"}.get(
            standing.state, f"{standing.state} until {end}"
        )
        offences = f" ({plural(len(standing.offences), 'offence')})" if standing.offences else ""
        print(f"{node}: {state}{offences}")
        for record in standing.records:
            cause = "" if record.cause == "none" else f" for {record.cause}"
            print(printable(f"  {date(record.time)} {record.kind}{cause}, by {record.source}"))
            for line in record.evidence:
                print(f"    {printable(line)}")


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
    from ..run.pretrained.resolving import resolve_settings

    overrides = [word for word in arguments or [] if config and re.match(r"[\w.]+=", word)]
    files = [word for word in arguments or [] if word not in overrides]
    if len(files) > 1 or (hostlist is not None and not config):
        raise UserError("give one FILE at most. Settings and --nodes go with --place CONFIG.")
    settings = resolve_settings(config, overrides) if config else None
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
        log.warning(printable(notice))
    if as_json:
        placed = {"placement": asdict(placement)} if placement else {}
        print(json.dumps({"groups": found.groups, "kind": found.kind, **placed}))
    elif settings and placement:
        _show_placement(found, placement, settings.cluster.ranks_per_node)
    else:
        _show_groups(found)


def _show_groups(found: "Topology") -> None:
    from ..launch.topology.hostlist import compress

    if not found.groups:
        print("no switches or blocks")
    noun = "block" if found.kind == "block" else "switch"
    for name, hosts in found.groups.items():
        print(printable(f"{noun} {name}: {compress(hosts)} ({plural(len(hosts), 'node')})"))


def _show_placement(found: "Topology", placement: "Placement", per_node: int) -> None:
    from ..launch.topology.hostlist import compress

    print(placement)
    names = found.group_names()
    first = 0
    for name, stretch in groupby(placement.active, key=names.get):
        nodes = list(stretch)
        last = first + len(nodes) * per_node - 1
        ranks = f"ranks {first}-{last}" if last > first else f"rank {first}"
        where = f" on {name}" if name else ""
        print(printable(f"{ranks}: {compress(nodes)}{where}"))
        first = last + 1
    if placement.spares:
        print(printable(f"spares: {compress(placement.spares)}"))
