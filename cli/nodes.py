import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from .arguments import AsJson, local_path

if TYPE_CHECKING:
    from ..launch.history import NodeRecord, Standing

_MOST_DAYS = 3650


class Action(StrEnum):
    show = "show"
    exclude = "exclude"
    forgive = "forgive"
    exclude_list = "exclude-list"


def nodes(
    action: Annotated[
        Action, typer.Argument(help="`exclude-list` prints a value for sbatch's --exclude.")
    ] = Action.show,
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
    import json
    import sys
    import time

    from ..launch.history import default_history_folder, read_records, standings, write_record

    folder = history or default_history_folder()
    chosen = _node_names(names or [])
    if days is not None and (action != Action.exclude or not 0 < days <= _MOST_DAYS):
        raise UserError(f"--days goes with `exclude`, above 0 and up to {_MOST_DAYS}. Try 3.")
    try:
        records, skipped = read_records(folder)
        if action in (Action.exclude, Action.forgive):
            for record in _edits(action, chosen, reason, days, {old.node for old in records}):
                write_record(folder, record)
                records.append(record)
    except OSError as error:
        raise UserError(f"cannot use the history in {folder}: {error.strerror}") from None
    for line in skipped:
        print(f"outlast: {line}", file=sys.stderr)

    every = standings(records, time.time())
    shown = {node: found for node, found in every.items() if not chosen or node in chosen}
    excluded = [node for node, found in shown.items() if found.state == "excluded"]
    if as_json:
        described = [_describe(node, found) for node, found in shown.items()]
        print(json.dumps({"history": str(folder), "exclude": excluded, "nodes": described}))
    elif action == Action.exclude_list:
        print(",".join(excluded))
    elif shown:
        _show(shown)
    else:
        print(f"nothing on record in {folder}")


def _node_names(arguments: list[str]) -> list[str]:
    from ..launch.history.records import NODE_NAME
    from ..launch.topology.hostlist import expand

    names = [name for argument in arguments for name in expand(argument)]
    for name in names:
        if not re.match(NODE_NAME, name):
            raise UserError(f"{name!r} is not a node's name: use letters, digits, '.', '_' and '-'")
    return list(dict.fromkeys(names))


def _edits(
    action: Action, names: list[str], reason: str, days: float | None, known: set[str]
) -> list["NodeRecord"]:
    import getpass
    import os
    import time

    from ..launch.history import NodeRecord
    from ..run.text import printable

    if not names:
        raise UserError(f"name the nodes, as in `outlast nodes {action} node17`")
    if action == Action.forgive and (unknown := [name for name in names if name not in known]):
        raise UserError(f"nothing is on record for {', '.join(unknown)}. See `outlast nodes`.")
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may have no name for its user.
        user = f"uid {os.getuid()}"
    return [
        NodeRecord(
            "exclude" if action == Action.exclude else "forgive",
            name,
            time.time(),
            evidence=(printable(reason) or "no reason given",),
            source=user,
            seconds="forever" if days is None else days * 86_400,
        )
        for name in names
    ]


def _describe(node: str, standing: "Standing") -> dict[str, object]:
    import math

    import msgspec

    return {
        "name": node,
        "state": standing.state,
        "until": standing.until if math.isfinite(standing.until) else None,
        "offences": len(standing.offences),
        "records": msgspec.to_builtins(standing.records),
    }


def _show(shown: dict[str, "Standing"]) -> None:
    import math
    import time

    from ..run.text import plural, printable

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
