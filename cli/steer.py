"""The commands that alter a run, whether it is training, queued or stopped."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import plural
from .arguments import CoolDown, DropShard, DryRun, Overrides, Run, Wait, local_path
from .output import echo

if TYPE_CHECKING:
    from ..run.control.client import RequestClient
    from ..run.directory import RunDirectory
    from ..run.journal.state import RunState
    from ..run.requests import Request
    from ..run.settings import Settings


def save(run: Run, wait: Wait = True) -> None:
    """Have a running run write a checkpoint now, and go on."""
    from ..run.directory import RunDirectory
    from ..run.requests import Save

    echo(request_client(RunDirectory.existing(run)).send(Save(), wait=wait).text)


def swap(run: Run, node: Annotated[str, typer.Argument(metavar="NODE")], wait: Wait = True) -> None:
    """Replace a node with a spare at the next step boundary, for the rest of the job."""
    from ..run.directory import RunDirectory
    from ..run.requests import Swap

    echo(request_client(RunDirectory.existing(run)).send(Swap(node), wait=wait).text)


def change(
    run: Run,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option("--from", min=0, help="The first step to change. Unless set, the next."),
    ] = None,
    cool_down: CoolDown = None,
    drop_shard: DropShard = None,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask at a terminal.")] = False,
    wait: Wait = True,
) -> None:
    """Change the schedule, blend or batch from a step on, or how the run is saved and watched."""
    from ..run.control.client import current_settings
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state
    from ..run.schedule.values import CHANGEABLE, OPERATIONAL

    directory = RunDirectory.existing(run)
    values = parse_values(overrides or [])
    drop = _parse_prefixes(drop_shard or [])
    if not (values or cool_down or drop):
        keys = ", ".join([*CHANGEABLE, *OPERATIONAL])
        raise UserError(f"give --cool-down, --drop-shard, or key=value for any of {keys}")
    state = read_state(directory.journal)
    settings = current_settings(directory, state)
    request: Request
    if operational := [key for key in values if key in OPERATIONAL]:
        if step is not None or cool_down or drop or any(key in CHANGEABLE for key in values):
            raise UserError(
                f"{operational[0]} changes at once, and not from a step on. Give it a command of "
                "its own, without --from, --cool-down or settings that alter training."
            )
        request, lines = _plan_adjustment(directory, settings, state, values)
    else:
        request, lines = _plan_change(directory, settings, state, values, step, cool_down, drop)
    echo("\n".join(lines))
    if dry_run:
        return
    if sys.stdin.isatty() and not yes:
        typer.confirm("Apply it?", abort=True)
    echo(request_client(directory).send(request, wait=wait).text)


def _plan_change(
    run: "RunDirectory",
    settings: "Settings",
    state: "RunState",
    values: dict[str, Any],
    step: int | None,
    cool_down: int | None,
    drop: tuple[str, ...],
) -> tuple["Request", list[str]]:
    """Checks a change of training, and gives its request and the lines that show its effect."""
    from ..run.control.applying import after_pending_edits, plan_edit
    from ..run.control.preview import preview
    from ..run.requests import Change
    from ..run.schedule import TrainingSchedule
    from ..run.schedule.data import recorded_data
    from ..run.schedule.values import dotted, with_values

    # Paths are resolved here: the supervisor works in another folder.
    resolved = dotted(with_values(settings, values))
    request = Change({key: resolved[key] for key in values}, step, cool_down, drop)
    state, ahead = after_pending_edits(run, settings, state, request)
    changed = plan_edit(run, settings, state, request)
    lines = preview(
        TrainingSchedule.of(settings, state), changed, lambda: recorded_data(settings, state)
    )
    return request, [*ahead, *lines]


def _plan_adjustment(
    run: "RunDirectory", settings: "Settings", state: "RunState", values: dict[str, Any]
) -> tuple["Request", list[str]]:
    """Does the same for operational settings."""
    from ..run.control.adjusting import plan_adjustment, preview_adjustment
    from ..run.control.applying import after_pending_adjustments
    from ..run.requests import Adjust

    state = after_pending_adjustments(run, settings, state)
    adjusted = plan_adjustment(settings, state, values, by_owner=run.owner() == os.geteuid())
    return Adjust(adjusted.values), preview_adjustment(settings, state, adjusted)


def restart(run: Run, overrides: Overrides = None, wait: Wait = True) -> None:
    """Give the ranks the present code and these settings, in the same allocation.

    If they make no step, the run goes back to the old ones, and this ends with status 1.
    """
    from ..launch.new_code import freeze_restart
    from ..run.directory import RunDirectory
    from ..run.requests import Restart

    directory = RunDirectory.existing(run)
    frozen = freeze_restart(directory, overrides or [])
    log.info(f"The code and settings have passed their checks, and are frozen in {frozen.folder}.")
    try:
        reply = request_client(directory).send(Restart(frozen.number), wait=wait)
        if wait and not reply.done:
            raise UserError("the run's supervisor ended before the new code had made a step")
    except UserError as error:
        log.error(error)
        raise typer.Exit(1) from None
    echo(reply.text)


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
    from ..run.control.client import current_settings
    from ..run.control.rewinding import require_checkpoint
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state
    from ..run.requests import Rewind
    from ..run.saving.readers import reading

    request = Rewind(to, None if skip is None else _parse_skip(skip))
    directory = RunDirectory.existing(run)
    state = read_state(directory.journal)
    settings = current_settings(directory, state)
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
        echo(request_client(directory).send(request, wait=wait).text)


def fork(
    run: Run,
    at: Annotated[int, typer.Option(min=0, metavar="STEP", help="A step with a checkpoint.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The new run's directory.")],
    overrides: Overrides = None,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="CONFIG", help="The next stage, such as llama3-30b-long-8k."),
    ] = None,
    cool_down: CoolDown = None,
    drop_shard: DropShard = None,
    dry_run: DryRun = False,
) -> None:
    """Branch a new run from a checkpoint, with its optimizer state and its place in the data."""
    from ..run.control.forking import make_fork, plan_fork
    from ..run.control.preview import preview
    from ..run.directory import RunDirectory

    source = RunDirectory.existing(run)
    folder = local_path(output)
    values, drop = parse_values(overrides or []), _parse_prefixes(drop_shard or [])
    planned = plan_fork(source, at, folder, values, cool_down, drop, recipe)
    changed = planned.changed
    changes = preview(planned.schedule, changed, lambda: planned.data.record) if changed else []
    for line in [*planned.notes, *changes]:
        echo(line)
    if dry_run:
        return
    make_fork(planned)
    settings = shlex.quote(str(RunDirectory(folder).settings))
    echo(
        f"Forked after step {at}. To train it: outlast run {settings}, or outlast submit {settings}"
    )


def request_client(run: "RunDirectory") -> "RequestClient":
    """Gives the client for a run, joined to the parts of report/ and launch/ that it needs."""
    from ..launch.slurm.submitting import cancel_jobs
    from ..launch.supervisor.milestones import release_ended_holds
    from ..report.status import read_status
    from ..run.control.client import RequestClient

    def release_holds(after_step: int) -> None:
        release_ended_holds(run, run.read_settings().checkpoint.milestone_command, after_step)

    return RequestClient(run, partial(read_status, run), release_holds, partial(cancel_jobs, run))


def parse_values(overrides: Sequence[str]) -> dict[str, Any]:
    """Turns `key=value` arguments into values by dotted key."""
    from ..run.schedule.values import CHANGEABLE, flatten
    from ..run.settings.blend_files import BLEND_FILE, with_blend_read
    from ..run.settings.yaml_text import parse_yaml

    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not key=value, such as {CHANGEABLE[0]}=1e-4")
        values |= flatten({key.strip(): parse_yaml(text, override)})
    if f"data.{BLEND_FILE}" in values:
        data = {
            key.removeprefix("data."): values.pop(key)
            for key in list(values)
            if key.startswith("data.")
        }
        values |= flatten({"data": with_blend_read(data)})
    return values


def _parse_prefixes(shards: Sequence[str]) -> tuple[str, ...]:
    return tuple(str(local_path(re.sub(r"\.(bin|idx)$", "", shard))) for shard in shards)


def _parse_skip(skip: str) -> tuple[int, int]:
    """Gives the first and the last step of a range, or one step twice."""
    match = re.fullmatch(r"(\d{1,12})(?:(?:-|:|\.\.)(\d{1,12}))?", skip.strip())
    if not match:
        raise UserError(f"--skip {skip}: should be a step or a range of them, such as 120-135")
    return int(match[1]), int(match[2] or match[1])
