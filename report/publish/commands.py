"""What `outlast publish` and `outlast dashboard` share."""

import contextlib
import os
import sys
from collections.abc import Iterator

from pydantic import ValidationError

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import Follower
from ...run.settings.publishing import Wandb
from .redaction import without_secrets
from .supervised import kill_descendants


def wandb_settings(
    run: RunDirectory | None, project: str | None, entity: str | None, id_suffix: str | None = None
) -> Wandb:
    """The run's own, but for what the command line says."""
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


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    """Ends the process with one line if W&B fails, or on Ctrl-C."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:  # wandb's errors share no base class
        interrupted = isinstance(error, KeyboardInterrupt)
        problem = "interrupted; the same command goes on from here" if interrupted else str(error)
        sys.stdout.flush()
        print(f"outlast: {without_secrets(problem or repr(error))}", file=sys.stderr, flush=True)
        # wandb's exit hooks would wait for the server without limit.
        kill_descendants(os.getpid())
        os._exit(130 if interrupted else 2 if isinstance(error, UserError) else 1)
