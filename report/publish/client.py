"""The wandb client, set up to send what it is given and nothing else."""

import os
from typing import Literal

from ...run.errors import UserError
from ...run.settings.publishing import Wandb

# wandb reads these as it is imported, and so does wandb-core.
os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
# A wandb-core that belongs to some other program would outlive this one.
os.environ.pop("WANDB_SERVICE", None)

import wandb

__all__ = ["Mode", "choose_mode", "project_of", "require_login", "wandb"]

Mode = Literal["online", "offline"]


def choose_mode(chosen: Wandb) -> Mode | None:
    """Decides whether to publish online, offline or not at all (None). It asks no server."""
    if chosen.mode != "auto":
        return None if chosen.mode == "disabled" else chosen.mode
    # wandb's own mode comes from WANDB_MODE, or from `wandb offline` and `wandb disabled`.
    own = wandb.setup().settings.mode
    if own == "disabled":
        return None
    return "online" if own not in ("offline", "dryrun") and _is_logged_in() else "offline"


def require_login() -> None:
    """Raises UserError unless the user has W&B credentials."""
    if not _is_logged_in():
        raise UserError("you are not logged in to W&B: run `wandb login`, or set WANDB_API_KEY")


def project_of(chosen: Wandb) -> str:
    """Gives the project that the settings name, or else wandb's own choice, or else `outlast`."""
    return chosen.project or wandb.setup().settings.project or "outlast"


def _is_logged_in() -> bool:
    from wandb.sdk.lib import wbauth  # `wandb.login` answers False whenever the mode is offline

    host = wandb.setup().settings.base_url
    return wbauth.authenticate_session(host=host, source="outlast", prompt=False) is not None
