from typing import Annotated

import typer

from .publish import Entity, Project


def dashboard(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run, whose W&B project is meant.")
    ] = None,
    project: Project = None,
    entity: Entity = None,
) -> None:
    """Create a Weights & Biases dashboard for a project's runs."""
    from ..report.publish.by_hand import destination, talking_to_wandb
    from ..run.directory import RunDirectory

    chosen = destination(None if run is None else RunDirectory.existing(run), project, entity)
    with talking_to_wandb():
        from ..report.publish.client import project_of, require_login

        require_login()
        from ..report.publish.dashboard import create_dashboard

        print(create_dashboard(chosen.entity, project_of(chosen)))
