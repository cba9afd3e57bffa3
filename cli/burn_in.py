from typing import Annotated

import typer

from .arguments import Config, Overrides
from .output import echo


def burn_in(
    config: Config,
    overrides: Overrides = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=604_800, help="How long the GPUs are worked.")
    ] = 600,
) -> None:
    """Work the GPUs of every node in this Slurm job, and exclude the nodes that fail.

    The run's settings give the image, the health checks and the history's folder.
    """
    from ..launch.slurm.burn_in import at_fault, burn_in_job, exclude
    from ..run.settings import load_settings

    settings = load_settings(config, overrides or [])
    outcomes = burn_in_job(settings, seconds)
    faulty = at_fault(outcomes)
    for node, outcome in outcomes.items():
        found = "; ".join(finding.message for finding in outcome.failures)
        if outcome.problem:
            echo(f"{node}: not checked: {outcome.problem}")
        elif node in faulty:
            exclude(settings, node, faulty[node], outcome.gpu_uuids)
            echo(f"{node}: excluded: {found}")
        elif found:
            echo(f"{node}: not excluded, since nothing singles it out: {found}")
        else:
            echo(f"{node}: healthy")
    raise typer.Exit(int(any(each.problem or each.failures for each in outcomes.values())))
