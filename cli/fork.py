import shlex
from typing import Annotated

import typer

from .arguments import CoolDown, DryRun, Overrides, Run, local_path


def fork(
    run: Run,
    at: Annotated[int, typer.Option(min=0, metavar="STEP", help="A step with a checkpoint.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The new run's directory.")],
    overrides: Overrides = None,
    cool_down: CoolDown = None,
    dry_run: DryRun = False,
) -> None:
    """Branch a new run from a checkpoint, with its optimizer state and its place in the data."""
    from ..run.checkpoint.readers import reading
    from ..run.directory import RunDirectory
    from ..run.progress import say
    from ..run.steering.forking import make_fork, plan_fork
    from ..run.steering.preview import preview
    from .asking import parse_values

    source, folder = RunDirectory.existing(run), local_path(output)
    planned = plan_fork(source, at, folder, parse_values(overrides or []), cool_down)
    changed, record = planned.changed, planned.data.record
    changes = preview(planned.course, changed, lambda: record) if changed else []
    for line in [*planned.notes, *changes]:
        say(line)
    if dry_run:
        return
    # First, since a live run could prune it while it is being verified.
    pinned_here = False
    try:
        if not source.shelf.is_pinned(at):
            source.shelf.pin(at, f"forked to {folder}")
            pinned_here = True
    except OSError as error:
        say(f"warning: step {at} cannot be pinned ({error.strerror}). The fork has its own copy.")
    try:
        with reading(source, at):
            make_fork(planned)
    except BaseException:
        if pinned_here:
            source.shelf.unpin(at)
        raise
    settings = shlex.quote(str(RunDirectory(folder).settings))
    say(
        f"Forked after step {at}. To train it: outlast run {settings}, or outlast submit {settings}"
    )
