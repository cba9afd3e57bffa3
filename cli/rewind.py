import re
from typing import Annotated

import typer

from .arguments import DryRun, Run, Wait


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
    from ..run.checkpoint.readers import reading
    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.journal.reading import read_state
    from ..run.progress import say
    from ..run.steering.helm import after_waiting_turns, plan_turn
    from ..run.steering.requests import Rewind
    from ..run.steering.rewinding import require_checkpoint
    from ..run.units import plural
    from .asking import ask, settings_of

    skipped = None
    if skip is not None:
        if not (match := re.fullmatch(r"(\d{1,12})(?:(?:-|:|\.\.)(\d{1,12}))?", skip.strip())):
            raise UserError(f"--skip {skip}: should be a step or a range of them, such as 120-135")
        skipped = int(match[1]), int(match[2] or match[1])
    directory, request = RunDirectory.existing(run), Rewind(to, skipped)
    state = read_state(directory.journal)
    settings = settings_of(directory, state)
    state, ahead = after_waiting_turns(directory, settings, state, request)
    plan_turn(directory, settings, state, request)
    if to:
        with reading(directory, to):
            require_checkpoint(directory.shelf, to, verify=True)
    later = [step for step in directory.shelf.steps() if to < step <= state.furthest_step]
    for line in ahead:
        say(line)
    say(
        f"Going back to step {to} discards {plural(max(state.step - to, 0), 'step')}, and sets "
        f"{plural(len(later), 'checkpoint')} aside."
    )
    if not dry_run:
        ask(directory, request, wait)
