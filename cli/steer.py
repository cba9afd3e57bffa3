"""The commands that alter a run, whether it is training, queued or stopped."""

import re
import shlex
import sys
from typing import Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import plural
from .arguments import CoolDown, DryRun, Overrides, Run, Wait, local_path
from .output import echo


def save(run: Run, wait: Wait = True) -> None:
    """Have a running run write a checkpoint now, and go on."""
    from ..run.directory import RunDirectory
    from ..run.requests import Save
    from .asking import ask

    ask(RunDirectory.existing(run), Save(), wait)


def swap(run: Run, node: Annotated[str, typer.Argument(metavar="NODE")], wait: Wait = True) -> None:
    """Replace a node with a spare at the next step boundary, for the rest of the job."""
    from ..run.directory import RunDirectory
    from ..run.requests import Swap
    from .asking import ask

    ask(RunDirectory.existing(run), Swap(node), wait)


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
    from ..run.journal.reading import read_state
    from ..run.requests import Rewind
    from ..run.saving.readers import reading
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


def fork(
    run: Run,
    at: Annotated[int, typer.Option(min=0, metavar="STEP", help="A step with a checkpoint.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The new run's directory.")],
    overrides: Overrides = None,
    cool_down: CoolDown = None,
    dry_run: DryRun = False,
) -> None:
    """Branch a new run from a checkpoint, with its optimizer state and its place in the data."""
    from ..run.control.forking import make_fork, plan_fork
    from ..run.control.preview import preview
    from ..run.directory import RunDirectory
    from ..run.saving.readers import reading
    from .asking import parse_values

    source, folder = RunDirectory.existing(run), local_path(output)
    planned = plan_fork(source, at, folder, parse_values(overrides or []), cool_down)
    changed, record = planned.changed, planned.data.record
    changes = preview(planned.schedule, changed, lambda: record) if changed else []
    for line in [*planned.notes, *changes]:
        echo(line)
    if dry_run:
        return
    # First, since a live run could prune it while it is being verified.
    pinned_here = False
    try:
        if not source.checkpoints.is_pinned(at):
            source.checkpoints.pin(at, f"forked to {folder}")
            pinned_here = True
    except OSError as error:
        log.warning(f"step {at} cannot be pinned ({error.strerror}). The fork has its own copy.")
    try:
        with reading(source, at):
            make_fork(planned)
    except BaseException:
        if pinned_here:
            source.checkpoints.unpin(at)
        raise
    settings = shlex.quote(str(RunDirectory(folder).settings))
    echo(
        f"Forked after step {at}. To train it: outlast run {settings}, or outlast submit {settings}"
    )
