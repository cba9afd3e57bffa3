import json
import sys
import time
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..run.text import printable_lines
from .arguments import AsJson, Run

if TYPE_CHECKING:
    from ..run.directory import RunDirectory

_WATCH_SECONDS = 1.0
_SLURM_SECONDS = 60.0


def status(
    run: Run,
    as_json: AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date until the run ends.")
    ] = False,
) -> None:
    """Show where a run stands."""
    from ..report.status import status_text
    from ..run.directory import RunDirectory
    from ..run.errors import UserError

    statuses = _follow(RunDirectory.existing(run))
    texts = (printable_lines(status_text(each)) for each in statuses)
    if as_json and watch:
        raise UserError("--json prints one document, so it cannot be combined with --watch")
    if not watch:
        print(json.dumps(next(statuses)) if as_json else next(texts))
    elif sys.stdout.isatty():
        _show_in_place(texts)
    else:
        for text, _ in groupby(texts):
            print(text, flush=True)


def _follow(directory: "RunDirectory") -> Iterator[dict[str, Any]]:
    """The status now, and then every second until the run ends. Slurm is asked more rarely."""
    from ..launch.slurm.pending import pending_reason
    from ..launch.slurm.queue import has_job
    from ..report.status import RUNNING, read_status

    found, asked = read_status(directory, has_job, pending_reason), time.monotonic()
    yield found
    while found["state"] in ("queued", *RUNNING) or found["in_queue"]:
        time.sleep(_WATCH_SECONDS)
        before, found = found, read_status(directory)
        if found["state"] != before["state"] or time.monotonic() - asked > _SLURM_SECONDS:
            found, asked = read_status(directory, has_job, pending_reason), time.monotonic()
        else:
            found |= {key: before[key] for key in ("in_queue", "pending_reason")}
        yield found


def _show_in_place(texts: Iterator[str]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for text in texts:
            live.update(Text(text), refresh=True)
