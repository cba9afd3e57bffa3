import shlex
from typing import Annotated

import typer

from ..run.system.logs import log
from .arguments import CoolDown, DryRun, Overrides, Run, local_path
from .output import echo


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
