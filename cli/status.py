import json
import time
from typing import Annotated

import typer

from ..run.printable import printable
from .arguments import AsJson, Run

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
    from rich.live import Live
    from rich.text import Text

    from ..launch.slurm.queue import has_job
    from ..report.status import RUNNING, read_status, status_text
    from ..run.directory import RunDirectory
    from ..run.errors import UserError

    def shown() -> str:
        return "\n".join(map(printable, status_text(found).split("\n")))

    directory = RunDirectory.existing(run)
    if as_json and watch:
        raise UserError("--json prints one document, so it cannot be combined with --watch")
    found, asked = read_status(directory, has_job), time.monotonic()
    if not watch:
        print(json.dumps(found) if as_json else shown())
        return
    with Live(Text(shown()), auto_refresh=False) as live:
        while found["state"] in ("queued", *RUNNING) or found["in_queue"]:
            time.sleep(_WATCH_SECONDS)
            before, found = found, read_status(directory)
            if found["state"] != before["state"] or time.monotonic() - asked > _SLURM_SECONDS:
                found, asked = read_status(directory, has_job), time.monotonic()
            else:
                found["in_queue"] = before["in_queue"]
            live.update(Text(shown()), refresh=True)
