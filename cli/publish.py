from typing import Annotated

import typer

from .arguments import Run
from .output import echo

Project = Annotated[str | None, typer.Option(help="The W&B project, if not the run's own.")]
Entity = Annotated[str | None, typer.Option(help="The W&B team, if not the run's own.")]


def publish(
    run: Run,
    project: Project = None,
    entity: Entity = None,
    id_suffix: Annotated[
        str | None, typer.Option(help="Makes a new W&B run, as after the last was deleted there.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Do not follow a live run.")] = False,
    offline: Annotated[
        bool, typer.Option("--offline", help="Write W&B's offline files, and upload nothing.")
    ] = False,
) -> None:
    """Send Weights & Biases what it lacks of a run, and follow a live one to its end."""
    from ..report.publish.by_hand import destination, talking_to_wandb
    from ..run.directory import RunDirectory

    directory = RunDirectory.existing(run)
    chosen = destination(directory, project, entity, id_suffix)
    with talking_to_wandb():
        from ..report.publish.to_wandb import publish_by_hand

        step = publish_by_hand(
            directory,
            chosen,
            mode="offline" if offline else "online",
            follow="nothing" if once else "run",
            announce=lambda where: echo(f"W&B: {where}"),
        )
    echo("published all that there is" if step is None else f"published up to step {step}")
