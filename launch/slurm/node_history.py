"""The nodes' history, for what runs outside a supervisor: submitting, sentinels and burn-ins."""

import re
import time
from pathlib import Path

from ...run.errors import UserError
from ...run.settings import Settings
from .. import history
from ..scheduler import Exclusions
from .commands import SlurmRefused, call


def history_folder(settings: Settings) -> Path:
    return Path(settings.cluster.history or history.default_history_folder())


def excluded_by_history(settings: Settings) -> Exclusions:
    folder = history_folder(settings)
    try:
        return Exclusions.of(history.read_records(folder)[0], time.time())
    except OSError as error:
        raise UserError(f"node history cannot be read from {folder}: {error.strerror}") from None


def boot_times() -> dict[str, float]:
    """When each node last booted, in Unix time. Empty where the site hides its nodes."""
    try:
        described = call("scontrol", "--oneliner", "show", "nodes")
    except SlurmRefused:
        return {}
    found = re.findall(r"^NodeName=(\S+) .*?\bBootTime=(\d+) ", described, re.MULTILINE)
    return {node: float(seconds) for node, seconds in found}
