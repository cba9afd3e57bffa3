import re
from typing import Annotated

import typer

from .arguments import DryRun, Run, Wait
from .output import echo


def rewind(
    run: Run,
    to: Annotated[
        int,
        typer.Option(min=0, metavar="STEP", help="A step with a checkpoint, or 0 to start over."),
    ],
    skip: Annotated[
        str | None,
        typer.Option(metavar="FIRST-LAST", help="Never train on the batches that these steps had."),
    ] = None,
    dry_run: DryRun = False,
    wait: Wait = True,
) -> None:
    """Go back to a checkpoint. Later ones are set aside, not deleted."""
    from ..run.control.applying import after_pending_edits, plan_edit
    from ..run.control.rewinding import require_checkpoint
    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.journal.reading import read_state
    from ..run.requests import Rewind
    from ..run.saving.readers import reading
    from ..run.text import plural
    from .asking import ask, settings_of

    skipped = None
    if skip is not None:
        if not (match := re.fullmatch(r"(\d{1,12})(?:(?:-|:|\.\.)(\d{1,12}))?", skip.strip())):
            raise UserError(f"--skip {skip}: should be a step or a range of them, such as 120-135")
        skipped = int(match[1]), int(match[2] or match[1])
    directory, request = RunDirectory.existing(run), Rewind(to, skipped)
    state = read_state(directory.journal)
    settings = settings_of(directory, state)
    state, ahead = after_pending_edits(directory, settings, state, request)
    plan_edit(directory, settings, state, request)
    if to:
        with reading(directory, to):
            require_checkpoint(directory.checkpoints, to, verify=True)
    later = [step for step in directory.checkpoints.steps() if to < step <= state.furthest_step]
    for line in ahead:
        echo(line)
    echo(
        f"Going back to step {to} discards {plural(max(state.step - to, 0), 'step')}, and sets "
        f"{plural(len(later), 'checkpoint')} aside."
    )
    if not dry_run:
        ask(directory, request, wait)
