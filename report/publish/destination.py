"""Decides which W&B project and run a command means, without importing the client."""

from pydantic import ValidationError

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import Follower
from ...run.settings.publishing import Wandb


def wandb_settings(
    run: RunDirectory | None,
    project: str | None = None,
    entity: str | None = None,
    id_suffix: str | None = None,
) -> Wandb:
    """Gives the `wandb` settings of the run's last job, overridden by those that are given."""
    values = {}
    if run:
        if not (starts := Follower(run.journal).starts()):
            raise UserError(f"{run.root} has nothing to publish: its journal is empty")
        values = starts[-1].settings.get("wandb", {})
    given = {"project": project, "entity": entity, "id_suffix": id_suffix}
    try:
        return Wandb.model_validate(values | {k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        option = str(problem["loc"][0]).replace("_", "-")
        raise UserError(f"--{option} {problem['input']!r}: {reason}") from None
