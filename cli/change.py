import sys
from typing import Annotated

import typer

from .arguments import CoolDown, DryRun, Overrides, Run, Wait
from .output import echo


def change(
    run: Run,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option("--from", min=0, help="The first step to change. Unless set, the next."),
    ] = None,
    cool_down: CoolDown = None,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask at a terminal.")] = False,
    wait: Wait = True,
) -> None:
    """Change the learning rate, length, clipping, blend or batch from a step on."""
    from ..run.control.applying import after_pending_edits, plan_edit
    from ..run.control.preview import preview
    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.journal.reading import read_state
    from ..run.requests import Change
    from ..run.schedule import TrainingSchedule
    from ..run.schedule.data import recorded_data
    from ..run.schedule.values import CHANGEABLE, dotted, with_values
    from .asking import ask, parse_values, settings_of

    directory, values = RunDirectory.existing(run), parse_values(overrides or [])
    if not (values or cool_down):
        raise UserError(f"give --cool-down, or key=value for any of {', '.join(CHANGEABLE)}")
    state = read_state(directory.journal)
    settings = settings_of(directory, state)
    # Paths are resolved here: the supervisor works in another folder.
    resolved = dotted(with_values(settings, values))
    request = Change({key: resolved[key] for key in values}, step, cool_down)
    state, ahead = after_pending_edits(directory, settings, state, request)
    changed = plan_edit(directory, settings, state, request)
    lines = preview(
        TrainingSchedule.of(settings, state), changed, lambda: recorded_data(settings, state)
    )
    echo("\n".join([*ahead, *lines]))
    if dry_run:
        return
    if sys.stdin.isatty() and not yes:
        typer.confirm("Apply it?", abort=True)
    ask(directory, request, wait)
