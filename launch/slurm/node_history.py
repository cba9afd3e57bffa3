"""The nodes' history, for what runs outside a supervisor: submitting, sentinels and burn-ins."""

import time
from pathlib import Path

from ...run.errors import UserError
from ...run.settings import Settings
from .. import history
from ..scheduler import Exclusions


def history_folder(settings: Settings) -> Path:
    return Path(settings.cluster.history or history.default_history_folder())


def excluded_by_history(settings: Settings) -> Exclusions:
    folder = history_folder(settings)
    try:
        return Exclusions.of(history.read_records(folder)[0], time.time())
    except OSError as error:
        raise UserError(f"node history cannot be read from {folder}: {error.strerror}") from None
