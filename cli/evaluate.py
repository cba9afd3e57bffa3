"""The commands that measure how good a checkpoint is, and record what others have measured."""

from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from .arguments import Run
from .output import echo
from .steer import request_client

if TYPE_CHECKING:
    from ..run.directory import RunDirectory


def score(
    run: Run,
    scores: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...")],
    step: Annotated[int, typer.Option(min=0, max=10**12, help="The checkpoint's step.")],
) -> None:
    """Record a checkpoint's scores, for the report and W&B. A milestone's job calls it."""
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state
    from ..run.requests import Score

    directory = RunDirectory.existing(run)
    reply = request_client(directory).send_scores(Score(step, dict(map(_parse_score, scores))))
    echo(reply.text)
    if reply.done and read_state(directory.journal).ended:
        _publish(directory)


def _parse_score(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise UserError(f"{text!r:.120} is not NAME=VALUE with a number, such as hellaswag/acc=0.41")


def _publish(run: "RunDirectory") -> None:
    """Brings W&B up to date for a run that has ended, and so has no publisher of its own."""
    from ..report.publish.destination import wandb_settings
    from ..report.publish.errors import exit_now, without_secrets

    if (chosen := wandb_settings(run)).mode == "disabled":
        return
    try:
        from ..report.publish.client import choose_mode
        from ..report.publish.to_wandb import publish_when_free

        if mode := choose_mode(chosen):
            publish_when_free(run, chosen, mode, lambda where: echo(f"W&B: {where}"))
    except Exception as error:  # wandb's errors share no base class
        problem = without_secrets(str(error) or repr(error))
        log.warning(f"W&B lacks the scores until `outlast publish {run.root}`: {problem}")
        exit_now(0)
